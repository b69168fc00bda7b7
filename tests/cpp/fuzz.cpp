// Seeded random shapes, strides and corrupt indices, for a sanitised build: `fuzz FIRST_SEED COUNT`.
// Every tensor ends where its allocation does. A refused call must write nothing, and since every value is 1, an
// accepted one must give outputs from 0 to 1.
#include <algorithm>
#include <cmath>
#include <cstdlib>
#include <cstring>
#include <iostream>
#include <limits>
#include <list>
#include <numeric>
#include <random>
#include <vector>

#include "call/call.h"
#include "call/memory.h"
#include "cuda/plan.h"
#include "expect.h"
#include "xqa/decoder_xqa_runner.h"

namespace {

using namespace xqa;
using detail::bytesOf;
using Shape = std::vector<int64_t>;

// The bits of 1.0 in each of an element's channels, or of `true`.
int64_t oneOf(DataType dtype) {
  const auto format = detail::traitsOf(dtype).format;
  if (!format) return 1;
  return detail::narrow(*format, 1) * int64_t{dtype == DataType::kFloat4E2M1x2 ? 0x11 : 1};
}

template <typename Visit>
void forEachElement(const TensorView& tensor, const Visit& visit) {
  int64_t count = 1;
  for (int axis = 0; axis < tensor.rank; ++axis) count *= tensor.shape[axis];
  for (int64_t index = 0; index < count; ++index) {
    int64_t offset = 0, rest = index;
    for (int axis = tensor.rank - 1; axis >= 0; rest /= tensor.shape[axis--]) {
      offset += rest % tensor.shape[axis] * tensor.strides[axis];
    }
    visit(static_cast<char*>(tensor.data) + offset * bytesOf(tensor.dtype), index);
  }
}

class Case {
 public:
  explicit Case(unsigned seed) : random_(seed), hostile_(chance(0.5)) {}

  // Whether the call was accepted.
  bool run() {
    drawQueries();
    const bool paged = chance(0.5);
    const int64_t rows = paged ? between(1, 12) : batch_ + between(0, 1), blocks = paged ? between(1, 6) : 1;
    const int64_t slots = paged ? pick({1, 3, 16, 32}) : pick({1, 7, 40, 150, 700});
    const KVCache cache = drawCache(rows, slots);
    const bool cyclic = !paged && chance(0.2);
    drawOptions(blocks * slots * (cyclic ? 2 : 1), rows * slots);
    if (params_.q && !params_.k && !cyclic && chance(0.25)) askForScores(blocks * slots);

    if (paged) {
      KVBlockArray kv({}, {}, indices({batch_ + pick({0, 0, 2}), blocks}, rows - 1), cache.layout);
      static_cast<KVCache&>(kv) = cache;
      return check(kv);
    }
    KVLinearBuffer kv({}, {}, cache.layout);
    static_cast<KVCache&>(kv) = cache;
    if (cyclic) kv.cyclicFrom = corrupt(between(0, slots - 1));
    if (chance(0.3)) kv.cacheIndirection = indices({batch_ + pick({0, 0, 2}), slots}, rows - 1);
    return check(kv);
  }

 private:
  bool chance(double probability) { return random_() < probability * std::mt19937::max(); }
  int64_t between(int64_t low, int64_t high) { return low + random_() % (std::max(low, high) - low + 1); }
  template <typename T>
  T pick(std::initializer_list<T> values) {
    return values.begin()[random_() % values.size()];
  }

  int64_t corrupt(int64_t value, double probability = 0.08) {
    using Limits = std::numeric_limits<int64_t>;
    if (!hostile_ || !chance(probability)) return value;
    return pick<int64_t>({-1, -2, value + 1, value + 1000, (1 << 30) - 1, 1 << 30, (1LL << 31) - 1, -(1LL << 31),
                          (1LL << 32) + value, Limits::max(), Limits::min()});
  }

  // Axes in any order, with gaps, at any element's alignment.
  TensorView tensor(DataType dtype, Shape shape, bool denseChannels = false) {
    if (hostile_ && chance(0.01)) shape[random_() % shape.size()] = between(0, 5);
    TensorView view;
    view.dtype = dtype;
    view.rank = static_cast<int>(shape.size());
    std::vector<int> order(view.rank);
    std::iota(order.rbegin(), order.rend(), 0);
    if (chance(0.3)) std::shuffle(order.begin() + denseChannels, order.end(), random_);

    int64_t stride = denseChannels ? 1 : pick({1, 1, 1, 2});
    for (const int axis : order) {
      view.shape[axis] = shape[axis];
      view.strides[axis] = hostile_ && shape[axis] > 1 && chance(0.005) ? pick({0, -1}) : stride;
      stride = stride * shape[axis] + pick({0, 0, 0, 1, 8});
    }
    const bool backwards = std::count(view.strides.begin(), view.strides.end(), -1) != 0;
    const size_t offset = pick({0, 0, 1}) * bytesOf(dtype), bytes = backwards ? 0 : detail::rangeOf(view).bytes;
    std::vector<char>& storage = storages_.emplace_back(offset + bytes);
    view.data = storage.data() + offset;
    const int64_t one = oneOf(dtype), size = bytesOf(dtype);
    for (size_t at = 0; at < storage.size(); at += size) std::memcpy(&storage[at], &one, size);
    return view;
  }

  template <typename Value>
  TensorView filled(const TensorView& view, const Value& valueAt) {
    if (std::count(view.strides.begin(), view.strides.end(), -1) != 0) return view;
    forEachElement(view, [&](char* element, int64_t index) {
      const int64_t value = valueAt(index);
      std::memcpy(element, &value, bytesOf(view.dtype));
    });
    return view;
  }

  TensorView indexTensor(const Shape& shape) { return tensor(pick({DataType::kInt32, DataType::kInt64}), shape); }

  TensorView indices(const Shape& shape, int64_t highest, int64_t lowest = 0) {
    const double probability = 0.2 / std::accumulate(shape.begin(), shape.end(), 1.0, std::multiplies<>());
    return filled(indexTensor(shape), [&](int64_t) { return corrupt(between(lowest, highest), probability); });
  }

  Shape perToken(const Shape& inner) const {
    Shape shape = leading_;
    shape.insert(shape.end(), inner.begin(), inner.end());
    return shape;
  }

  void drawQueries() {
    type_ = pick({DataType::kFloat32, DataType::kFloat16, DataType::kBFloat16});
    batch_ = pick({0, 1, 1, 2, 2, 3, 5});
    qLen_ = pick({0, 1, 1, 1, 2, 5, 19});
    kvHeads_ = between(1, 3);
    heads_ = kvHeads_ * pick({1, 2, 3, 4, 7, 8, 17});
    dim_ = pick({1, 2, 8, 17, 24, 32, 40, 64, 72, 128});
    valueDim_ = chance(0.8) ? dim_ : between(1, dim_);
    leading_ = qLen_ == 1 && chance(0.5) ? Shape{batch_} : Shape{batch_, qLen_};
    if (chance(0.7)) return;

    int64_t tokens = 0;
    params_.cuSeqlensQ = filled(indexTensor({batch_ + 1}),
                                [&](int64_t index) { return corrupt(tokens += index > 0 ? between(0, qLen_) : 0); });
    params_.maxQLen = corrupt(qLen_);
    leading_ = {tokens + pick({0, 0, 2})};
  }

  KVCache drawCache(int64_t rows, int64_t slots) {
    KVCache cache({}, {}, pick({KVLayout::kHND, KVLayout::kNHD}));
    const auto shapeOf = [&](int64_t last) {
      return cache.layout == KVLayout::kHND ? Shape{rows, kvHeads_, slots, last} : Shape{rows, slots, kvHeads_, last};
    };
    const auto draw = [&](int64_t dim, TensorView& stored, TensorView& tokenScales, KVScale& scale) {
      const DataType type = pick({type_, type_, DataType::kFloat8E4M3, DataType::kInt8, DataType::kFloat8E5M2,
                                  dim % 2 == 0 ? DataType::kFloat4E2M1x2 : type_});
      stored = tensor(type, shapeOf(type == DataType::kFloat4E2M1x2 ? dim / 2 : dim), true);
      if (chance(0.2)) scale.tensor = tensor(DataType::kFloat32, chance(0.5) ? Shape{kvHeads_} : Shape{kvHeads_, dim});
      if (type == type_ || chance(0.4)) return;
      const int64_t group = pick({16, 32, 1000});
      tokenScales = tensor(pick({DataType::kFloat32, DataType::kFloat8E4M3, DataType::kFloat8E8M0}),
                           shapeOf(dim % group == 0 ? dim / group : 1));
    };
    draw(dim_, cache.k, cache.kTokenScales, cache.kScale);
    draw(valueDim_, cache.v, cache.vTokenScales, cache.vScale);
    roundsValues_ = static_cast<bool>(cache.vTokenScales);
    return cache;
  }

  void drawOptions(int64_t longest, int64_t slots) {
    params_.numThreads = static_cast<int>(between(1, 3));
    const bool attends = chance(0.9);
    if (!attends || chance(0.3)) {
      params_.k = tensor(type_, perToken({kvHeads_, dim_}));
      params_.v = tensor(type_, perToken({kvHeads_, valueDim_}));
    }
    if (!attends && chance(0.5)) {
      params_.slots = indices(leading_, slots - 1);
    } else {
      // Mostly past the shared prefix and the new tokens, as the prefix requires.
      if (attends && chance(0.2)) params_.sharedPrefix = corrupt(between(1, longest / 2));
      const int64_t shortest = params_.sharedPrefix > 0 && params_.sharedPrefix < longest && !(hostile_ && chance(0.3))
                                   ? std::min(params_.sharedPrefix + qLen_, longest)
                                   : 0;
      params_.seqLens = indices({batch_}, longest, shortest);
    }
    if (params_.k && chance(0.4)) {
      const Shape table{longest - hostile_, between(1, dim_ / 2)};
      params_.ropeCos = tensor(type_, table);
      params_.ropeSin = tensor(type_, table);
      params_.ropeInterleaved = chance(0.5);
      if (params_.slots || chance(0.3)) params_.ropePositions = indices(leading_, longest - 1);
    }
    if (attends) drawAttention(longest);
  }

  void drawAttention(int64_t longest) {
    params_.q = tensor(type_, perToken({heads_, dim_}));
    const DataType outType = chance(0.2) ? pick({DataType::kFloat8E4M3, DataType::kFloat32}) : type_;
    params_.out = filled(tensor(outType, perToken({heads_, valueDim_})), [](int64_t) { return -1; });  // NaN
    if (chance(0.15)) params_.outScale.tensor = tensor(DataType::kFloat32, {1});
    if (chance(0.15)) params_.qv = tensor(type_, perToken({heads_, valueDim_}));
    if (chance(0.2)) params_.chunk = corrupt(between(1, 40));
    if (chance(0.2)) {
      const int64_t count = pick({0, 1, 9, 70});
      params_.tokenIndices = indices(chance(0.5) ? perToken({count}) : perToken({kvHeads_, count}), longest + 2, -2);
    }
    if (chance(0.4)) drawLse();
    if (chance(0.3)) params_.seqStarts = indices({batch_}, longest / 2);
    if (chance(0.3)) params_.window = corrupt(between(1, 40));
    if (chance(0.2)) params_.sinkTokens = corrupt(between(0, 5));
    if (chance(0.2)) params_.softcap = 20;
    if (chance(0.2)) params_.sinks = tensor(type_, {heads_});
    if (chance(0.2))
      params_.alibiSlopes = tensor(DataType::kFloat32, chance(0.5) ? Shape{heads_} : Shape{batch_, heads_});
    params_.causal = chance(0.85);
    if (params_.causal && chance(0.2)) {
      params_.draftMask = filled(tensor(DataType::kBool, {batch_ + pick({0, 0, 2}), qLen_, qLen_}),
                                 [&](int64_t) { return chance(0.6); });
    }
    if (!params_.causal && chance(0.5)) params_.lookahead = corrupt(between(0, 5));
    if (chance(0.25)) drawMask(longest);
    params_.batchInvariant = chance(0.2);
  }

  void drawLse() {
    Shape shape = perToken({heads_});
    params_.flashLse = chance(0.3);
    if (params_.flashLse) std::swap(shape[shape.size() - 2], shape.back());
    params_.lse = tensor(DataType::kFloat32, shape);
  }

  void drawMask(int64_t longest) {
    Shape shape = perToken({heads_});
    for (int64_t& size : shape) size = chance(0.5) ? size : 1;
    shape.push_back(longest - hostile_);
    const DataType type = pick({DataType::kBool, DataType::kBool, DataType::kFloat32, type_});
    const auto format = detail::traitsOf(type).format;
    const int64_t hidden = format ? detail::narrow(*format, -std::numeric_limits<float>::infinity()) : 0;
    const double share = pick({0.0, 0.02, 0.7, 1.0});
    params_.mask = filled(tensor(type, shape), [&](int64_t) { return chance(share) ? oneOf(type) : hidden; });
  }

  void askForScores(int64_t capacity) {
    params_.out = params_.lse = params_.sinks = params_.outScale.tensor = {};
    params_.flashLse = false;
    params_.scores = filled(tensor(DataType::kFloat32, perToken({kvHeads_, capacity})), [](int64_t) { return -1; });
    (chance(0.5) ? params_.lse : params_.headWeights) = tensor(DataType::kFloat32, perToken({heads_}));
  }

  void expectEveryScoreWritten() const {
    forEachElement(params_.scores, [&](const char* element, int64_t) {
      float score = 0;
      std::memcpy(&score, element, sizeof score);
      expect(score >= 0 || (params_.headWeights && std::isinf(score)), "a score, not " + std::to_string(score));
    });
  }

  // The GPU's host side, which sees no index's value.
  void plan(const detail::Problem& problem) {
    const detail::PlanTarget target{pick({80, 86, 90, 120}),
                                    static_cast<int>(between(1, 148)),
                                    100 << 10,
                                    XQAKernelType::kHOPPER_WARP_SPECIALIZED,
                                    {}};
    try {
      for (const detail::Launch& launch : detail::makePlan(problem, target).launches) {
        expect(launch.grid[0] > 0 && launch.grid[1] > 0 && launch.grid[1] <= 65535, "a grid that can launch");
      }
    } catch (const UnsupportedError& error) {
      expect(std::strlen(error.what()) > 0, "a reason");
    }
  }

  void expectOutputsFromZeroToOne() const {
    // An appended 1 comes back as the nearest that its scale allows.
    const float slack = type_ == DataType::kFloat32 ? 0x1p-13F : type_ == DataType::kFloat16 ? 0x1p-10F : 0x1p-7F;
    const float limit = roundsValues_ && params_.k ? 1.25F : 1 + slack;
    const DataType type = params_.out.dtype;
    forEachElement(params_.out, [&](const char* element, int64_t) {
      unsigned bits = 0;
      std::memcpy(&bits, element, bytesOf(type));
      const float value = detail::widen(detail::traitsOf(type).format.value_or(detail::Element{}), bits);
      expect(value >= 0 && value <= limit, "outputs from 0 to 1, not " + std::to_string(value));
    });
  }

  template <typename Cache>
  bool check(const Cache& kv) {
    setenv("XQA_CPU_ISA", pick<const char*>({"", "", "avx512_bf16", "avx512", "avx2", "portable"}), 1);
    const auto before = storages_;
    try {
      plan(detail::describe(params_, kv).problem);
      DecoderXQARunner().run(params_, kv);
    } catch (const ArgumentError&) {
      expect(storages_ == before, "a refused call to write nothing");
      return false;
    }
    if (params_.out) expectOutputsFromZeroToOne();
    if (params_.scores) expectEveryScoreWritten();
    return true;
  }

  std::mt19937 random_;
  bool hostile_;
  bool roundsValues_ = false;
  std::list<std::vector<char>> storages_;
  XQAParams params_;
  DataType type_{};
  int64_t batch_ = 0, qLen_ = 0, heads_ = 0, kvHeads_ = 0, dim_ = 0, valueDim_ = 0;
  Shape leading_;
};

}  // namespace

int main(int argc, char** argv) {
  unsigned seed = 0;
  try {
    expect(argc == 3, "two arguments: FIRST_SEED COUNT");
    const unsigned first = std::stoul(argv[1]), count = std::stoul(argv[2]);
    unsigned accepted = 0;
    for (seed = first; seed < first + count; ++seed) accepted += Case(seed).run();
    std::cout << accepted << " calls accepted, " << count - accepted << " refused\n";
    expect(count < 100 || (accepted > count / 3 && accepted < count * 0.9), "a mix of accepted and refused calls");
    return 0;
  } catch (const std::exception& error) {
    std::cerr << "seed " << seed << ": " << error.what() << '\n';
    return 1;
  }
}

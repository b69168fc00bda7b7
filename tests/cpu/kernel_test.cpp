// The CPU kernels against a float64 reference, where there is no Python: `kernel_test PATH` expects that path to run.
// Each case appends to a paged cache of random codes, attends to it and scores its tokens.
#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <iostream>
#include <numeric>
#include <random>
#include <string>
#include <vector>

#include "../cpp/expect.h"
#include "xqa/decoder_xqa_runner.h"

namespace {

using xqa::DataType;

double twoTo(int exponent) { return __builtin_bit_cast(double, int64_t{exponent + 1023} << 52); }

struct Type {
  DataType dtype;
  int bits, mantissaBits;
  double error;  // the most that one rounding may change a vector, relative to its length

  double decode(uint32_t code) const {
    if (dtype == DataType::kInt8) return static_cast<int8_t>(code);
    if (dtype == DataType::kFloat8E8M0) return twoTo(static_cast<int>(code) - 127);
    const int exponentBits = bits - 1 - mantissaBits, bias = (1 << (exponentBits - 1)) - 1;
    const int exponent = static_cast<int>(code >> mantissaBits) & ((1 << exponentBits) - 1);
    const double significand = code % (1U << mantissaBits) * twoTo(-mantissaBits) + (exponent > 0 ? 1 : 0);
    return (code >> (bits - 1) != 0 ? -significand : significand) * twoTo(std::max(exponent, 1) - bias);
  }
};

constexpr Type kFloat32{DataType::kFloat32, 32, 23, 2e-5}, kFloat16{DataType::kFloat16, 16, 10, 1.5e-3},
    kBFloat16{DataType::kBFloat16, 16, 7, 8e-3}, kE4M3{DataType::kFloat8E4M3, 8, 3, 0.07},
    kE5M2{DataType::kFloat8E5M2, 8, 2, 0.13}, kInt8{DataType::kInt8, 8, 0, 0.02},
    kFloat4{DataType::kFloat4E2M1x2, 4, 1, 0.25}, kE8M0{DataType::kFloat8E8M0, 8, 0, 0};

bool isWithin(double value, double least, double most) { return value >= least && value <= most; }

// Rows of `width` random values, each of a magnitude within [least, most].
class Rows {
 public:
  Rows(Type type, int rows, int width, double least, double most, std::mt19937& random)
      : type_(type), width_(width), bytes_(rows * width * type.bits / 8 + sizeof(uint32_t)) {
    for (int index = 0; index < rows * width; ++index) {
      uint32_t code = 0, word = 0;
      do {
        code = static_cast<uint32_t>(random()) >> (32 - type.bits);
      } while (!isWithin(std::abs(type.decode(code)), least, most));
      std::memcpy(&word, &bytes_[index * type.bits / 8], sizeof word);
      word |= code << index * type.bits % 8;
      std::memcpy(&bytes_[index * type.bits / 8], &word, sizeof word);
    }
  }

  double at(int row, int channel) const {
    const int bit = (row * width_ + channel) * type_.bits;
    uint32_t word = 0;
    std::memcpy(&word, &bytes_[bit / 8], sizeof word);
    return type_.decode(word >> bit % 8 & ~0U >> (32 - type_.bits));
  }

  bool operator==(const Rows& other) const { return bytes_ == other.bytes_; }

  xqa::TensorView view(int first, int second, int third) const {
    return xqa::TensorView::contiguous(bytes_.data(), type_.dtype,
                                       {first, second, third, type_.bits == 4 ? width_ / 2 : width_});
  }

 private:
  Type type_;
  int width_;
  std::vector<uint8_t> bytes_;
};

struct Case {
  Type query, storage, scale;
  int group;  // channels for each token scale; 0 for none
  int dim, rowsPerHead;
  bool adjusted;  // by a softcap, a window and a bias
};

template <typename Got, typename Want>
void expectClose(int dim, const Got& got, const Want& want, double tolerance, const std::string& what) {
  double error = 0, norm = 0;
  for (int channel = 0; channel < dim; ++channel) {
    error += std::pow(got(channel) - want(channel), 2);
    norm += std::pow(want(channel), 2);
  }
  expect(error <= tolerance * tolerance * norm, what + " within " + std::to_string(tolerance));
}

void check(const Case& test, const std::string& path, std::mt19937& random) {
  constexpr int kBlocks = 5, kSlots = 16, kKvHeads = 2, kLength = 75, kWindow = 70,
                kVectors = kBlocks * kSlots * kKvHeads;
  constexpr double kSoftcap = 3;
  const int dim = test.dim, heads = kKvHeads * test.rowsPerHead, groups = test.group == 0 ? 1 : dim / test.group;
  const bool bytes = test.storage.dtype == DataType::kInt8;
  const double largest = bytes ? 128 : 6, factor = test.storage.bits > 8 ? 1 : 2 / largest;
  const auto draw = [&](Type type, int rows, int width, double least, double most) {
    return Rows(type, rows, width, least, most, random);
  };
  const Rows q = draw(test.query, heads, dim, 0.01, 1), out = draw(test.query, heads, dim, 0, 1);
  const Rows added[] = {draw(test.query, kKvHeads, dim, 0.5, 1.9), draw(test.query, kKvHeads, dim, 0.5, 1.9)};
  const Rows stored[] = {draw(test.storage, kVectors, dim, 0, largest), draw(test.storage, kVectors, dim, 0, largest)};
  const Rows scales[] = {draw(test.scale, kVectors, groups, 0.25, 2), draw(test.scale, kVectors, groups, 0.25, 2)};
  const int32_t table[kBlocks] = {3, 0, 4, 1, 2}, length = kLength;

  xqa::KVBlockArray kv(stored[0].view(kBlocks, kSlots, kKvHeads), stored[1].view(kBlocks, kSlots, kKvHeads),
                       xqa::TensorView::contiguous(table, DataType::kInt32, {1, kBlocks}), xqa::KVLayout::kNHD);
  kv.kScale.value = kv.vScale.value = static_cast<float>(factor);
  if (test.group != 0) kv.kTokenScales = scales[0].view(kBlocks, kSlots, kKvHeads);
  if (test.group != 0) kv.vTokenScales = scales[1].view(kBlocks, kSlots, kKvHeads);
  xqa::XQAParams params;
  params.q = q.view(1, 1, heads);
  params.out = out.view(1, 1, heads);
  params.k = added[0].view(1, 1, kKvHeads);
  params.v = added[1].view(1, 1, kKvHeads);
  params.seqLens = xqa::TensorView::contiguous(&length, DataType::kInt32, {1});
  if (test.adjusted) params.softcap = kSoftcap;
  if (test.adjusted) params.window = kWindow;
  const Rows bias = draw(kFloat32, heads, kLength, 0.01, 2);
  if (test.adjusted) params.mask = bias.view(1, 1, heads);
  std::vector<float> lse(heads), scores(kVectors);
  params.lse = xqa::TensorView::contiguous(lse.data(), DataType::kFloat32, {1, 1, heads});
  xqa::DecoderXQARunner runner;
  expect(runner.explain(params, kv)[static_cast<int>(runner.run(params, kv))].kernel == path, "the path " + path);
  if (test.query.dtype == DataType::kBFloat16) {
    const Rows again = draw(test.query, heads, dim, 0, 1);
    params.out = again.view(1, 1, heads);
    runner.run(params, kv);
    expect(again == out, "a repeat with the same bits");
  }
  params.out = params.k = params.v = {};
  params.scores = xqa::TensorView::contiguous(scores.data(), DataType::kFloat32, {1, 1, kKvHeads, kBlocks * kSlots});
  runner.run(params, kv);

  std::vector<double> reals[2], wantedScores(kVectors);
  for (int side = 0; side < 2; ++side) {
    for (int row = 0; row < kVectors; ++row) {
      for (int channel = 0; channel < dim; ++channel) {
        const double scale = test.group == 0 ? 1 : scales[side].at(row, channel / test.group);
        reals[side].push_back(factor * stored[side].at(row, channel) * scale);
      }
    }
  }
  for (int head = 0; head < heads; ++head) {
    const int kvHead = head / test.rowsPerHead;
    const auto real = [&](int side, int token, int channel) {
      const int row = (table[token / kSlots] * kSlots + token % kSlots) * kKvHeads + kvHead;
      return reals[side][row * dim + channel];
    };
    std::vector<double> query(dim), sums(dim), weights(kLength);
    for (int channel = 0; channel < dim; ++channel) query[channel] = q.at(head, channel);
    double total = 0;
    for (int token = test.adjusted ? kLength - kWindow : 0; token < kLength; ++token) {
      double logit = 0;
      for (int channel = 0; channel < dim; ++channel) logit += query[channel] * real(0, token, channel);
      logit /= std::sqrt(dim);
      const double weight =
          std::exp(test.adjusted ? kSoftcap * std::tanh(logit / kSoftcap) + bias.at(head, token) : logit);
      total += weights[token] = weight;
      for (int channel = 0; channel < dim; ++channel) sums[channel] += weight * real(1, token, channel);
    }
    expectClose(
        dim, [&](int channel) { return out.at(head, channel); }, [&](int channel) { return sums[channel] / total; },
        test.query.error, "the output");
    for (int token = 0; token < kLength; ++token)
      wantedScores[kvHead * kBlocks * kSlots + token] += weights[token] / total;
    for (int side = 0; side < 2; ++side) {
      expectClose(
          dim, [&](int channel) { return real(side, kLength - 1, channel); },
          [&](int channel) { return added[side].at(kvHead, channel); }, test.storage.error, "the new token");
    }
  }
  expectClose(
      kVectors, [&](int slot) { return scores[slot]; }, [&](int slot) { return wantedScores[slot]; }, test.query.error,
      "the scores");
}

std::vector<Case> cases() {
  std::vector<Case> all;
  for (const Type& query : {kFloat32, kFloat16, kBFloat16}) {
    for (const int rows : {1, 3, 7, 19}) {
      for (const Type& storage : {query, kE4M3, kE5M2, kInt8, kFloat4}) {
        all.push_back({query, storage, kFloat32, 0, rows == 7 ? 128 : 86, rows, rows == 3});
        if (storage.bits > 8 || query.dtype == DataType::kFloat16 || rows == 19) continue;
        for (const Type& scale : {kFloat32, kE8M0}) all.push_back({query, storage, scale, 32, 96, rows, false});
        all.push_back({query, storage, kFloat32, 64, 64 * (rows % 3 + 1), rows, true});
        if (storage.bits == 4) all.push_back({query, storage, kE4M3, 16, 80, rows, false});
      }
    }
  }
  // Bands of 8 rows, whole and short, over heads that end within a read.
  for (const Type& storage : {kBFloat16, kInt8}) {
    for (const int rows : {8, 12, 64}) all.push_back({kBFloat16, storage, kFloat32, 0, 7 * rows + 4, rows, rows == 12});
  }
  return all;
}

}  // namespace

int main(int count, char** arguments) {
  int done = 0;
  try {
    expect(count == 2, "the name of a path");
    for (const Case& test : cases()) {
      std::mt19937 random(done);
      check(test, arguments[1], random);
      ++done;
    }
  } catch (const std::exception& error) {
    std::cerr << "case " << done << ": " << error.what() << '\n';
    return 1;
  }
  std::cout << done << " cases passed on " << arguments[1] << '\n';
}

// Every check that needs no tensor's contents, made while filling in the Problem.
#include <algorithm>
#include <cmath>
#include <limits>

#include "runner/arguments.h"
#include "runner/call.h"
#include "runner/memory.h"

namespace xqa::detail {
namespace {

constexpr int64_t kMaxInt = std::numeric_limits<int>::max();
constexpr double kMaxFloat = std::numeric_limits<float>::max(), kMinFloat = std::numeric_limits<float>::min();

char* bytes(const TensorView& tensor) { return static_cast<char*>(tensor.data); }

int atMost(int64_t limit, int64_t value, const char* name, const char* what) {
  if (value > limit) refuse(name, " has ", value, " ", what, "; the limit is ", limit);
  return static_cast<int>(value);
}

int capped(int64_t tokens) { return static_cast<int>(std::min<int64_t>(tokens, kMaxTokens)); }

float positiveFloat(const char* name, double value) {
  if (!(value >= kMinFloat && value <= kMaxFloat)) refuse(name, " must be positive and finite in float32, not ", value);
  return static_cast<float>(value);
}

Element elementOf(DataType dtype) {
  switch (dtype) {
    case DataType::kFloat16:
      return Element::kFloat16;
    case DataType::kBFloat16:
      return Element::kBFloat16;
    case DataType::kFloat8E4M3:
      return Element::kFloat8E4M3;
    case DataType::kInt8:
      return Element::kInt8;
    default:
      return Element::kFloat32;
  }
}

void requireFloats(const Argument& argument) {
  requireType(argument, {DataType::kFloat32, DataType::kFloat16, DataType::kBFloat16});
}

// These two take a tensor of one or two dimensions.
IndexArray indexArray(const Argument& argument) {
  requireType(argument, {DataType::kInt32, DataType::kInt64});
  const TensorView& tensor = argument.tensor;
  return {bytes(tensor), tensor.rank == 2 ? byteStride(tensor, 0) : 0, byteStride(tensor, tensor.rank - 1),
          tensor.dtype == DataType::kInt64};
}

FloatArray floatArray(const Argument& argument) {
  requireFloats(argument);
  const TensorView& tensor = argument.tensor;
  return {bytes(tensor), tensor.rank == 2 ? byteStride(tensor, 0) : 0, byteStride(tensor, tensor.rank - 1),
          elementOf(tensor.dtype)};
}

// Whether `part` views the first channels of `whole`. Their other sizes are already known to agree.
bool isLeadingChannels(const TensorView& part, const TensorView& whole) {
  const int last = whole.rank - 1;
  if (part.data != whole.data || part.shape[last] > whole.shape[last]) return false;
  for (int axis = 0; axis <= last; ++axis) {
    if (part.shape[axis] > 1 && byteStride(part, axis) != byteStride(whole, axis)) return false;
  }
  return true;
}

class Describer {
 public:
  Describer(Call& call, const char* tableName)
      : call_(call), params_(call.params), problem_(call.problem), table_{tableName, call.table} {}

  // `describeTable` is the one step in which the two caches differ.
  template <typename Step>
  void run(const Step& describeTable) {
    requireAddressable(argumentsOf(call_, table_.name));
    problem_.attends = static_cast<bool>(params_.q);
    problem_.appends = static_cast<bool>(params_.k);
    describeCache();
    describeBatch();
    describeLengths();
    describeTable(*this);
    if (problem_.attends) {
      describeQueries();
      describeLogits();
    } else {
      refuseAttentionOptions();
    }
    describeNewTokens();
    describeRope();
    describeDraftMask();
    requireSeparateWrites(argumentsOf(call_, table_.name), call_);
  }

  void describeBlockTable() {
    Cache& cache = problem_.cache;
    cache.addressing = Addressing::kPaged;
    requirePresent(table_);
    requireRank(table_, 2, "[batch, blocks]");
    const int64_t blocks = table_.tensor.shape[1];
    if (!params_.slots) requireShape(table_, {problem_.batch, blocks}, "[batch, blocks]");
    cache.table = indexArray(table_);
    cache.capacity = capped(int64_t{capped(blocks)} * cache.slotsPerRow);
  }

  void describeLinearBuffer(std::optional<int64_t> cyclicFrom) {
    Cache& cache = problem_.cache;
    cache.addressing = table_.tensor ? Addressing::kIndirect : Addressing::kLinear;
    cache.capacity = cache.slotsPerRow;
    if (cyclicFrom) {
      if (*cyclicFrom < 0 || *cyclicFrom >= cache.capacity) {
        refuse("cyclic_from must be one of the buffer's ", cache.capacity, " slots, not ", *cyclicFrom);
      }
      cache.cyclicFrom = static_cast<int>(*cyclicFrom);
    }
    if (table_.tensor) {
      requireRank(table_, 2, "[batch, slots]");
      const int64_t batch = params_.slots ? table_.tensor.shape[0] : problem_.batch;
      requireShape(table_, {batch, cache.slotsPerRow}, "[batch, slots]");
      cache.table = indexArray(table_);
    }
    const bool usesOwnRows = !params_.slots && (!table_.tensor || problem_.appends);
    if (usesOwnRows && cache.rows < problem_.batch) {
      refuse("kv has ", cache.rows, " rows, too few for a batch of ", problem_.batch);
    }
  }

 private:
  // The tensor whose form the call's other per-token tensors follow.
  Argument leader() const { return problem_.attends ? Argument{"q", params_.q} : Argument{"k", params_.k}; }
  bool isPacked() const { return static_cast<bool>(params_.cuSeqlensQ); }
  int tokenAxes() const { return leader().tensor.rank - 2; }
  int headAxis() const { return call_.kv.layout == KVLayout::kHND ? 1 : 2; }
  int slotAxis() const { return 3 - headAxis(); }

  void describeCache() {
    const KVCache& kv = call_.kv;
    const Argument k{"kv.k", kv.k}, v{"kv.v", kv.v};
    const char* axes = headAxis() == 1 ? "[rows, kv_heads, slots, dim]" : "[rows, slots, kv_heads, dim]";
    for (const Argument& argument : {k, v}) {
      requirePresent(argument);
      requireRank(argument, 4, axes);
    }
    requireType(k,
                {DataType::kFloat32, DataType::kFloat16, DataType::kBFloat16, DataType::kFloat8E4M3, DataType::kInt8});
    requireSameType(v, k);
    requireShape(v, {kv.k.shape[0], kv.k.shape[1], kv.k.shape[2], kv.v.shape[3]}, axes);

    problem_.kvHeads = atMost(kMaxHeads, kv.k.shape[headAxis()], k.name, "heads");
    problem_.dim = atMost(kMaxHeadDim, kv.k.shape[3], k.name, "channels in its head dim");
    problem_.valueDim = atMost(kMaxValueDim, kv.v.shape[3], v.name, "channels in its head dim");
    if (problem_.kvHeads == 0 || problem_.dim == 0 || problem_.valueDim == 0) {
      refuse("kv needs at least one head and a head dim of at least 1, not ", shapeOf(kv.k), " and ", shapeOf(kv.v));
    }

    Cache& cache = problem_.cache;
    cache.type = elementOf(kv.k.dtype);
    cache.rows = atMost(kMaxInt, kv.k.shape[0], k.name, "rows");
    cache.slotsPerRow = atMost(kMaxTokens, kv.k.shape[slotAxis()], k.name, "slots in a row");
    cache.cyclicFrom = -1;
    cache.k = cacheTensor(k, "k_scale", kv.kScale);
    cache.v = cacheTensor(v, "v_scale", kv.vScale);
    cache.valuesInKeys = !isEmpty(kv.k) && isLeadingChannels(kv.v, kv.k);
  }

  CacheTensor cacheTensor(const Argument& argument, const char* scaleName, const KVScale& scale) const {
    const TensorView& tensor = argument.tensor;
    if (!isEmpty(tensor) && tensor.shape[3] > 1 && tensor.strides[3] != 1) {
      refuse(argument.name, " must have stride 1 in its last dimension, not ", tensor.strides[3],
             "; the cache is never copied");
    }
    CacheTensor result{};
    result.data = bytes(tensor);
    result.rowStride = byteStride(tensor, 0);
    result.headStride = byteStride(tensor, headAxis());
    result.slotStride = byteStride(tensor, slotAxis());
    result.scale = positiveFloat(scaleName, scale.value);
    result.type = elementOf(tensor.dtype);
    result.factor.value = result.scale;
    if (!scale.tensor) return result;

    if (scale.value != 1) refuse(scaleName, " is given both as a number and as a tensor");
    requireType({scaleName, scale.tensor}, {DataType::kFloat32});
    const int64_t count = scale.tensor.rank == 0 ? 1 : scale.tensor.shape[0];
    if (scale.tensor.rank > 1 || (count != 1 && count != problem_.kvHeads)) {
      refuse(scaleName, " must hold one value, or one for each of ", problem_.kvHeads, " KV heads, not ",
             shapeOf(scale.tensor));
    }
    result.scales = bytes(scale.tensor);
    result.scaleStride = count > 1 ? byteStride(scale.tensor, 0) : 0;
    result.factor = {result.scales, result.scaleStride, 0, 1};
    return result;
  }

  void describeBatch() {
    if (!problem_.attends && !problem_.appends) refuse("q is required, or k for a call that only appends");
    const Argument first = leader();
    const TensorView& tensor = first.tensor;
    if (isPacked()) {
      requireRank(first, 3, "[tokens, heads, dim] with cu_seqlens_q");
    } else if (tensor.rank != 4) {
      requireRank(first, 3, "[batch, heads, dim] or [batch, q_len, heads, dim]");
    }
    requireFloats(first);
    if (bytesOf(problem_.cache.type) > 1) requireSameType(first, {"the cache", call_.kv.k});
    problem_.type = problem_.outType = elementOf(tensor.dtype);
    problem_.outScale.value = 1;

    const int outer = atMost(kMaxTokens, tensor.shape[0], first.name, isPacked() ? "tokens" : "requests");
    if (isPacked()) {
      problem_.tokens = outer;
      describePacking();
    } else {
      if (params_.maxQLen) refuse("max_q_len goes with cu_seqlens_q; without it the shape of q gives the length");
      problem_.batch = outer;
      problem_.maxQLen = tensor.rank == 4 ? atMost(kMaxTokens, tensor.shape[1], first.name, "tokens") : 1;
      problem_.tokens = atMost(kMaxTokens, int64_t{outer} * problem_.maxQLen, first.name, "tokens");
    }

    problem_.heads = atMost(kMaxHeads, tensor.shape[tokenAxes()], first.name, "heads");
    atMost(kMaxInt, int64_t{problem_.tokens} * problem_.heads, first.name, "tokens x heads");
    problem_.group = problem_.heads / problem_.kvHeads;
  }

  void describePacking() {
    const Argument offsets{"cu_seqlens_q", params_.cuSeqlensQ};
    requireRank(offsets, 1, "[batch + 1]");
    if (offsets.tensor.shape[0] == 0) refuse("cu_seqlens_q must be [batch + 1], not empty");
    problem_.cuSeqlensQ = indexArray(offsets);
    problem_.batch = atMost(kMaxTokens, offsets.tensor.shape[0] - 1, offsets.name, "requests");

    const TensorView& mask = params_.draftMask;
    const int64_t bound = params_.maxQLen.value_or(mask.rank == 3 ? mask.shape[1] : problem_.tokens);
    if (bound < 0) refuse("max_q_len must not be negative, but is ", bound);
    problem_.maxQLen = std::min(capped(bound), problem_.tokens);
  }

  void describeLengths() {
    if (params_.slots) {
      describeSlots();
      return;
    }
    const char* axes = isPacked() ? "[batch], one shorter than cu_seqlens_q," : "[batch]";
    const Argument lengths{"seq_lens", params_.seqLens}, starts{"seq_starts", params_.seqStarts};
    requirePresent(lengths);
    requireShape(lengths, {problem_.batch}, axes);
    problem_.seqLens = indexArray(lengths);
    if (!starts.tensor) return;
    requireShape(starts, {problem_.batch}, axes);
    problem_.seqStarts = indexArray(starts);
  }

  void describeSlots() {
    if (problem_.attends) refuse("slots goes with a call that only appends");
    if (params_.seqLens) refuse("slots stands in place of seq_lens: give one of them");
    const Argument slots{"slots", params_.slots};
    requireShapeOf(slots, perToken({}), "one per new token");
    problem_.slots = indexArray(slots);
    if (tokenAxes() == 1 && !isPacked()) std::swap(problem_.slots.rowStride, problem_.slots.stride);
  }

  // The shape of a tensor that has `inner` for each new token.
  TensorView perToken(std::initializer_list<int64_t> inner) const {
    TensorView expected = leader().tensor;
    expected.rank = tokenAxes();
    for (const int64_t size : inner) expected.shape[expected.rank++] = size;
    return expected;
  }

  TokenTensor tokenTensor(const Argument& argument, std::initializer_list<int64_t> inner, const char* axes) const {
    requirePresent(argument);
    requireShapeOf(argument, perToken(inner), axes);
    const TensorView& tensor = argument.tensor;
    const int heads = tokenAxes();
    TokenTensor result{bytes(tensor), 0, 0, byteStride(tensor, heads), bytesOf(tensor.dtype)};
    (isPacked() ? result.tokenStride : result.requestStride) = byteStride(tensor, 0);
    if (heads == 2) result.tokenStride = byteStride(tensor, 1);
    if (tensor.rank > heads + 1 && tensor.shape[heads + 1] > 1 && !isEmpty(tensor)) {
      result.channelStride = byteStride(tensor, heads + 1);
    }
    return result;
  }

  void describeNewTokens() {
    const Argument k{"k", params_.k}, v{"v", params_.v};
    if (!problem_.appends) {
      if (v.tensor) refuse("k is required with v");
      return;
    }
    requireSameType(k, leader());
    problem_.newK = tokenTensor(k, {problem_.kvHeads, problem_.dim}, "[..., kv_heads, dim]");
    if (!v.tensor && (problem_.cache.valuesInKeys || isEmpty(call_.kv.v))) return;

    const TokenTensor values = tokenTensor(v, {problem_.kvHeads, problem_.valueDim}, "[..., kv_heads, value dim]");
    requireSameType(v, k);
    if (!problem_.cache.valuesInKeys) {
      problem_.newV = values;
    } else if (!isEmpty(v.tensor) && !isLeadingChannels(v.tensor, k.tensor)) {
      refuse("kv.v views the leading channels of kv.k, so v must be left out or be the same view of k");
    }
  }

  void describeRope() {
    const Argument cos{"rope.cos", params_.ropeCos}, sin{"rope.sin", params_.ropeSin};
    if (!cos.tensor && !sin.tensor && !params_.ropeInterleaved) return;
    requirePresent(cos);
    requirePresent(sin);
    if (!problem_.appends) refuse("rope rotates the new tokens, so it needs k and v");
    if (params_.slots) refuse("rope takes its positions from seq_lens, so it does not go with slots");
    requireRank(cos, 2, "[positions, rotated_dim / 2]");
    requireShapeOf(sin, cos.tensor, "the shape of rope.cos");
    requireSameType(sin, cos);
    const int64_t pairs = cos.tensor.shape[1];
    if (pairs < 1 || pairs > problem_.dim / 2) {
      refuse("rope.cos must be [positions, rotated_dim / 2] with rotated_dim from 2 to the head dim, ", problem_.dim,
             ", not ", shapeOf(cos.tensor));
    }
    problem_.rope = {floatArray(cos), floatArray(sin), capped(cos.tensor.shape[0]), static_cast<int>(pairs),
                     params_.ropeInterleaved};
  }

  void describeDraftMask() {
    const Argument mask{"draft_mask", params_.draftMask};
    if (!mask.tensor) return;
    requireType(mask, {DataType::kBool});
    requireRank(mask, 3, "[batch, q_len, q_len]");
    const int64_t side = isPacked() ? std::max<int64_t>(mask.tensor.shape[1], problem_.maxQLen) : problem_.maxQLen;
    requireShape(mask, {problem_.batch, side, side},
                 isPacked() ? "[batch, max_q_len, max_q_len]" : "[batch, q_len, q_len]");
    problem_.draftMask = {bytes(mask.tensor), byteStride(mask.tensor, 0), byteStride(mask.tensor, 1),
                          byteStride(mask.tensor, 2)};
  }

  void describeQueries() {
    const Argument q{"q", params_.q}, out{"out", params_.out}, lse{"lse", params_.lse};
    if (problem_.heads == 0 || problem_.heads % problem_.kvHeads != 0) {
      refuse("q has ", problem_.heads, " heads, not a positive multiple of the cache's ", problem_.kvHeads,
             " KV heads (is the layout right?)");
    }
    problem_.q = tokenTensor(q, {problem_.heads, problem_.dim}, "[..., heads, the cache's dim]");
    problem_.out = tokenTensor(out, {problem_.heads, problem_.valueDim}, "[..., heads, value dim]");
    requireSameType(out, q);
    if (!lse.tensor) return;
    requireType(lse, {DataType::kFloat32});
    problem_.lse = tokenTensor(lse, {problem_.heads}, "[..., heads]");
  }

  void describeLogits() {
    const double scale = params_.scale.value_or(1 / std::sqrt(static_cast<double>(problem_.dim)));
    if (!(std::abs(scale) <= kMaxFloat)) refuse("scale must be finite in float32, not ", scale);
    problem_.scale = static_cast<float>(scale);
    if (params_.softcap) problem_.softcap = positiveFloat("softcap", *params_.softcap);

    const int64_t window = params_.window.value_or(kMaxTokens);
    if (window < 1) refuse("window counts the query itself, so it must be at least 1, not ", window);
    if (params_.sinkTokens < 0) refuse("sink_tokens must not be negative, but is ", params_.sinkTokens);
    problem_.window = capped(window);
    problem_.sinkTokens = capped(params_.sinkTokens);
    problem_.sinks = perHead({"sinks", params_.sinks});
    problem_.alibiSlopes = perHead({"alibi_slopes", params_.alibiSlopes});
    problem_.batchInvariant = params_.batchInvariant;
  }

  FloatArray perHead(const Argument& argument) const {
    if (!argument.tensor) return {};
    requireShape(argument, {problem_.heads}, "[heads]");
    return floatArray(argument);
  }

  void refuseAttentionOptions() {
    const auto forbid = [](const char* name, const auto& given) {
      if (given) refuse(name, " needs q: this call only appends");
    };
    forbid("out", params_.out);
    forbid("lse", params_.lse);
    forbid("seq_starts", params_.seqStarts);
    forbid("draft_mask without rope", params_.draftMask && !params_.ropeCos);
    forbid("scale", params_.scale);
    forbid("window", params_.window);
    forbid("sink_tokens", params_.sinkTokens);
    forbid("softcap", params_.softcap);
    forbid("sinks", params_.sinks);
    forbid("alibi_slopes", params_.alibiSlopes);
    problem_.window = kMaxTokens;
  }

  static constexpr int64_t kMaxHeads = 65535;

  const Call& call_;
  const XQAParams& params_;
  Problem& problem_;
  Argument table_;
};

}  // namespace

Call describe(const XQAParams& params, const KVLinearBuffer& kv) {
  Call call{{}, params, kv, kv.cacheIndirection};
  Describer(call, "cache_indirection").run([&](Describer& self) { self.describeLinearBuffer(kv.cyclicFrom); });
  return call;
}

Call describe(const XQAParams& params, const KVBlockArray& kv) {
  Call call{{}, params, kv, kv.blockTable};
  Describer(call, "block_table").run([](Describer& self) { self.describeBlockTable(); });
  return call;
}

}  // namespace xqa::detail

// The order of the checks, the form of the batch, and what all of the checks share.
#include <limits>
#include <utility>

#include "call/describer.h"

namespace xqa::detail {

Call describe(const XQAParams& params, const AnyKVCache& kv, Out out) { return Describer(params, kv).run(out); }

const Call& Describer::run(Out out) {
  const Arguments arguments = argumentsOf(call_, table_.name);
  requireAddressable(arguments);
  problem_.attends = static_cast<bool>(params_.q);
  problem_.appends = static_cast<bool>(params_.k);
  describeCache();
  describeBatch();
  params_.slots ? describeSlots() : describeLengths();
  kv_.isPaged ? describeBlockTable() : describeLinearBuffer();
  if (problem_.attends) {
    checkScalars(params_);
    describeQueries();
    params_.scores || params_.headWeights ? describeScores() : describeOutputs(out);
    describeLogits();
    describeVisibility();
    describeTokenLists();
    describeMask();
  } else {
    refuseAttentionOptions();
  }
  describeNewTokens();
  describeRope();
  describeDraftMask();
  requireSeparateWrites(arguments, call_);
  return call_;
}

void Describer::describeBatch() {
  if (!problem_.attends && !problem_.appends) refuse("q is required, or k for a call that only appends");
  const Argument first = leader();
  const TensorView& tensor = first.tensor;
  if (isPacked()) {
    requireRank(first, 3, "[tokens, heads, dim] with cu_seqlens_q");
  } else if (tensor.rank != 4) {
    requireRank(first, 3, "[batch, heads, dim] or [batch, q_len, heads, dim]");
  }
  problem_.type = problem_.outType = floatFormatOf(first);
  problem_.outScale.value = 1;
  if (!traitsOf(problem_.cache.k.type).isNarrow()) requireSameType(first, {"the cache", call_.kv.k});
  if (!traitsOf(problem_.cache.v.type).isNarrow()) requireSameType({"kv.v, unless it is narrow,", call_.kv.v}, first);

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
  atMost(std::numeric_limits<int>::max(), int64_t{problem_.tokens} * problem_.heads, first.name, "tokens x heads");
  problem_.group = problem_.heads / problem_.kvHeads;
  problem_.byGroup = Divisor::of(problem_.group);
}

void Describer::describePacking() {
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

void Describer::describeLengths() {
  const char* axes = isPacked() ? "[batch], one shorter than cu_seqlens_q," : "[batch]";
  const Argument lengths{"seq_lens", params_.seqLens}, starts{"seq_starts", params_.seqStarts};
  requirePresent(lengths);
  requireShape(lengths, {problem_.batch}, axes);
  problem_.seqLens = indexArray(lengths);
  if (!starts.tensor) return;
  requireShape(starts, {problem_.batch}, axes);
  problem_.seqStarts = indexArray(starts);
}

TensorView Describer::perToken(std::initializer_list<int64_t> inner) const {
  TensorView expected = leader().tensor;
  expected.rank = tokenAxes();
  for (const int64_t size : inner) expected.shape[expected.rank++] = size;
  return expected;
}

TokenTensor Describer::tokenTensor(const Argument& argument, std::initializer_list<int64_t> inner,
                                   const char* axes) const {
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

IndexArray Describer::perTokenIndices(const Argument& argument) const {
  requireShapeOf(argument, perToken({}), "one per new token");
  IndexArray result = indexArray(argument);
  if (tokenAxes() == 1 && !isPacked()) std::swap(result.rowStride, result.stride);
  return result;
}

// An engine allocates its tables once, for its largest batch.
void Describer::requireRowForEachRequest(const Argument& argument, int rank, const char* axes) const {
  requireRank(argument, rank, axes);
  if (params_.slots || argument.tensor.shape[0] >= problem_.batch) return;
  refuse(argument.name, " must be ", axes, " with at least ", problem_.batch, " rows, not ", shapeOf(argument.tensor));
}

float positiveFloat(const char* name, double value) {
  using Limits = std::numeric_limits<float>;
  if (!(value >= Limits::min() && value <= Limits::max())) {
    refuse(name, " must be positive and finite in float32, not ", value);
  }
  return static_cast<float>(value);
}

Element formatOf(const Argument& argument, std::initializer_list<DataType> allowed) {
  requireType(argument, allowed);
  return traitsOf(argument.tensor.dtype).format.value();  // NOLINT(bugprone-unchecked-optional-access)
}

Element floatFormatOf(const Argument& argument) {
  return formatOf(argument, {DataType::kFloat32, DataType::kFloat16, DataType::kBFloat16});
}

IndexArray indexArray(const Argument& argument) {
  requireType(argument, {DataType::kInt32, DataType::kInt64});
  const TensorView& tensor = argument.tensor;
  return {bytes(tensor), tensor.rank == 2 ? byteStride(tensor, 0) : 0, byteStride(tensor, tensor.rank - 1),
          tensor.dtype == DataType::kInt64};
}

FloatArray floatArray(const Argument& argument) {
  const TensorView& tensor = argument.tensor;
  return {bytes(tensor), tensor.rank == 2 ? byteStride(tensor, 0) : 0, byteStride(tensor, tensor.rank - 1),
          floatFormatOf(argument)};
}

Scale scaleOf(const char* name, const KVScale& scale) {
  if (!scale.tensor) return {nullptr, 0, 0, positiveFloat(name, scale.value)};
  if (scale.value != 1) refuse(name, " is given both as a number and as a tensor");
  requireType({name, scale.tensor}, {DataType::kFloat32});
  return {bytes(scale.tensor), 0, 0, 1};
}

bool isLeadingChannels(const TensorView& part, const TensorView& whole) {
  const int last = whole.rank - 1;
  if (part.data != whole.data || part.dtype != whole.dtype || part.shape[last] > whole.shape[last]) return false;
  for (int axis = 0; axis <= last; ++axis) {
    if (part.shape[axis] > 1 && byteStride(part, axis) != byteStride(whole, axis)) return false;
  }
  return true;
}

}  // namespace xqa::detail

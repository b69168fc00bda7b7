// The cache: its formats and scales, and how a token finds its row.
#include <limits>

#include "call/describer.h"

namespace xqa::detail {

void Describer::describeCache() {
  const KVCache& kv = call_.kv;
  const Argument k{"kv.k", kv.k}, v{"kv.v", kv.v};
  const char* axes = headAxis() == 1 ? "[rows, kv_heads, slots, dim]" : "[rows, slots, kv_heads, dim]";
  for (const Argument& argument : {k, v}) {
    requirePresent(argument);
    requireRank(argument, 4, axes);
  }
  Cache& cache = problem_.cache;
  cache.k = cacheTensor(k);
  cache.v = cacheTensor(v);
  requireShape(v, {kv.k.shape[0], kv.k.shape[1], kv.k.shape[2], kv.v.shape[3]}, axes);

  problem_.kvHeads = atMost(kMaxHeads, kv.k.shape[headAxis()], k.name, "heads");
  problem_.dim = atMost(kMaxHeadDim, channelsOf(kv.k), k.name, "channels in its head dim");
  problem_.valueDim = atMost(kMaxValueDim, channelsOf(kv.v), v.name, "channels in its head dim");
  if (problem_.kvHeads == 0 || problem_.dim == 0 || problem_.valueDim == 0) {
    refuse("kv needs at least one head and a head dim of at least 1, not ", shapeOf(kv.k), " and ", shapeOf(kv.v));
  }

  cache.rows = atMost(std::numeric_limits<int>::max(), kv.k.shape[0], k.name, "rows");
  cache.slotsPerRow = atMost(kMaxTokens, kv.k.shape[slotAxis()], k.name, "slots in a row");
  cache.cyclicFrom = -1;
  cache.lap = Divisor::of(cache.slotsPerRow);
  cache.k.factor = cacheFactor("k_scale", kv.kScale, problem_.dim);
  cache.v.factor = cacheFactor("v_scale", kv.vScale, problem_.valueDim);
  cache.k.tokenScales = tokenScales({"k_token_scales", kv.kTokenScales}, k, problem_.dim);
  cache.v.tokenScales = tokenScales({"v_token_scales", kv.vTokenScales}, v, problem_.valueDim);
  cache.valuesInKeys = areValuesInKeys();
}

CacheTensor Describer::cacheTensor(const Argument& argument) const {
  const TensorView& tensor = argument.tensor;
  CacheTensor result{};
  result.type = formatOf(argument, {DataType::kFloat32, DataType::kFloat16, DataType::kBFloat16, DataType::kFloat8E4M3,
                                    DataType::kFloat8E5M2, DataType::kInt8, DataType::kFloat4E2M1x2});
  if (!isEmpty(tensor) && tensor.shape[3] > 1 && tensor.strides[3] != 1) {
    refuse(argument.name, " must have stride 1 in its last dimension, not ", tensor.strides[3],
           "; the cache is never copied");
  }
  result.data = bytes(tensor);
  result.rowStride = byteStride(tensor, 0);
  result.headStride = byteStride(tensor, headAxis());
  result.slotStride = byteStride(tensor, slotAxis());
  return result;
}

Scale Describer::cacheFactor(const char* name, const KVScale& scale, int dim) const {
  Scale result = scaleOf(name, scale);
  const TensorView& tensor = scale.tensor;
  if (tensor.rank < 1) return result;
  const auto isOneOr = [&](int axis, int size) { return tensor.shape[axis] == 1 || tensor.shape[axis] == size; };
  if (tensor.rank > 2 || !isOneOr(0, problem_.kvHeads) || (tensor.rank == 2 && !isOneOr(1, dim))) {
    refuse(name, " must hold one value, or be [kv_heads] or [kv_heads, dim] = [", problem_.kvHeads, ", ", dim,
           "], not ", shapeOf(tensor));
  }
  result.headStride = byteStride(tensor, 0);
  if (tensor.rank == 2) result.channelStride = byteStride(tensor, 1);
  return result;
}

TokenScales Describer::tokenScales(const Argument& argument, const Argument& cache, int dim) const {
  const TensorView &tensor = argument.tensor, &stored = cache.tensor;
  if (!tensor) return {};
  if (!traitsOf(traitsOf(stored.dtype).format.value_or(Element::kFloat32)).isNarrow()) {
    refuse(argument.name, " goes with a cache of 8 or 4 bits, but ", cache.name, " is ", nameOf(stored.dtype));
  }
  const Element type = formatOf(argument, {DataType::kFloat32, DataType::kFloat8E4M3, DataType::kFloat8E8M0});
  const char* axes = headAxis() == 1 ? "[rows, kv_heads, slots, groups]" : "[rows, slots, kv_heads, groups]";
  requireRank(argument, 4, axes);
  const int64_t groups = tensor.shape[3];
  requireShape(argument, {stored.shape[0], stored.shape[1], stored.shape[2], groups}, axes);
  if (groups != 1 && (groups == 0 || dim % groups != 0 || dim / groups % kScaleGroupStep != 0)) {
    refuse(argument.name, " has ", groups, " groups for ", dim,
           " channels, but a group is the whole head or a multiple of ", kScaleGroupStep, " channels");
  }
  return {bytes(tensor),
          byteStride(tensor, 0),
          byteStride(tensor, headAxis()),
          byteStride(tensor, slotAxis()),
          byteStride(tensor, 3),
          type,
          static_cast<int>(dim / groups)};
}

bool Describer::areValuesInKeys() const {
  const KVCache& kv = call_.kv;
  if (isEmpty(kv.k) || !isLeadingChannels(kv.v, kv.k)) return false;
  const int keyGroup = problem_.cache.k.tokenScales.group, valueGroup = problem_.cache.v.tokenScales.group;
  if (keyGroup == 0 || valueGroup == 0) return keyGroup == valueGroup;
  return isLeadingChannels(kv.vTokenScales, kv.kTokenScales) && valueGroup == std::min(keyGroup, problem_.valueDim);
}

void Describer::describeBlockTable() {
  Cache& cache = problem_.cache;
  cache.addressing = Addressing::kPaged;
  requirePresent(table_);
  requireRowForEachRequest(table_, 2, "[batch, blocks]");
  cache.table = indexArray(table_);
  cache.capacity = capped(int64_t{capped(table_.tensor.shape[1])} * cache.slotsPerRow);
}

void Describer::describeLinearBuffer() {
  Cache& cache = problem_.cache;
  cache.addressing = table_.tensor ? Addressing::kIndirect : Addressing::kLinear;
  cache.capacity = cache.slotsPerRow;
  if (kv_.cyclicFrom) {
    if (*kv_.cyclicFrom < 0 || *kv_.cyclicFrom >= cache.capacity) {
      refuse("cyclic_from must be one of the buffer's ", cache.capacity, " slots, not ", *kv_.cyclicFrom);
    }
    cache.cyclicFrom = static_cast<int>(*kv_.cyclicFrom);
    cache.lap = Divisor::of(cache.slotsPerRow - cache.cyclicFrom);
  }
  if (table_.tensor) {
    requireRowForEachRequest(table_, 2, "[batch, slots]");
    requireShape(table_, {table_.tensor.shape[0], cache.slotsPerRow}, "[batch, slots]");
    cache.table = indexArray(table_);
  }
  const bool usesOwnRows = !params_.slots && (!table_.tensor || problem_.appends);
  if (usesOwnRows && cache.rows < problem_.batch) {
    refuse("kv has ", cache.rows, " rows, too few for a batch of ", problem_.batch);
  }
}

}  // namespace xqa::detail

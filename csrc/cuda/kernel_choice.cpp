#include "cuda/kernel_choice.h"

#include <algorithm>
#include <numeric>

#include "kernels/params.h"
#include "xqa/errors.h"

namespace xqa::detail {
namespace {

// Outermost last. A dimension of one element has no stride to speak of, and is given a packed one.
template <typename Tensor>
std::array<uint64_t, 3> stridesOf(const Problem& problem, const Tensor& tensor, Int64 vectorBytes) {
  const std::array<Int64, 3> sizes{problem.cache.slotsPerRow, problem.kvHeads, problem.cache.rows};
  const std::array<Int64, 3> given{tensor.slotStride, tensor.headStride, tensor.rowStride};
  std::array<uint64_t, 3> strides{};
  uint64_t packed = vectorBytes;
  for (size_t i = 0; i < strides.size(); ++i) {
    strides[i] = sizes[i] > 1 ? given[i] : packed;
    packed = strides[i] * sizes[i];
  }
  return strides;
}

// Of every vector's first byte and size, up to 16.
template <typename Tensor>
int alignmentOf(const Problem& problem, const Tensor& tensor, int vectorBytes) {
  uint64_t bits = 16 | reinterpret_cast<uintptr_t>(tensor.data) | vectorBytes;
  for (const uint64_t stride : stridesOf(problem, tensor, vectorBytes)) bits |= stride;
  return static_cast<int>(bits & -bits);
}

VectorShape vectorShapeOf(const Problem& problem, const CacheTensor& tensor, int dim) {
  const TokenScales& scales = tensor.tokenScales;
  if (scales.group == 0) return {tensor.type, dim};
  VectorShape shape{tensor.type, dim, scales.type, scales.group, traitsOf(scales.type).bytesFor(1)};
  const int alignment = alignmentOf(problem, scales, shape.scaleBytes());
  if (alignment >= 4 && scales.groupStride == shape.scaleAlignment) shape.scaleAlignment = alignment;
  return shape;
}

unsigned maskOptionOf(const Problem& problem) {
  const Mask& mask = problem.mask;
  if (!mask.isPresent()) return 0;
  if (mask.rows.channelStride >> 32 != 0) throw UnsupportedError("it takes masks whose tokens are under 4 GiB apart");
  if (mask.kind == Mask::Kind::kBias) return mask.biasType == Element::kFloat32 ? kBias32 : kBias16;
  const bool isShared =
      (mask.rows.headStride == 0 || problem.group == 1) && (mask.rows.tokenStride == 0 || problem.maxQLen <= 1);
  return isShared && !problem.tokenLists.present ? kSharedMask : kRowMask;
}

unsigned optionsOf(const Problem& problem) {
  const Cache& cache = problem.cache;
  const auto when = [](bool holds, unsigned option) { return holds ? option : 0; };
  return when(cache.valuesInKeys, kValuesInKeys) | when(problem.qv.data != nullptr, kQv) |
         when(cache.k.factor.hasChannels() || cache.v.factor.hasChannels(), kChannelScales) |
         when(problem.draftMask.data != nullptr, kDraftMask) | when(problem.chunk > 0, kChunks) |
         when(problem.tokenLists.present, kLists) | when(problem.softcap != 0, kSoftcap) |
         when(problem.alibiSlopes.data != nullptr, kAlibi) |
         when(cache.sharedPrefix > problem.seqStarts.absent, kSharedPrefix) | maskOptionOf(problem) |
         when(problem.scoring == Scoring::kIndex, kIndexScores) |
         when(problem.scoring == Scoring::kAttention, kAttentionScores);
}

// TMA copies tiles of 16 tokens, each of which must be one box of the tensor.
void requireTmaCanAddress(const Problem& problem, const Geometry& geometry) {
  const Cache& cache = problem.cache;
  if (cache.addressing == Addressing::kIndirect) throw UnsupportedError("TMA cannot follow cache_indirection");
  if (cache.addressing == Addressing::kPaged && cache.slotsPerRow % kTileTokens != 0) {
    throw UnsupportedError("TMA needs a block size that is a multiple of 16, not " + std::to_string(cache.slotsPerRow));
  }
  if (cache.cyclicFrom >= 0 && (cache.cyclicFrom % kTileTokens != 0 || cache.capacity % kTileTokens != 0)) {
    throw UnsupportedError("TMA needs a cyclic buffer to wrap at multiples of 16 slots");
  }
  if (geometry.shape.has(kSharedPrefix) && cache.sharedPrefix % kTileTokens != 0) {
    throw UnsupportedError("with these options TMA needs a shared_prefix that is a multiple of 16");
  }
  if (cache.rows == 0 || cache.slotsPerRow == 0) throw UnsupportedError("TMA cannot describe an empty cache");
  for (const TensorMapShape& map : tensorMapsFor(problem, geometry)) {
    for (const uint64_t stride : map.strides) {
      if (stride < map.sizes[0] * kMapElementBytes || stride >= uint64_t{1} << 40) {
        throw UnsupportedError("TMA cannot describe a cache with broadcast, overlapping or negative strides");
      }
    }
  }
}

}  // namespace

AttentionShape shapeOf(const Problem& problem, int queries) {
  const Cache& cache = problem.cache;
  AttentionShape shape{problem.type, vectorShapeOf(problem, cache.k, problem.dim),
                       vectorShapeOf(problem, cache.v, problem.valueDim)};
  shape.rows = std::min(problem.group, 64) * std::clamp(queries, 1, 64);
  shape.alignment =
      std::min(alignmentOf(problem, cache.k, shape.keys.bytes()), alignmentOf(problem, cache.v, shape.values.bytes()));
  shape.options = optionsOf(problem);
  if (shape.has(kScores)) shape.groupFactor = std::gcd(problem.group, 32);
  return canonical(shape);
}

// The Hopper type is not chosen unasked until real hardware has shown where it is right and faster.
KernelSpec chooseKernel(const Problem& problem, const AttentionShape& shape, const PlanTarget& target,
                        std::string& note) {
  if (target.kernelType == XQAKernelType::kHOPPER_WARP_SPECIALIZED) {
    try {
      const KernelSpec spec = attentionSpec(shape, *target.kernelType, target.arch, target.tuning);
      requireTmaCanAddress(problem, spec);
      return spec;
    } catch (const UnsupportedError& error) {
      note = std::string("not the Hopper kernel: ") + error.what();
    }
  } else if (!target.kernelType && target.arch == 90) {
    note = "not the Hopper kernel: it runs only with kernel_type='hopper' or XQA_KERNEL=hopper";
  }
  return attentionSpec(shape, XQAKernelType::kAMPERE_WARP_SPECIALIZED, target.arch, target.tuning);
}

std::array<TensorMapShape, 2> tensorMapsFor(const Problem& problem, const Geometry& geometry) {
  const auto mapOf = [&](const CacheTensor& tensor, const VectorShape& vector) {
    const auto wide = [](int value) { return static_cast<uint64_t>(value); };
    const int panelBytes = panelBytesFor(geometry.storedBytes(vector));
    return TensorMapShape{tensor.data,
                          {wide(vector.bytes() / kMapElementBytes), wide(problem.cache.slotsPerRow),
                           wide(problem.kvHeads), wide(problem.cache.rows)},
                          stridesOf(problem, tensor, vector.bytes()),
                          {static_cast<uint32_t>(panelBytes / kMapElementBytes), kTileTokens, 1, 1},
                          panelBytes};
  };
  return {mapOf(problem.cache.k, geometry.shape.keys), mapOf(problem.cache.v, geometry.shape.values)};
}

}  // namespace xqa::detail

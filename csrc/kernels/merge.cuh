// Combines the partial results of each unit that was split, always in the same order. Block x takes one split.
#pragma once

#include "kernels/partial.cuh"

namespace xqa::detail {

XQA_INLINE Split findSplit(const AttentionParams& params) {
  const Schedule& schedule = params.schedule;
  if (schedule.cuts == Cuts::kEven) return schedule.splits[blockIdx.x];

  const int request = blockIdx.x / schedule.unitsPerRequest, unit = blockIdx.x % schedule.unitsPerRequest;
  const Workload workload = Workload::of<true>(params, loadRequest(params.problem, request), schedule.rowTile);
  return {request, unit, schedule.slotRows, unit < workload.units ? workload.parts : 0};
}

XQA_INLINE Partial absorbParts(const AttentionParams& params, const Split& split, int firstPart, int row, int channel) {
  const Schedule& schedule = params.schedule;
  const int valueDim = params.problem.valueDim;
  Partial share;
#pragma unroll 1
  for (int first = firstPart; first < split.parts; first += kHelperWarps * kPartsInFlight) {
    const int count = lesser(split.parts - first, kPartsInFlight);
    Partial parts[kPartsInFlight];
#pragma unroll
    for (int i = 0; i < kPartsInFlight; ++i) {
      if (i >= count) break;
      const int part = first + i;
      const int slot = schedule.cuts == Cuts::kEven ? evenSlot(blockIdx.x + part, part == 0)
                                                    : fixedSlot(schedule, split.request, split.unit, part);
      parts[i] = Partial::load(partialRow(schedule, valueDim, slot, row), valueDim, channel);
    }
#pragma unroll
    for (int i = 0; i < kPartsInFlight; ++i) {
      if (i < count) share.absorb(parts[i]);
    }
  }
  return share;
}

// Returns the sum of the warps' shares, to the first warp.
XQA_INLINE Partial gatherShares(Partial share) {
  __shared__ float4 values[kHelperWarps][kWarpSize];
  __shared__ float2 tails[kHelperWarps][kWarpSize];
  values[warpIndex()][laneIndex()] = share.values;
  tails[warpIndex()][laneIndex()] = {share.reference, share.sum};
  __syncthreads();
#pragma unroll 1
  for (int warp = 1; warp < kHelperWarps && warpIndex() == 0; ++warp) {
    const float2 tail = tails[warp][laneIndex()];
    share.absorb({values[warp][laneIndex()], tail.x, tail.y});
  }
  __syncthreads();
  return share;
}

// With few parts, each warp takes a stretch of a row by itself. With many, the block's warps share one stretch's
// parts, so that even a unit spread over every SM needs few trips to memory.
XQA_INLINE void runKernel(const AttentionParams& params) {
  waitForPreviousKernel();
  const Problem& problem = params.problem;
  const Split split = findSplit(params);
  const bool shares = split.parts > kPartsInFlight;
  const unsigned stretches = mergeStretches(problem.valueDim);
  const unsigned first = shares ? blockIdx.y : blockIdx.y * kHelperWarps + warpIndex();
  if (split.parts < 2 || first >= split.rows * stretches) return;

  const Unit unit = Unit::at(problem, loadRequest(problem, split.request), split.unit, params.schedule.rowTile);
  for (unsigned index = first; index < unit.rows * stretches; index += gridDim.y * (shares ? 1 : kHelperWarps)) {
    const int row = index / stretches, channel = index % stretches * kMergeStretch + 4 * laneIndex();
    const bool inside = channel < problem.valueDim;
    Partial partial;
    if (inside) partial = absorbParts(params, split, shares ? warpIndex() * kPartsInFlight : 0, row, channel);
    if (shares) partial = gatherShares(partial);
    if (inside && (!shares || warpIndex() == 0)) finishRow(problem, problem.type, unit, row, channel, partial);
  }
}

}  // namespace xqa::detail

// Combines the partial results of each unit that was split, always in the same order. Block x takes one split.
#pragma once

#include "kernels/partial.cuh"

namespace xqa::detail {

XQA_INLINE Split findSplit(const AttentionParams& params) {
  const Schedule& schedule = params.schedule;
  if (schedule.cuts == Cuts::kEven) return schedule.splits[blockIdx.x];

  const int request = blockIdx.x / schedule.unitsPerRequest, unit = blockIdx.x % schedule.unitsPerRequest;
  const Workload workload = Workload::of<true>(params, loadRequest(params.problem, request), schedule.rowTile);
  return {request, unit, unit < workload.units ? workload.parts : 0};
}

constexpr int kPartsInFlight = 4;

// As many warps as it takes share the parts, so that even a unit spread over every SM needs few trips to memory.
XQA_INLINE int sharingWarps(const Split& split) { return lesser(ceilDiv(split.parts, kPartsInFlight), kHelperWarps); }

XQA_INLINE Partial absorbShare(const AttentionParams& params, const Split& split, int row, int channel) {
  const Schedule& schedule = params.schedule;
  const int valueDim = params.problem.valueDim;
  Partial share;
#pragma unroll 1
  for (int first = warpIndex() * kPartsInFlight; first < split.parts; first += kHelperWarps * kPartsInFlight) {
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
XQA_INLINE Partial gatherShares(Partial share, int warps) {
  __shared__ float4 values[kHelperWarps][kWarpSize];
  __shared__ float2 tails[kHelperWarps][kWarpSize];
  if (warps == 1) return share;

  values[warpIndex()][laneIndex()] = share.values;
  tails[warpIndex()][laneIndex()] = {share.reference, share.sum};
  syncBarrier(0, warps * kWarpSize);
#pragma unroll 1
  for (int warp = 1; warp < warps && warpIndex() == 0; ++warp) {
    const float2 tail = tails[warp][laneIndex()];
    share.absorb({values[warp][laneIndex()], tail.x, tail.y});
  }
  syncBarrier(0, warps * kWarpSize);
  return share;
}

XQA_INLINE void runKernel(const AttentionParams& params) {
  waitForPreviousKernel();
  const Split split = findSplit(params);
  const int warps = sharingWarps(split);
  if (split.parts < 2 || warpIndex() >= warps) return;

  const Problem& problem = params.problem;
  const Unit unit = Unit::at(problem, loadRequest(problem, split.request), split.unit, params.schedule.rowTile);
  for (int row = blockIdx.y; row < unit.rows; row += gridDim.y) {
    for (int first = 0; first < problem.valueDim; first += 4 * kWarpSize) {
      const int channel = first + 4 * laneIndex();
      const bool inside = channel < problem.valueDim;
      const Partial whole = gatherShares(inside ? absorbShare(params, split, row, channel) : Partial{}, warps);
      if (inside && warpIndex() == 0) finishRow(problem, problem.type, unit, row, channel, whole);
    }
  }
}

}  // namespace xqa::detail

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

// The warps take turns at the parts, so that a unit spread over every SM needs few trips to memory.
XQA_INLINE Partial absorbShare(const AttentionParams& params, const Split& split, int row, int channel) {
  const Schedule& schedule = params.schedule;
  const int valueDim = params.problem.valueDim;
  Partial share;
#pragma unroll 4
  for (int part = warpIndex(); part < split.parts; part += kHelperWarps) {
    const int slot = schedule.cuts == Cuts::kEven ? evenSlot(blockIdx.x + part, part == 0)
                                                  : fixedSlot(schedule, split.request, split.unit, part);
    share.absorb(Partial::load(partialRow(schedule, valueDim, slot, row), valueDim, channel));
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
  if (warpIndex() == 0) {
#pragma unroll
    for (int warp = 1; warp < kHelperWarps; ++warp) {
      const float2 tail = tails[warp][laneIndex()];
      share.absorb({values[warp][laneIndex()], tail.x, tail.y});
    }
  }
  __syncthreads();
  return share;
}

XQA_INLINE void runKernel(const AttentionParams& params) {
  waitForPreviousKernel();
  const Split split = findSplit(params);
  if (split.parts < 2) return;

  const Problem& problem = params.problem;
  const Unit unit = Unit::at(problem, loadRequest(problem, split.request), split.unit, params.schedule.rowTile);
  for (int row = blockIdx.y; row < unit.rows; row += gridDim.y) {
    for (int first = 0; first < problem.valueDim; first += 4 * kWarpSize) {
      const int channel = first + 4 * laneIndex();
      const bool inside = channel < problem.valueDim;
      const Partial whole = gatherShares(inside ? absorbShare(params, split, row, channel) : Partial{});
      if (inside && warpIndex() == 0) finishRow(problem, problem.type, unit, row, channel, whole);
    }
  }
}

}  // namespace xqa::detail

// The specialisation being compiled. KernelSpec::source() defines kGeometry and then includes one kernel.
#pragma once

#include "kernels/numbers.cuh"
#include "kernels/ptx.cuh"

namespace xqa::detail {

constexpr Element kQueryType = kGeometry.shape.type;
constexpr unsigned kOptions = kGeometry.shape.options | kIrregular;
XQA_INLINE constexpr bool has(unsigned option) { return (kOptions & option) != 0; }

template <bool kFirst, typename First, typename Second>
struct Choice {
  using Type = First;
};
template <typename First, typename Second>
struct Choice<false, First, Second> {
  using Type = Second;
};
template <bool kFirst, typename First, typename Second>
using Either = typename Choice<kFirst, First, Second>::Type;

// What a logit of 1 becomes. Base 2 saves a multiplication, but a bias must round as in torch, and not overflow.
constexpr float kLogitUnit = has(kBias | kIndexScores) ? 1 : kLog2E;
XQA_INLINE float weightOf(float logit) { return fastExp2(kLogitUnit == kLog2E ? logit : logit * kLog2E); }

constexpr int kValueDim = kGeometry.shape.values.dim;
constexpr int kRowTile = kGeometry.shape.rows;
constexpr int kWarpRows = kGeometry.warpRows();
constexpr int kSlices = kGeometry.slices(), kRowGroups = kRowTile / kWarpRows;
constexpr int kTeams = kGeometry.teams, kTeamWarps = kGeometry.teamWarps();
constexpr int kComputeWarps = kGeometry.computeWarps(), kComputeThreads = kComputeWarps * kWarpSize;
constexpr int kStages = kGeometry.stages;
constexpr bool kIsHopper = kGeometry.isHopper(), kUsesWgmma = kGeometry.usesWgmma();

constexpr int kQueryOffset = kGeometry.queryOffset();
constexpr int kExchangeOffset = kGeometry.exchangeOffset();

// Teams interleave, and so do slices, so that the warps with the first rows, which are never idle, land on different
// schedulers. A warpgroup of wgmma, though, is four warps in a row with the same slice.
XQA_INLINE int teamIndex() { return warpIndex() % kTeams; }
XQA_INLINE int rankInTeam() { return kTeamWarps == 1 ? 0 : warpIndex() / kTeams; }
XQA_INLINE int sliceIndex() { return (kUsesWgmma ? rankInTeam() / kRowGroups : rankInTeam()) % kSlices; }
XQA_INLINE int rowGroupIndex() { return (kUsesWgmma ? rankInTeam() : rankInTeam() / kSlices) % kRowGroups; }
XQA_INLINE int firstRowOfWarp() { return rowGroupIndex() * kWarpRows; }

XQA_INLINE void syncComputeWarps() { syncBarrier(1, kComputeThreads); }

XQA_INLINE void syncTeam() {
  if constexpr (kTeamWarps == 1) {
    __syncwarp();
  } else {
    syncBarrier(2 + teamIndex(), kTeamWarps * kWarpSize);
  }
}

// The warps that have the same tokens and rows.
XQA_INLINE int sliceGroupIndex() { return teamIndex() * kRowGroups + rowGroupIndex(); }
XQA_INLINE void syncSlices() { syncBarrier(6 + sliceGroupIndex(), kSlices * kWarpSize); }

}  // namespace xqa::detail

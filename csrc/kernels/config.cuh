// The specialisation being compiled. KernelSpec::source() defines kGeometry and then includes one kernel.
#pragma once

#include "kernels/numbers.cuh"
#include "kernels/ptx.cuh"

namespace xqa::detail {

constexpr Element kQueryType = kGeometry.shape.type;
constexpr Element kCacheType = kGeometry.shape.cacheType;
constexpr bool kWidens = kGeometry.widens();
// 8-bit caches widen to float16 most cheaply, so bfloat16 queries join them there.
constexpr Element kMathType = kWidens ? Element::kFloat16 : kQueryType;

constexpr int kDim = kGeometry.shape.dim, kValueDim = kGeometry.shape.valueDim;
constexpr int kKeyBytes = kGeometry.keyBytes(), kValueBytes = kGeometry.valueBytes();
constexpr bool kValuesInKeys = kGeometry.shape.valuesInKeys;
constexpr bool kHasDraftMask = kGeometry.shape.draftMask;
constexpr bool kHasSoftcap = kGeometry.shape.softcap;
constexpr bool kHasAlibi = kGeometry.shape.alibi;

constexpr int kRowTile = kGeometry.shape.rows;
constexpr int kWarpRows = kGeometry.warpRows();
constexpr int kTeams = kGeometry.teams, kTeamWarps = kGeometry.teamWarps();
constexpr int kComputeThreads = kGeometry.computeWarps() * kWarpSize;
constexpr int kBlockThreads = kGeometry.threads();
constexpr int kStages = kGeometry.stages;

constexpr int kRoundRows = kGeometry.roundRows();
constexpr int kScratchOffset = kGeometry.scratchOffset();
constexpr int kControlOffset = kGeometry.controlOffset();

// Teams interleave, so that the warps with the first rows, which are never idle, land on different schedulers.
XQA_INLINE int teamIndex() { return warpIndex() % kTeams; }
XQA_INLINE int rankInTeam() { return kTeamWarps == 1 ? 0 : warpIndex() / kTeams; }
XQA_INLINE int firstRowOfWarp() { return rankInTeam() * kWarpRows; }

XQA_INLINE void syncComputeWarps() { syncBarrier(1, kComputeThreads); }

XQA_INLINE void syncTeam() {
  if constexpr (kTeamWarps == 1) {
    __syncwarp();
  } else {
    syncBarrier(2 + teamIndex(), kTeamWarps * kWarpSize);
  }
}

}  // namespace xqa::detail

// The end of a piece: the teams' results meet in scratch, and leave as output or as one partial result.
#pragma once

#include "kernels/schedule.cuh"
#include "kernels/softmax.cuh"

namespace xqa::detail {

constexpr int kOutputPitch = kGeometry.outputPitch();

XQA_INLINE int scratchRow(int team, int row) { return kScratchOffset + (team * kRoundRows + row) * kOutputPitch; }

XQA_INLINE void combineTeams(const AttentionParams& params, const Piece& piece, int firstRow, int rows) {
  constexpr int kQuads = kValueDim / 4;
  const float scale = params.problem.cache.v.scaleOf(piece.unit.kvHead) * widenedScale(kCacheType);
#pragma unroll 1
  for (unsigned index = threadIdx.x; index < rows * kQuads; index += kComputeThreads) {
    const int row = index / kQuads, channel = index % kQuads * 4;
    const auto fromTeam = [&](int team) {
      return Partial::load(&sharedAt<float>(scratchRow(team, row)), kValueDim, channel);
    };
    Partial partial = fromTeam(0);
#pragma unroll
    for (int team = 1; team < kTeams; ++team) partial.absorb(fromTeam(team));
    partial.scaleValues(scale);

    if (piece.slot == kUnsplit) {
      finishRow(params.problem, kQueryType, piece.unit, firstRow + row, channel, partial);
    } else {
      partial.store(partialRow(params.schedule, kValueDim, piece.slot, firstRow + row), kValueDim, channel);
    }
  }
}

// Every computing warp must call this. `lostTokens`: the warp needed a token whose row is outside the cache.
template <typename Layout>
XQA_INLINE void finishPiece(const AttentionParams& params, const Piece& piece, const OnlineSoftmax<Layout>& softmax,
                            bool lostTokens) {
  const bool faulty = lostTokens || piece.unit.request.fault != Fault::kNone;
#pragma unroll 1
  for (int first = 0; first < kRowTile; first += kRoundRows) {
    if (first >= piece.unit.rows) break;
    const int rows = lesser(piece.unit.rows - first, kRoundRows), row = firstRowOfWarp() - first;
    if (row >= 0 && row < rows) softmax.store(scratchRow(teamIndex(), row), kOutputPitch, faulty);
    syncComputeWarps();
    combineTeams(params, piece, first, rows);
    syncComputeWarps();
  }
}

// Packed tokens that belong to no request. Every warp of the grid takes a share.
XQA_INLINE void clearPaddingTokens(const Problem& problem) {
  constexpr int kWarps = kBlockThreads / kWarpSize;
  if (problem.cuSeqlensQ.data == nullptr) return;
  const unsigned first = firstPaddingToken(problem) * problem.heads + blockIdx.x * kWarps + warpIndex();
#pragma unroll 1
  for (unsigned row = first; row < problem.tokens * problem.heads; row += gridDim.x * kWarps) {
    const unsigned token = row / problem.heads, head = row % problem.heads;
    char* out = problem.out.address(0, token, head);
#pragma unroll 1
    for (int channel = laneIndex(); channel < kValueDim; channel += kWarpSize) {
      *reinterpret_cast<short*>(out + channel * problem.out.channelStride) = 0;
    }
    if (laneIndex() == 0 && problem.lse.data != nullptr) {
      *reinterpret_cast<float*>(problem.lse.address(0, token, head)) = -infinity();
    }
  }
}

}  // namespace xqa::detail

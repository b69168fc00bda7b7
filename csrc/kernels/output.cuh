// The end of a piece: the teams' results meet in scratch, and leave as output or as one partial result.
#pragma once

#include "kernels/partial.cuh"
#include "kernels/schedule.cuh"
#include "kernels/tile.cuh"
#include "kernels/widening.cuh"

namespace xqa::detail {

constexpr int kRoundRows = kGeometry.roundRows();
constexpr int kRowQuads = kValueDim / 4;

// One team's results for a round of the unit's rows, in the form that Partial::load reads.
struct ScratchRows {
  int team, firstRow;

  XQA_INLINE bool holds(int row) const { return kRoundRows == kRowTile || (row & -kRoundRows) == firstRow; }

  XQA_INLINE float* at(int row) const {
    constexpr int kOffset = kGeometry.scratchOffset(), kPitch = kGeometry.outputPitch();
    return &sharedAt<float>(kOffset + (team * kRoundRows + row - firstRow) * kPitch);
  }

  template <int kCount>
  XQA_INLINE void store(int row, int channel, const float* values) const {
    if constexpr (kCount == 1) {
      at(row)[channel] = values[0];
    } else {
      *reinterpret_cast<float2*>(at(row) + channel) = {values[0], values[1]};
    }
  }

  XQA_INLINE void storeTail(int row, float reference, float sum) const {
    const float tail[] = {reference, sum};
    if (holds(row)) store<2>(row, kValueDim, tail);
  }
};

XQA_INLINE float4 valueFactors(const Problem& problem, int kvHead, int channel) {
  const auto of = [&](int offset) {
    return problem.cache.v.factor.of(kvHead, has(kChannelScales) ? channel + offset : 0) *
           Widening<Values::kType>::kFactor;
  };
  return {of(0), of(1), of(2), of(3)};
}

XQA_INLINE void combineTeams(const AttentionParams& params, const Piece& piece, int firstRow) {
  const int rows = lesser(piece.unit.rows - firstRow, kRoundRows);
#pragma unroll 1
  for (unsigned index = threadIdx.x; index < rows * kRowQuads; index += kComputeThreads) {
    const int row = firstRow + index / kRowQuads, channel = index % kRowQuads * 4;
    const auto fromTeam = [&](int team) {
      return Partial::load(ScratchRows{team, firstRow}.at(row), kValueDim, channel);
    };
    Partial partial = fromTeam(0);
#pragma unroll
    for (int team = 1; team < kTeams; ++team) partial.absorb(fromTeam(team));
    partial.scaleValues(valueFactors(params.problem, piece.unit.kvHead, channel));

    if (piece.slot == kUnsplit) {
      finishRow(params, kQueryType, piece.unit, row, channel, partial);
    } else {
      partial.store(partialRow(params.schedule, kValueDim, piece.slot, row), kValueDim, channel);
    }
  }
}

// Every computing warp must call this. `lostTokens`: the warp needed a token whose row is outside the cache.
template <typename Attention>
XQA_INLINE void finishPiece(const AttentionParams& params, const Piece& piece, Attention& attention, bool lostTokens) {
  attention.finish();
  syncComputeWarps();  // scratch overlays what other warps may still be reading
#pragma unroll 1
  for (int first = 0; first < kRowTile; first += kRoundRows) {
    if (first >= piece.unit.rows) break;
    attention.store({teamIndex(), first}, lostTokens);
    syncComputeWarps();
    combineTeams(params, piece, first);
    syncComputeWarps();
  }
}

// A warp writes zeros, or NaN, to the `index`th of a request's output rows from `firstToken` on.
XQA_INLINE void writeBlankRow(const Problem& problem, int request, int firstToken, unsigned index, bool faulty,
                              bool seesSink) {
  const unsigned token = firstToken + index / problem.heads, head = index % problem.heads;
  char* out = problem.out.address(request, token, head);
#pragma unroll 1
  for (int channel = laneIndex(); channel < kValueDim; channel += kWarpSize) {
    storeOutput(problem, kQueryType, out + channel * problem.out.channelStride, faulty ? notANumber() : 0);
  }
  if (laneIndex() != 0 || problem.lse.data == nullptr) return;
  const float lse = seesSink && problem.sinks.data != nullptr ? loadFloat(problem.sinks, 0, head) : -infinity();
  *reinterpret_cast<float*>(problem.lse.address(request, token, head)) = faulty ? notANumber() : lse;
}

// Requests of length 0 are not on the line, so that padding costs next to nothing. Faulty ones are among them.
// The last blocks go first, being the likeliest to be idle.
XQA_INLINE void answerEmptyRequests(const Problem& problem) {
#pragma unroll 1
  for (int index = gridDim.x - 1 - blockIdx.x; index < problem.batch; index += gridDim.x) {
    const Request request = loadRequest<kOptions>(problem, index);
    if (request.length > 0) continue;
#pragma unroll 1
    for (unsigned row = warpIndex(); row < request.qLen * problem.heads; row += kComputeWarps) {
      writeBlankRow(problem, index, request.firstQuery, row, request.fault != Fault::kNone, true);
    }
  }
}

// Packed tokens that belong to no request. Every warp of the grid takes a share.
XQA_INLINE void clearPaddingTokens(const Problem& problem) {
  const unsigned first = firstPaddingToken(problem) * problem.heads + blockIdx.x * kComputeWarps + warpIndex();
#pragma unroll 1
  for (unsigned row = first; row < problem.tokens * problem.heads; row += gridDim.x * kComputeWarps) {
    writeBlankRow(problem, 0, 0, row, false, false);
  }
}

// Every computing warp must call this.
XQA_INLINE void writeBlankRows(const AttentionParams& params) {
  if (!params.schedule.answersEmpty) return;
  answerEmptyRequests(params.problem);
  clearPaddingTokens(params.problem);
}

}  // namespace xqa::detail

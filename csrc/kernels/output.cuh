// The end of a piece: its results leave as output or as one partial result. Those of several teams meet in scratch.
#pragma once

#include "kernels/results.cuh"
#include "kernels/schedule.cuh"
#include "kernels/widening.cuh"

namespace xqa::detail {

constexpr int kRowQuads = kValueDim / 4;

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
      return Partial::load(InScratch{team, firstRow}.at(row), kValueDim, channel);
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

// False if the output's form leaves it to `combineTeams`.
template <typename Attention>
XQA_INLINE bool storeFromRegisters(const AttentionParams& params, const Piece& piece, const Attention& attention,
                                   bool lostTokens) {
  const Schedule& schedule = params.schedule;
  const float factor = valueFactors(params.problem, piece.unit.kvHead, 0).x;
  if (piece.slot != kUnsplit) {
    float* const slot = partialRow(schedule, kValueDim, piece.slot, 0);
    attention.store(PartialRows<InSlot>{{slot, piece.unit.rows, factor}}, lostTokens);
  } else if (schedule.hasPlainOutput && schedule.prefixResults.data == nullptr) {
    attention.store(OutputRows{params.problem, piece.unit, factor}, lostTokens);
  } else {
    return false;
  }
  syncComputeWarps();
  return true;
}

// Every computing warp must call this. `lostTokens`: the warp needed a token whose row is outside the cache.
template <typename Attention>
XQA_INLINE void finishPiece(const AttentionParams& params, const Piece& piece, const Attention& attention,
                            bool lostTokens) {
  syncComputeWarps();  // scratch overlays what other warps may still be reading
  if constexpr (kGeometry.storesFromRegisters()) {
    if (storeFromRegisters(params, piece, attention, lostTokens)) return;
  }
#pragma unroll 1
  for (int first = 0; first < kRowTile; first += kRoundRows) {
    if (first >= piece.unit.rows) break;
    attention.store(PartialRows<InScratch>{{teamIndex(), first}}, lostTokens);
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
  *reinterpret_cast<float*>(problem.lse.address(request, token, head)) = faulty ? notANumber() : problem.storedLse(lse);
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

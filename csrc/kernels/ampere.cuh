// The Ampere type, for every GPU from sm_80. Each team streams its own tiles through its own cp.async ring, so in
// plain decoding, where a team is one warp, the main loop has no block-wide barrier.
#pragma once

#include "kernels/scores.cuh"
#include "kernels/tile_copier.cuh"

namespace xqa::detail {

// The last warp, since the first ones load the queries.
XQA_INLINE bool keepsRecords() { return shuffle(warpIndex(), 0) == kComputeWarps - 1; }

// Hands the team's tiles to what `begin()` makes, and then calls `end(that, lostTokens)`.
template <typename Begin, typename End>
XQA_INLINE void streamPiece(const AttentionParams& params, const Piece& piece, Begin begin, End end) {
  constexpr bool kSkipsTiles = has(kMask) && !has(kLists);  // then only the copier knows which tiles come
  constexpr int kLead = kStages * kTeams;                   // how many tiles the copies run ahead
  const int team = kTeams == 1 ? 0 : kept(teamIndex()), firstTile = piece.firstTile + team;
  Either<has(kLists), ListCopier, Either<kSkipsTiles, MaskedCopier, RangeCopier>> copier(params.problem, piece,
                                                                                         firstTile);
  const auto fill = [&](int tile, int slot) {
    if (kSkipsTiles || tile < piece.endTile) copier.copy(tile, Stage<1>::at(slot * kTeams + team));
    commitCopies();
  };

  // The cache takes longest to arrive, so it is asked for before anything else is done.
  waitForPreviousKernel();
#pragma unroll 1
  for (int slot = 0; slot < kStages; ++slot) fill(firstTile + slot * kTeams, slot);
  auto attention = begin();

  int slot = 0;
#pragma unroll 1
  for (int tile = firstTile; kSkipsTiles || tile < piece.endTile; tile += kTeams) {
    waitForCopies<kStages - 1>();
    syncTeam();
    const Stage<1> stage = Stage<1>::at(slot * kTeams + team);
    const int firstPlace = kSkipsTiles ? stage.shownTile().firstPlace : piece.tiles.firstPlace(tile);
    if (kSkipsTiles && firstPlace < 0) break;
    attention.attend(stage, {firstPlace});
    syncTeam();
    copier.keepAhead(tile + kLead);
    fill(tile + kLead, slot);
    slot = slot == kStages - 1 ? 0 : slot + 1;
  }
  end(attention, copier.lostTokens());
}

XQA_INLINE void attendPiece(const AttentionParams& params, const Piece& piece, const Run& run) {
  const auto begin = [&] {
    if (keepsRecords()) run.recordSplit(params);
    return MmaAttention(params.problem, piece);
  };
  streamPiece(params, piece, begin, [&](auto& attention, bool lost) {
    attention.finish();
    finishPiece(params, piece, attention, lost);
  });
}

// A group that passes a row tile reads the tokens once for each.
XQA_INLINE void scorePiece(const AttentionParams& params, const Piece& piece) {
  const auto end = [&](const TokenScores&, bool lost) {
    if (lost) params.schedule.lostTokens[piece.request.index] = 1;
    syncComputeWarps();  // the next queries take these ones' place
  };
  Piece rowTile = piece;
#pragma unroll 1
  for (int rows = piece.unit.rows; rows > 0; rows -= kRowTile, rowTile.unit.firstRow += kRowTile) {
    rowTile.unit.rows = lesser(rows, kRowTile);
    streamPiece(params, piece, [&] { return TokenScores(params, rowTile); }, end);
  }
}

XQA_INLINE void runKernel(const AttentionParams& params) {
  if (!params.schedule.followsOwnLaunch) waitForPreviousKernel();
  Run run(params);
  run.forEachPiece(params, [&](const Piece& piece, const Run& state) {
    if constexpr (has(kScores)) {
      scorePiece(params, piece);
    } else {
      attendPiece(params, piece, state);
    }
  });
  waitForPreviousKernel();  // if there was no piece
  if constexpr (has(kScores)) return;
  if (keepsRecords()) run.clearUnusedSlots(params);
  writeBlankRows(params);
}

}  // namespace xqa::detail

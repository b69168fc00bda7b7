// The Ampere type, for every GPU from sm_80. Each team streams its own tiles through its own cp.async ring, so in
// plain decoding, where a team is one warp, the main loop has no block-wide barrier.
#pragma once

#include "kernels/mma_attention.cuh"
#include "kernels/tile_copier.cuh"

namespace xqa::detail {

// The last warp, since the first ones load the queries.
XQA_INLINE bool keepsRecords() { return shuffle(warpIndex(), 0) == kComputeWarps - 1; }

XQA_INLINE void attendPiece(const AttentionParams& params, const Piece& piece, const Run& run) {
  constexpr int kLead = kStages * kTeams;  // how many tiles the copies run ahead
  const int team = kTeams == 1 ? 0 : kept(teamIndex()), firstTile = piece.firstTile + team;
  Either<has(kLists), ListCopier, RangeCopier> copier(params.problem, piece, firstTile);
  const auto fill = [&](int tile, int slot) {
    if (tile < piece.endTile) copier.copy(tile, Stage<1>::at(slot * kTeams + team));
    commitCopies();
  };

  // The cache takes longest to arrive, so it is asked for before anything else is done.
#pragma unroll 1
  for (int slot = 0; slot < kStages; ++slot) fill(firstTile + slot * kTeams, slot);
  if (keepsRecords()) run.recordSplit(params);
  MmaAttention attention(params.problem, piece);

  int slot = 0;
#pragma unroll 1
  for (int tile = firstTile; tile < piece.endTile; tile += kTeams) {
    waitForCopies<kStages - 1>();
    syncTeam();
    attention.attend(Stage<1>::at(slot * kTeams + team), {piece.tiles.firstPlace(tile)});
    syncTeam();
    copier.keepAhead(tile + kLead);
    fill(tile + kLead, slot);
    slot = slot == kStages - 1 ? 0 : slot + 1;
  }
  finishPiece(params, piece, attention, copier.lostTokens());
}

XQA_INLINE void runKernel(const AttentionParams& params) {
  waitForPreviousKernel();
  Run run(params);
  run.forEachPiece(params, [&](const Piece& piece, const Run& state) { attendPiece(params, piece, state); });
  if (keepsRecords()) run.clearUnusedSlots(params);
  writeBlankRows(params);
}

}  // namespace xqa::detail

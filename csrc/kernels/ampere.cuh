// The Ampere type, for every GPU from sm_80. Each team streams its own tiles through its own cp.async ring, so in
// plain decoding, where a team is one warp, the main loop has no block-wide barrier.
#pragma once

#include "kernels/mma_attention.cuh"
#include "kernels/output.cuh"
#include "kernels/tile_copier.cuh"

namespace xqa::detail {

XQA_INLINE void attendPiece(const AttentionParams& params, const Piece& piece) {
  constexpr int kLead = kStages * kTeams;  // how many tiles the copies run ahead
  const int team = kept(teamIndex()), firstTile = piece.firstTile + team;

  TileCopier copier(params.problem, piece, firstTile);
  MmaAttention attention(params.problem, piece);

  // The first kStages turns only fill the ring.
  int slot = 0;
#pragma unroll 1
  for (int tile = firstTile - kLead; tile < piece.endTile; tile += kTeams) {
    const auto stage = Stage<1>::at(slot * kTeams + team);
    slot = slot == kStages - 1 ? 0 : slot + 1;
    if (tile >= firstTile) {
      waitForCopies<kStages - 1>();
      syncTeam();
      attention.attend(stage, {piece.tiles.firstToken(tile)});
      syncTeam();
    }
    if (tile + kLead < piece.endTile) copier.copy(tile + kLead, stage);
    commitCopies();
  }

  if constexpr (kTeams > 1) syncComputeWarps();  // scratch overlays every team's ring
  finishPiece(params, piece, attention.softmax, copier.lostTokens());
}

XQA_INLINE void runKernel(const AttentionParams& params) {
  waitForPreviousKernel();
  Run run(params);
  for (Piece piece; run.next(piece);) attendPiece(params, piece);
  clearPaddingTokens(params.problem);
}

}  // namespace xqa::detail

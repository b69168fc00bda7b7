// The Hopper type, for sm_90a. One producer warp keeps a deep TMA pipeline full, from one piece into the next, while
// the consumer warps compute; so the memory bus stays busy as they load queries and write results.
#pragma once

#include "kernels/mma_attention.cuh"
#include "kernels/output.cuh"
#include "kernels/pipeline.cuh"
#if XQA_USES_WGMMA
#include "kernels/wgmma_attention.cuh"
#endif

namespace xqa::detail {

#if XQA_USES_WGMMA
using Attention = WgmmaAttention;
#else
using Attention = MmaAttention;
#endif

constexpr int kNoRow = -1;  // outside the tensor map, so that the tile arrives as zeros

template <typename Panels>
XQA_INLINE void copyTile(const Panels& panels, const TensorMap& map, int row, int head, int slot, Mbarrier& arrival) {
#pragma unroll
  for (int panel = 0; panel < Panels::kCount; ++panel) {
    copyBox(sharedAddress(panels.panelOffset(panel)), map, panel * Panels::kWidth / bytesOf(kCacheType), slot, head,
            row, arrival, evictFirstPolicy());
  }
}

// The lanes look up 32 tiles at once, which keeps the block table's latency out of most stages.
XQA_INLINE void producePiece(const HopperParams& params, const Piece& piece, Pipeline& pipeline) {
  const Cache& cache = params.attention.problem.cache;
#pragma unroll 1
  for (int first = piece.firstTile; first < piece.endTile; first += kWarpSize) {
    const bool exists = first + laneIndex() < piece.endTile;
    Location location{kNoRow, 0};
    if (exists) location = locate(cache, piece.unit.request.index, piece.tiles.firstToken(first + laneIndex()));
    const int ownRow = location.isInside(cache) ? location.row : kNoRow;
    const unsigned lostTiles = __ballot_sync(kAllLanes, exists && ownRow == kNoRow);

#pragma unroll 1
    for (int lane = 0; lane < lesser(kWarpSize, piece.endTile - first); lane += kStageTiles) {
      int rows[kStageTiles], slots[kStageTiles];
#pragma unroll
      for (int tile = 0; tile < kStageTiles; ++tile) {
        rows[tile] = shuffle(ownRow, lane + tile);
        slots[tile] = shuffle(location.slot, lane + tile);
      }
      pipeline.waitUntilDrained();
      if (electOne()) {
        Mbarrier& arrival = pipeline.beginFilling(lostTiles >> lane);
#pragma unroll
        for (int tile = 0; tile < kStageTiles; ++tile) {
          const HopperStage to = pipeline.stage().fromTile(tile);
          copyTile(to.keys, params.keys, rows[tile], piece.unit.kvHead, slots[tile], arrival);
          if (!kValuesInKeys) copyTile(to.values, params.values, rows[tile], piece.unit.kvHead, slots[tile], arrival);
        }
      }
      pipeline.advance();
    }
  }
}

// TMA brings whole tiles, and a token that nobody sees may hold NaN, which a weight of zero would not cancel.
// Returns whether the tile has a token that is needed.
XQA_INLINE bool clearUnneededValues(const Problem& problem, const Piece& piece, const HopperStage::Values& values,
                                    int firstToken) {
  if (piece.reach.allSee(firstToken, kTileTokens)) return true;
  const unsigned needed = __ballot_sync(
      kAllLanes, isNeeded<kHasDraftMask>(problem, piece.unit.request, piece.reach, firstToken + laneIndex() % 16));
  if (needed == kAllLanes) return true;

  constexpr int kWidth = HopperStage::Values::kWidth;
#pragma unroll 1
  for (int byte = (rankInTeam() * kWarpSize + laneIndex()) * 16; byte < kTileTokens * kWidth;
       byte += kTeamWarps * kWarpSize * 16) {
    if ((needed >> (byte / kWidth) & 1) != 0) continue;
#pragma unroll
    for (int panel = 0; panel < HopperStage::Values::kCount; ++panel) {
      sharedAt<uint4>(values.panelOffset(panel) + byte) = {};
    }
  }
  fenceAsyncProxy();
  syncTeam();
  return needed != 0;
}

XQA_INLINE void consumePiece(const AttentionParams& params, const Piece& piece, Pipeline& pipeline) {
  Attention attention(params.problem, piece);
  const int ownTile = kept(teamIndex() * Attention::kTiles);
  bool lostTokens = false;

#pragma unroll 1
  for (int first = piece.firstTile + ownTile; first - ownTile < piece.endTile; first += kStageTiles) {
    const unsigned lostTiles = pipeline.waitUntilFilled() >> ownTile;
    const HopperStage stage = pipeline.stage().fromTile(ownTile);
    if (first < piece.endTile) {
      int firstTokens[Attention::kTiles];
#pragma unroll
      for (int tile = 0; tile < Attention::kTiles; ++tile) {
        firstTokens[tile] = kMaxTokens;  // past every request's end
        if (first + tile >= piece.endTile) continue;
        firstTokens[tile] = piece.tiles.firstToken(first + tile);
        const bool needed = clearUnneededValues(params.problem, piece, stage.values.fromTile(tile), firstTokens[tile]);
        lostTokens |= needed && (lostTiles >> tile & 1) != 0;
      }
      attention.attend(stage, firstTokens);
    }
    pipeline.release();
    pipeline.advance();
  }
  finishPiece(params, piece, attention.softmax, lostTokens);
}

XQA_INLINE void runKernel(const HopperParams& params) {
  // The shuffle shows the compiler that the role is the same throughout a warp.
  const bool produces = shuffle(threadIdx.x, 0) >= kComputeThreads;
  if (produces && electOne()) {
    prefetchTensorMap(params.keys);
    if (!kValuesInKeys) prefetchTensorMap(params.values);
    Pipeline::create();
  }
  waitForPreviousKernel();

  Run run(params.attention);
  Pipeline pipeline;
  if (produces) {
    for (Piece piece; run.next(piece);) producePiece(params, piece, pipeline);
  } else {
    for (Piece piece; run.next(piece);) consumePiece(params.attention, piece, pipeline);
  }
  clearPaddingTokens(params.attention.problem);
}

}  // namespace xqa::detail

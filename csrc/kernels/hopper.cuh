// The Hopper type, for sm_90a. One producer warp keeps a deep TMA pipeline full, from one piece into the next, while
// the consumer warps compute; so the memory bus stays busy as they load queries and write results.
#pragma once

#include "kernels/pipeline.cuh"
#if XQA_USES_WGMMA
#include "kernels/wgmma_attention.cuh"
#else
#include "kernels/mma_attention.cuh"
#endif

namespace xqa::detail {

#if XQA_USES_WGMMA
using Attention = WgmmaAttention;
#else
using Attention = MmaAttention;
#endif

// Three warpgroups start with 168 registers a thread, too few for 256 channels of output.
constexpr int kProducerRegisters = 72, kConsumerRegisters = 216;

constexpr int kNoRow = -1;  // outside the tensor map, so that the tile arrives as zeros

template <typename Panels>
XQA_INLINE void copyTile(const Panels& panels, const TensorMap& map, int row, int head, int slot, Mbarrier& arrival) {
#pragma unroll
  for (int panel = 0; panel < Panels::kCount; ++panel) {
    copyBox(sharedAddress(panels.panelOffset(panel)), map, panel * Panels::kWidth / kMapElementBytes, slot, head, row,
            arrival, evictFirstPolicy());
  }
}

// From here on the consumers may touch global memory, and overwrite the staged requests.
XQA_INLINE void announce(const Piece& piece, PieceRing& pieces) {
  waitForPreviousKernel();
  __syncwarp();
  pieces.waitUntilDrained();
  if (electOne()) pieces.fill(piece, 0);
  pieces.advance();
}

// The lanes look up 32 tiles at once, which keeps the block table's latency out of most stages.
// The consumers hear of the piece once its first stage is on its way, and load their queries as that arrives.
XQA_INLINE void producePiece(const HopperParams& params, const Piece& piece, StageRing& stages, PieceRing& pieces) {
  const Cache& cache = params.attention.problem.cache;
#pragma unroll 1
  for (int first = piece.firstTile; first < piece.endTile; first += kWarpSize) {
    const bool exists = first + laneIndex() < piece.endTile;
    Location location{kNoRow, 0};
    if (exists) location = locate<kOptions>(cache, piece.request.index, piece.tiles.firstPlace(first + laneIndex()));
    const int ownRow = location.isInside(cache) ? location.row : kNoRow;
    const unsigned lostTiles = lanesWhere(exists && ownRow == kNoRow);
    waitForPreviousKernel();

#pragma unroll 1
    for (int lane = 0; lane < lesser(kWarpSize, piece.endTile - first); lane += kStageTiles) {
      int rows[kStageTiles], slots[kStageTiles];
#pragma unroll
      for (int tile = 0; tile < kStageTiles; ++tile) {
        rows[tile] = shuffle(ownRow, lane + tile);
        slots[tile] = shuffle(location.slot, lane + tile);
      }
      stages.waitUntilDrained();
      if (electOne()) {
        Mbarrier& arrival = stages.fill(lostTiles >> lane, HopperStage::kBytes);
#pragma unroll
        for (int tile = 0; tile < kStageTiles; ++tile) {
          const HopperStage to = HopperStage::at(stages.slot()).fromTile(tile);
          copyTile(to.panels<Keys>(), params.keys, rows[tile], piece.unit.kvHead, slots[tile], arrival);
          if (!has(kValuesInKeys))
            copyTile(to.panels<Values>(), params.values, rows[tile], piece.unit.kvHead, slots[tile], arrival);
        }
      }
      stages.advance();
      if (first + lane == piece.firstTile) announce(piece, pieces);
    }
  }
  if (kept(piece.firstTile) >= piece.endTile) announce(piece, pieces);
}

// TMA brings whole tiles, and a token that nobody sees may hold NaN, which a weight of zero would not cancel.
// Returns whether the tile has a token that is needed.
XQA_INLINE bool clearUnneededValues(const Problem& problem, const Piece& piece,
                                    const HopperStage::PanelsOf<Values>& values, int firstToken) {
  const int token = firstToken + laneIndex() % kTileTokens;
  const unsigned needed = lanesWhere(piece.tokens.tokenAt<kOptions>(problem, piece.request, 0, token) != kNoToken);
  if (needed == kAllLanes) return true;

  constexpr int kWidth = HopperStage::PanelsOf<Values>::kWidth;
#pragma unroll 1
  for (int byte = (rankInTeam() * kWarpSize + laneIndex()) * 16; byte < kTileTokens * kWidth;
       byte += kTeamWarps * kWarpSize * 16) {
    if ((needed >> (byte / kWidth) & 1) != 0) continue;
#pragma unroll
    for (int panel = 0; panel < HopperStage::PanelsOf<Values>::kCount; ++panel) {
      sharedAt<uint4>(values.panelOffset(panel) + byte) = {};
    }
  }
  fenceAsyncProxy();
  syncTeam();
  return needed != 0;
}

XQA_INLINE void consumePiece(const AttentionParams& params, const Piece& piece, StageRing& stages) {
  Attention attention(params.problem, piece);
  const int ownTile = kTeams == 1 ? 0 : kept(teamIndex() * Attention::kTiles);
  const int endTile = piece.endTile;
  unsigned lostTokens = 0;
  StageRing held = stages;  // wgmma is done with each stage a turn late

#pragma unroll 1
  for (int first = piece.firstTile + ownTile; first - ownTile < endTile; first += kStageTiles) {
    unsigned lostTiles = stages.waitUntilFilled() >> ownTile & ((1 << Attention::kTiles) - 1);
    const HopperStage stage = HopperStage::at(stages.slot()).fromTile(ownTile);
    if (kTeams == 1 || first < endTile) {
      int firstTokens[Attention::kTiles];
#pragma unroll
      for (int tile = 0; tile < Attention::kTiles; ++tile) {
        const bool exists = tile == 0 || first + tile < endTile;
        firstTokens[tile] = exists ? piece.tiles.firstPlace(first + tile) : kMaxTokens;  // past every request's end
        if (piece.tokens.allSee(firstTokens[tile], kTileTokens) || !exists) continue;
        const auto values = stage.fromTile(tile).panels<Values>();
        if (!clearUnneededValues(params.problem, piece, values, firstTokens[tile])) lostTiles &= ~(1 << tile);
      }
      lostTokens |= lostTiles;
      attention.attend(stage, firstTokens);
    }
    if constexpr (kUsesWgmma) {
      if (first > piece.firstTile) held.release();
      stages.advance();
    } else {
      stages.release();
    }
  }
  attention.finish();
  if (kUsesWgmma && piece.firstTile < endTile) held.release();
  finishPiece(params, piece, attention, lostTokens != 0);
}

XQA_INLINE void awaitRings() { syncBarrier(11, kComputeThreads + kWarpSize); }

XQA_INLINE void produce(const HopperParams& hopper) {
  const AttentionParams& params = hopper.attention;
  prefetchTensorMap(hopper.keys);
  prefetchTensorMap(hopper.values);
  if (!params.schedule.followsOwnLaunch) waitForPreviousKernel();
  Run run(params);
  awaitRings();

  StageRing stages;
  PieceRing pieces;
  run.forEachPiece(params, [&](const Piece& piece, const Run& state) {
    producePiece(hopper, piece, stages, pieces);
    state.recordSplit(params);
  });
  announce({}, pieces);
  run.clearUnusedSlots(params);
}

XQA_INLINE void consume(const AttentionParams& params) {
  if (threadIdx.x == 0) {
    StageRing::create();
    PieceRing::create();
  }
  awaitRings();  // by when the lengths may be read
  if (Run::isLargeBatch(params)) Run::priceLargeBatch(params);

  StageRing stages;
  for (PieceRing pieces;; pieces.release()) {
    // Nine warps on mma.sync have 168 registers each, too few to hold the piece as well.
    Either<(kComputeWarps > 4 && !kUsesWgmma), const Piece&, const Piece> piece = pieces.waitUntilFilled();
    if (piece.unit.rows == 0) break;
    consumePiece(params, piece, stages);
  }
  writeBlankRows(params);
}

XQA_INLINE void runKernel(const HopperParams& hopper) {
  constexpr bool kTradesRegisters = kGeometry.tradesRegisters();
  const int warp = shuffle(warpIndex(), 0);  // which shows the compiler that the role is the same throughout a warp
  if (warp >= kComputeWarps) {
    if constexpr (kTradesRegisters) giveUpRegisters<kProducerRegisters>();
    if (warp == kComputeWarps) produce(hopper);
    if constexpr (kTradesRegisters) return;
  }
  // A second test, in place of an else, keeps the producer's code first.
  if (kept(warp) < kComputeWarps) {
    if constexpr (kTradesRegisters) takeRegisters<kConsumerRegisters>();
    consume(hopper.attention);
  }
}

}  // namespace xqa::detail

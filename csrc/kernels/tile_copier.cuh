// Copies a team's tiles into shared memory with cp.async.
#pragma once

#include "kernels/schedule.cuh"
#include "kernels/tile.cuh"

namespace xqa::detail {

// A lane's share of copying the keys, or the values. Adjacent lanes cover one token's panel, which makes whole
// sectors in global memory and distinct banks in shared memory; a team's warps take turns at the passes.
template <int kVectorBytes, typename Panels>
class VectorCopier {
 public:
  XQA_INLINE VectorCopier(const CacheTensor& tensor, int head)
      : tensor_(tensor),
        from_(kept(tensor.address(0, head, ownToken()) + ownByte())),
        to_(Panels::origin(ownToken(), ownByte())) {}

  // The tile's tokens lie in consecutive slots, from `slot` on.
  XQA_INLINE void copyWhole(const Panels& panels, int row, int slot) const {
    const char* from = from_ + row * tensor_.rowStride + slot * tensor_.slotStride;
#pragma unroll
    for (int token = 0; token < kTileTokens; token += kTeamTokens) {
      copyVector(panels, token, from, true);
      from += kTeamTokens * tensor_.slotStride;
    }
  }

  // Lane t says where token t lies. One with a negative row becomes zeros.
  XQA_INLINE void copyScattered(const Panels& panels, int laneRow, int laneSlot) const {
#pragma unroll 1
    for (int token = 0; token < kTileTokens; token += kTeamTokens) {
      const int row = shuffle(laneRow, token + ownToken()), slot = shuffle(laneSlot, token + ownToken());
      const Int64 offset = greater(row, 0) * tensor_.rowStride + (slot - ownToken()) * tensor_.slotStride;
      copyVector(panels, token, from_ + offset, row >= 0);
    }
  }

 private:
  static constexpr int kAlignment = kGeometry.shape.alignment;
  static constexpr int kLanesPerToken = Panels::kWidth / 16;
  static constexpr int kTeamTokens = kTeamWarps * kWarpSize / kLanesPerToken;  // in one pass

  XQA_INLINE static int ownToken() { return (rankInTeam() * kWarpSize + laneIndex()) / kLanesPerToken; }
  XQA_INLINE static int ownByte() { return laneIndex() % kLanesPerToken * 16; }

  XQA_INLINE void copyVector(const Panels& panels, int token, const char* from, bool present) const {
    if (kTeamTokens > kTileTokens && ownToken() >= kTileTokens) return;
#pragma unroll
    for (int panel = 0; panel < Panels::kCount; ++panel) {
      const int first = panel * Panels::kWidth;
      const int bytes = first + Panels::kWidth <= kVectorBytes ? 16 : kVectorBytes - first - ownByte();
      copyChunk(panels.address(to_, token, panel, 0), from + first, present, bytes);
    }
  }

  // Fills 16 bytes, with zeros after the first `bytes`.
  XQA_INLINE static void copyChunk(unsigned to, const char* from, bool present, int bytes) {
    if constexpr (kAlignment >= 4) {
#pragma unroll
      for (int i = 0; i < 16; i += kAlignment)
        copyAsync<greater(kAlignment, 4)>(to + i, from + i, present && i < bytes);
    } else {
#pragma unroll 1
      for (int i = 0; i < 16; ++i) sharedAt<char>(to - sharedAddress(0) + i) = present && i < bytes ? from[i] : 0;
    }
  }

  const CacheTensor& tensor_;
  const char* from_;
  unsigned to_;
};

// Nearly every tile is seen whole and lies in one block, and needs one address. The rest go token by token, which
// serves any block size, wrap-around or beam, and turns a token that no query needs into zeros without reading it.
class TileCopier {
 public:
  XQA_INLINE TileCopier(const Problem& problem, const Piece& piece, int firstTile)
      : problem_(problem),
        piece_(piece),
        keys_(problem.cache.k, piece.unit.kvHead),
        values_(problem.cache.v, piece.unit.kvHead) {
    lookAhead(firstTile);
  }

  // Takes the team's tiles in order.
  XQA_INLINE void copy(int tile, const Stage<1>& stage) {
    const int row = shuffle(row_, nextLane_), slot = shuffle(slot_, nextLane_);
    if (row >= 0) {
      keys_.copyWhole(stage.keys, row, slot);
      if constexpr (!kValuesInKeys) values_.copyWhole(stage.values, row, slot);
    } else {
      copyScattered(tile, stage);
    }
    if (++nextLane_ == kWarpSize) lookAhead(tile + kTeams);
  }

  XQA_INLINE bool lostTokens() const { return anyLane(lostToken_); }

 private:
  // Each lane finds one of the team's next 32 tiles, which keeps the block table's latency out of the main loop.
  XQA_INLINE void lookAhead(int firstTile) {
    const Cache& cache = problem_.cache;
    const int tile = firstTile + laneIndex() * kTeams, token = piece_.tiles.firstToken(tile);
    nextLane_ = 0;
    row_ = -1;
    if (tile >= piece_.endTile || !piece_.reach.allSee(token, kTileTokens)) return;
    if (cache.addressing == Addressing::kIndirect) return;

    const Location location = locate(cache, piece_.unit.request.index, token);
    if (location.isInside(cache) && location.slot + kTileTokens <= cache.slotsPerRow) row_ = location.row;
    slot_ = location.slot;
  }

  XQA_INLINE void copyScattered(int tile, const Stage<1>& stage) {
    const Request& request = piece_.unit.request;
    const int token = piece_.tiles.firstToken(tile) + laneIndex() % kTileTokens;
    Location location{-1, 0};
    if (isNeeded<kHasDraftMask>(problem_, request, piece_.reach, token)) {
      location = locate(problem_.cache, request.index, token);
      if (!location.isInside(problem_.cache)) {
        location.row = -1;
        lostToken_ = true;
      }
    }
    keys_.copyScattered(stage.keys, location.row, location.slot);
    if constexpr (!kValuesInKeys) values_.copyScattered(stage.values, location.row, location.slot);
  }

  const Problem& problem_;
  const Piece& piece_;
  VectorCopier<kKeyBytes, Stage<1>::Keys> keys_;
  VectorCopier<kValueBytes, Stage<1>::Values> values_;
  int nextLane_, row_, slot_ = 0;  // a negative row: the tile is not whole
  bool lostToken_ = false;
};

}  // namespace xqa::detail

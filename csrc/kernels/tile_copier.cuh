// Finds a team's tiles in the cache, and copies them in order. Lookups run ahead, out of the main loop's way.
#pragma once

#include "kernels/schedule.cuh"
#include "kernels/vector_copier.cuh"

namespace xqa::detail {

class TileCopier {
 public:
  // Whether a token that is needed had its row outside the cache.
  XQA_INLINE bool lostTokens() const { return anyLane(lostToken_); }

 protected:
  XQA_INLINE TileCopier(const Problem& problem, const Piece& piece)
      : problem_(problem),
        piece_(piece),
        keys_(problem.cache, piece.unit.kvHead),
        values_(problem.cache, piece.unit.kvHead),
        keyScales_(problem.cache, piece.unit.kvHead),
        valueScales_(problem.cache, piece.unit.kvHead) {}

  template <typename Tile>
  XQA_INLINE void copyTile(const Stage<1>& stage, Tile tile) const {
    keys_.copy(stage, tile);
    keyScales_.copy(stage, tile);
    if constexpr (!has(kValuesInKeys)) {
      values_.copy(stage, tile);
      valueScales_.copy(stage, tile);
    }
  }

  XQA_INLINE Location find(int token) const {
    return token == kNoToken ? Location{-1, 0} : locate<kOptions>(problem_.cache, piece_.request.index, token);
  }

  // Lane t gives the tile's token t. A token that no query needs turns into zeros without being read.
  XQA_INLINE void copyTokens(const Stage<1>& stage, int token, Location location) {
    const bool inside = location.isInside(problem_.cache);
    lostToken_ |= token != kNoToken && !inside;
    copyTile(stage, ScatteredTile{inside ? static_cast<int>(location.row) : -1, location.slot});
  }

  XQA_INLINE int ownPlace(int tile) const { return piece_.tiles.firstPlace(tile) + laneIndex() % kTileTokens; }

  const Problem& problem_;
  const Piece& piece_;

 private:
  VectorCopier<Keys> keys_;
  VectorCopier<Values> values_;
  ScaleCopier<Keys> keyScales_;
  ScaleCopier<Values> valueScales_;
  bool lostToken_ = false;
};

// Nearly every tile is seen whole and lies in one block, and needs one address. The rest go token by token, which
// serves any block size, wrap-around or beam.
class RangeCopier : public TileCopier {
 public:
  XQA_INLINE RangeCopier(const Problem& problem, const Piece& piece, int firstTile) : TileCopier(problem, piece) {
    lookAhead(firstTile);
  }

  // To be called before each copy, but for those that first fill the ring.
  XQA_INLINE void keepAhead(int tile) {
    if (nextLane_ == kWarpSize) lookAhead(tile);
  }

  XQA_INLINE void copy(int tile, const Stage<1>& stage) {
    const WholeTile whole = shuffled(ahead_, nextLane_);
    if (kept<int>(whole.row) >= 0) copyTile(stage, whole);
    if (whole.row < 0) {
      const int token = piece_.tokens.tokenAt<kOptions>(problem_, piece_.request, piece_.unit.kvHead, ownPlace(tile));
      copyTokens(stage, token, find(token));
    }
    ++nextLane_;
  }

 private:
  // Each lane finds one of the team's next 32 tiles.
  XQA_INLINE void lookAhead(int firstTile) {
    const Cache& cache = problem_.cache;
    const int tile = firstTile + laneIndex() * kTeams, token = piece_.tiles.firstPlace(tile);
    nextLane_ = 0;
    ahead_ = {-1, 0};
    if (tile >= piece_.endTile || !piece_.tokens.allSee(token, kTileTokens)) return;
    if (cache.addressing == Addressing::kIndirect) return;
    if (has(kSharedPrefix) && token < cache.sharedPrefix && token + kTileTokens > cache.sharedPrefix) return;

    const Location location = locate<kOptions>(cache, piece_.request.index, token);
    const bool whole = location.isInside(cache) && location.slot + kTileTokens <= cache.slotsPerRow;
    ahead_ = {whole ? static_cast<int>(location.row) : -1, location.slot};
  }

  int nextLane_;
  WholeTile ahead_;  // a negative row: the tile is not whole
};

// A listed token takes two trips to memory, for its entry and for its block. Each has a turn of the main loop to
// arrive.
class ListCopier : public TileCopier {
 public:
  XQA_INLINE ListCopier(const Problem& problem, const Piece& piece, int firstTile) : TileCopier(problem, piece) {
    loadEntry(firstTile);
    advance(firstTile);
  }

  XQA_INLINE void keepAhead(int) {}

  XQA_INLINE void copy(int tile, const Stage<1>& stage) {
    copyTokens(stage, token_, location_);
    if (threadInTeam() < kTileTokens) stage.listedToken(threadInTeam()) = token_;
    advance(tile + kTeams);
  }

 private:
  XQA_INLINE void loadEntry(int tile) {
    const int place = tile < piece_.endTile ? ownPlace(tile) : -1;
    entry_ = piece_.tokens.entryAt(problem_, piece_.request, piece_.unit.kvHead, place);
  }

  XQA_INLINE void advance(int tile) {
    token_ = piece_.tokens.tokenOf<kOptions>(problem_, piece_.request, entry_);
    location_ = find(token_);
    loadEntry(tile + kTeams);
  }

  StoredIndex entry_;
  int token_;
  Location location_;
};

}  // namespace xqa::detail

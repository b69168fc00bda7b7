// Finds a team's tiles in the cache, and copies them in order. Lookups run ahead, out of the main loop's way.
#pragma once

#include "kernels/mask.cuh"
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

  // Nearly every tile is seen whole and lies in one block, and needs one address. Any other gets a negative row.
  XQA_INLINE WholeTile findWhole(int token) const {
    const Cache& cache = problem_.cache;
    if (!piece_.tokens.allSee(token, kTileTokens) || cache.addressing == Addressing::kIndirect) return {-1, 0};
    if (has(kSharedPrefix) && token < cache.sharedPrefix && token + kTileTokens > cache.sharedPrefix) return {-1, 0};

    const Location location = locate<kOptions>(cache, piece_.request.index, token);
    const bool whole = location.isInside(cache) && location.slot + kTileTokens <= cache.slotsPerRow;
    return {whole ? static_cast<int>(location.row) : -1, location.slot};
  }

  // A tile that is not whole goes token by token, which serves any block size, wrap-around or beam.
  template <typename FirstPlace>
  XQA_INLINE void copyRange(const Stage<1>& stage, WholeTile whole, FirstPlace firstPlace) {
    if (kept<int>(whole.row) >= 0) copyTile(stage, whole);
    if (whole.row < 0) {
      const int place = firstPlace() + laneIndex() % kTileTokens;
      const int token = piece_.tokens.tokenAt<kOptions>(problem_, piece_.request, piece_.unit.kvHead, place);
      copyTokens(stage, token, find(token));
    }
  }

  const Problem& problem_;
  const Piece& piece_;

 private:
  VectorCopier<Keys> keys_;
  VectorCopier<Values> values_;
  ScaleCopier<Keys> keyScales_;
  ScaleCopier<Values> valueScales_;
  bool lostToken_ = false;
};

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
    copyRange(stage, shuffled(ahead_, nextLane_), [&] { return piece_.tiles.firstPlace(tile); });
    ++nextLane_;
  }

 private:
  // Each lane finds one of the team's next 32 tiles.
  XQA_INLINE void lookAhead(int firstTile) {
    const int tile = firstTile + laneIndex() * kTeams;
    nextLane_ = 0;
    ahead_ = tile < piece_.endTile ? findWhole(piece_.tiles.firstPlace(tile)) : WholeTile{-1, 0};
  }

  int nextLane_;
  WholeTile ahead_;
};

// Passes over the tiles that the mask hides, and says in each stage's notes which tile it holds.
class MaskedCopier : public TileCopier {
 public:
  XQA_INLINE MaskedCopier(const Problem& problem, const Piece& piece, int firstTile)
      : TileCopier(problem, piece), firstRow_(problem, piece.unit, 0), nextTile_(firstTile) {}

  XQA_INLINE void keepAhead(int) {}

  XQA_INLINE void copy(int, const Stage<1>& stage) {
#pragma unroll 1
    while (lanes_ == 0) {
      if (nextTile_ >= piece_.endTile) {
        if (threadInTeam() == 0) stage.shownTile() = {-1, 0};
        return;
      }
      lookAhead();
    }
    const int lane = highestBit(lanes_);
    lanes_ ^= 1u << lane;
    if (threadInTeam() == lane) stage.shownTile() = shown_;
    copyRange(stage, shuffled(ahead_, lane), [&] { return shuffle(shown_.firstPlace, lane); });
  }

 private:
  // The schedule does not know which tiles are hidden. So a unit's tiles are dealt from 32 equal stretches in turn, one
  // to each team, and every block and team gets its share of whatever run the mask shows.
  XQA_INLINE int dealt(unsigned tile) const {
    constexpr unsigned kRound = kWarpSize * kTeams;
    const unsigned rounds = piece_.tiles.count / kRound, round = tile / kRound;
    return round < rounds ? (tile / kTeams % kWarpSize * rounds + round) * kTeams + tile % kTeams : tile;
  }

  // Each lane finds one of the team's next 32 tiles, the last lane the first.
  XQA_INLINE void lookAhead() {
    const int tile = nextTile_ + (kWarpSize - 1 - laneIndex()) * kTeams;
    nextTile_ += kWarpSize * kTeams;
    shown_ = {piece_.tiles.firstPlace(dealt(tile)), 0};
    if (tile < piece_.endTile) {
      ahead_ = findWhole(shown_.firstPlace);
      shown_.tokens = scanMask(problem_, piece_.unit, firstRow_, shown_.firstPlace);
    }
    lanes_ = lanesWhere(shown_.tokens != 0);
  }

  MaskRow firstRow_;
  int nextTile_;
  unsigned lanes_ = 0;  // whose tiles are still to be copied
  ShownTile shown_{};
  WholeTile ahead_{};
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
    const int place = tile < piece_.endTile ? piece_.tiles.firstPlace(tile) + laneIndex() % kTileTokens : -1;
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

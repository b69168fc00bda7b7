// How a request divides into units, what they cost, and where their partial results go. A unit's tokens come in tiles
// of 16, aligned to the start of the request.
#pragma once

#include "common/tokens.h"
#include "kernels/geometry.h"
#include "kernels/params.h"

namespace xqa::detail {

struct Row {
  int query, head;
};

XQA_INLINE Row rowOf(const Problem& problem, const Unit& unit, int index) {
  const unsigned flat = unit.firstRow + index, query = problem.byGroup.into(flat);
  return {static_cast<int>(query), static_cast<int>(flat + (unit.kvHead - query) * problem.group)};
}

XQA_INLINE char* addressOf(const TokenTensor& tensor, const Unit& unit, Row row) {
  return tensor.address(unit.request, unit.firstQuery + row.query, row.head);
}

template <unsigned kEnabled = kAnyOption>
XQA_INLINE int rowTilesOf(const Problem& problem, int queries, int rowTile) {
  if (listsTokens<kEnabled>(problem)) return queries * ceilDiv<unsigned>(problem.group, rowTile);
  return ceilDiv<unsigned>(queries * problem.group, rowTile);
}

// A request's `index`th unit, and the tokens that it reads.
struct UnitTokens {
  Unit unit;
  TokenSet tokens;

  template <unsigned kEnabled = kAnyOption>
  XQA_INLINE static UnitTokens at(const AttentionParams& params, const Request& request, unsigned index, int rowTile) {
    const Problem& problem = params.problem;
    Unit unit{request.index, request.firstQuery, static_cast<int>(index), 0, request.qLen * problem.group};
    int firstQuery = 0, lastQuery = request.qLen - 1;
    const unsigned rowTiles = rowTilesOf<kEnabled>(problem, request.qLen, rowTile);
    if ((kEnabled & kIrregular) != 0 && rowTiles > 1) {
      // A prefill's sets of siblings come first, last, second, last but one..., so that any few cost about the mean.
      const unsigned siblings = params.schedule.siblings.value, turn = params.schedule.siblings.into(index % rowTiles);
      const unsigned passed = turn / 2 * siblings, sibling = index % rowTiles - turn * siblings;
      const unsigned tile = (turn % 2 == 0 ? passed : rowTiles - siblings - passed) + sibling;
      int end = unit.rows;
      unit.kvHead = index / rowTiles;
      unit.firstRow = tile * rowTile;
      if (listsTokens<kEnabled>(problem)) {
        const unsigned perQuery = rowTilesOf<kEnabled>(problem, 1, rowTile), query = tile / perQuery;
        unit.firstRow = query * problem.group + tile % perQuery * rowTile;
        end = (query + 1) * problem.group;
      }
      unit.rows = lesser(rowTile, end - unit.firstRow);
      firstQuery = rowOf(problem, unit, 0).query;
      lastQuery = rowOf(problem, unit, unit.rows - 1).query;
    }
    return {unit, TokenSet::of<kEnabled>(problem, request, firstQuery, lastQuery)};
  }
};

// The tiles that hold a set's places, numbered from 0: those of the sink tokens, then those of the window.
struct TileList {
  int count;
  int sinkTiles, firstSinkTile, windowShift;

  XQA_INLINE static TileList of(const TokenSet& set) {
    const auto tileAt = [](unsigned place) { return static_cast<int>(place / kTileTokens); };
    const auto tileAfter = [](unsigned end) { return static_cast<int>(ceilDiv<unsigned>(end, kTileTokens)); };
    const int firstSinkTile = tileAt(set.sinkBegin), firstWindowTile = tileAt(set.begin);
    const int sinkTiles =
        set.sinkEnd > set.sinkBegin ? lesser(tileAfter(set.sinkEnd), firstWindowTile) - firstSinkTile : 0;
    const int windowTiles = set.end > set.begin ? tileAfter(set.end) - firstWindowTile : 0;
    return {sinkTiles + windowTiles, sinkTiles, firstSinkTile, firstWindowTile - sinkTiles};
  }

  XQA_INLINE int firstPlace(int tile) const {
    return (tile + (tile < sinkTiles ? firstSinkTile : windowShift)) * kTileTokens;
  }
};

// A request's work in one launch, as items: its sets of sibling units, or with fixed cuts their parts. Every unit is
// priced like the middle query, so that a place on the line of work maps back to an item by division.
struct Workload {
  int items, parts;  // `parts` for each unit
  unsigned cost;

  template <unsigned kEnabled = kAnyOption>
  XQA_INLINE static Workload of(const AttentionParams& params, const Request& request, int rowTile) {
    const Problem& problem = params.problem;
    const Schedule& schedule = params.schedule;
    const int middle = request.qLen / 2;
    const unsigned tiles =
        ceilDiv<unsigned>(TokenSet::of<kEnabled>(problem, request, middle, middle).size(), kTileTokens);
    if ((kEnabled & kIrregular) == 0) {
      const unsigned units = request.length > 0 ? problem.kvHeads : 0;
      return {static_cast<int>(units), 1, units * (tiles + kPieceOverhead)};
    }
    const int parts =
        clamped<int>(tiles / kMinFixedPart, 1, takesFixedCuts(request.qLen, problem.group) ? schedule.maxParts : 1);

    const bool served = request.qLen >= schedule.fewestQueries && request.qLen <= schedule.mostQueries;
    const bool inWave = static_cast<unsigned>(request.index - schedule.firstRequest) < schedule.requests;
    if (!served || !inWave || request.length == 0) return {0, 1, 0};
    const unsigned units =
        schedule.siblings.into(rowTilesOf<kEnabled>(problem, request.qLen, rowTile)) * problem.kvHeads;
    const unsigned cost = Int64{units} * (tiles + parts * kPieceOverhead) >> schedule.costShift;
    return {static_cast<int>(units) * parts, parts, greater(cost, 1U)};
  }
};

// With even cuts a block can continue one split unit and begin another, so it has two slots for partial results.
XQA_INLINE int evenSlot(int block, bool begins) { return 2 * block + (begins ? 1 : 0); }

XQA_INLINE int fixedSlot(const Schedule& schedule, int request, int unit, int part) {
  return ((request - schedule.firstRequest) * schedule.unitsPerRequest + unit) * schedule.maxParts + part;
}

XQA_INLINE float* partialRow(const Schedule& schedule, int valueDim, int slot, int row) {
  return schedule.partials + (static_cast<Int64>(slot) * schedule.slotRows + row) * partialPitch(valueDim);
}

}  // namespace xqa::detail

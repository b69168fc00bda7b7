// How a request divides into work. A row is one query head of one new token; a unit is a tile of the rows that
// share a KV head; and a unit's cached tokens come in tiles of 16, aligned to the start of the request.
#pragma once

#include "common/visibility.h"
#include "kernels/geometry.h"
#include "kernels/params.h"

namespace xqa::detail {

struct Row {
  int query, head;
};

XQA_INLINE int rowTilesOf(const Problem& problem, const Request& request, int rowTile) {
  return ceilDiv<unsigned>(request.qLen * problem.group, rowTile);
}

struct Unit {
  Request request;
  int kvHead;
  int firstRow, rows;

  XQA_INLINE static Unit at(const Problem& problem, const Request& request, int index, int rowTile) {
    const int rowTiles = rowTilesOf(problem, request, rowTile);
    const int firstRow = index % rowTiles * rowTile;
    return {request, index / rowTiles, firstRow, lesser(rowTile, request.qLen * problem.group - firstRow)};
  }

  XQA_INLINE Row row(const Problem& problem, int index) const {
    const unsigned flat = firstRow + index, query = flat / problem.group;
    return {static_cast<int>(query), static_cast<int>(flat + (kvHead - query) * problem.group)};
  }

  XQA_INLINE char* address(const TokenTensor& tensor, Row row) const {
    return tensor.address(request.index, request.firstQuery + row.query, row.head);
  }

  template <bool kDrafts>
  XQA_INLINE Reach reach(const Problem& problem) const {
    return reachOf<kDrafts>(problem, request, row(problem, 0).query, row(problem, rows - 1).query);
  }
};

// The tiles that hold a reach's tokens, numbered from 0: those of the sink tokens, then those of the window.
struct TileList {
  int count;
  int sinkTiles, firstSinkTile, windowShift;

  XQA_INLINE static TileList of(const Reach& reach) {
    const auto tileAt = [](unsigned token) { return static_cast<int>(token / kTileTokens); };
    const auto tileAfter = [](unsigned end) { return static_cast<int>(ceilDiv<unsigned>(end, kTileTokens)); };
    const int firstSinkTile = tileAt(reach.sinkBegin), firstWindowTile = tileAt(reach.begin);
    const int sinkTiles =
        reach.sinkEnd > reach.sinkBegin ? lesser(tileAfter(reach.sinkEnd), firstWindowTile) - firstSinkTile : 0;
    const int windowTiles = reach.end > reach.begin ? tileAfter(reach.end) - firstWindowTile : 0;
    return {sinkTiles + windowTiles, sinkTiles, firstSinkTile, firstWindowTile - sinkTiles};
  }

  XQA_INLINE int firstToken(int tile) const {
    return (tile + (tile < sinkTiles ? firstSinkTile : windowShift)) * kTileTokens;
  }
};

// A request's cost, in tiles. Every unit is priced like the last, which reaches furthest, so that a place on the
// line of work maps back to a unit by division.
struct Workload {
  int units;
  int parts, partTiles;  // of each unit; one part unless the cuts are fixed

  template <bool kDrafts>
  XQA_INLINE static Workload of(const AttentionParams& params, const Request& request, int rowTile) {
    const Problem& problem = params.problem;
    const int rowTiles = rowTilesOf(problem, request, rowTile);
    const int firstQuery = rowTiles > 1 ? (rowTiles - 1) * rowTile / problem.group : 0;
    const int tiles = greater(1, TileList::of(reachOf<kDrafts>(problem, request, firstQuery, request.qLen - 1)).count);

    Workload workload{rowTiles * problem.kvHeads, 1, tiles};
    if (params.schedule.cuts == Cuts::kFixed && request.qLen <= kMaxFixedCutQueries) {
      workload.parts = clamped(tiles / kMinFixedPart, 1, params.schedule.maxParts);
      workload.partTiles = ceilDiv(tiles, workload.parts);
    }
    return workload;
  }

  XQA_INLINE int partCost() const { return partTiles + kPieceOverhead; }
  XQA_INLINE Int64 cost() const { return static_cast<Int64>(units) * (parts * partCost()); }
};

// With even cuts a block can continue one split unit and begin another, so it has two slots for partial results.
XQA_INLINE int evenSlot(int block, bool begins) { return 2 * block + (begins ? 1 : 0); }

XQA_INLINE int fixedSlot(const Schedule& schedule, int request, int unit, int part) {
  return (request * schedule.unitsPerRequest + unit) * schedule.maxParts + part;
}

XQA_INLINE float* partialRow(const Schedule& schedule, int valueDim, int slot, int row) {
  return schedule.partials + (static_cast<Int64>(slot) * schedule.slotRows + row) * partialPitch(valueDim);
}

}  // namespace xqa::detail

// A block's run of the line of work. Each warp finds it from the device's lengths, a lane for each request, so the host
// plans nothing, a graph can be replayed, and no block waits for another.
#pragma once

#include "kernels/config.cuh"
#include "kernels/line.cuh"

namespace xqa::detail {

constexpr int kUnsplit = -1;

// The tiles [firstTile, endTile) of one unit.
struct Piece {
  Request request;
  Unit unit;
  TokenSet tokens;
  TileList tiles;
  int firstTile, endTile;
  int slot;  // for its partial result, or kUnsplit
};

// A sliced kernel has no registers to spare, so its warps keep the piece in shared memory.
XQA_INLINE const Piece& stashed(const Piece& piece) {
  constexpr int kOffset = kGeometry.stashOffset();
  static_assert(sizeof(Piece) <= kStashBytes);
  if constexpr (kSlices == 1) return piece;
  Piece& stash = sharedAt<Piece>(kOffset + warpIndex() * kStashBytes);
  if (laneIndex() == 0) stash = piece;
  __syncwarp();
  return stash;
}

// The last warp, since the first ones load the queries.
XQA_INLINE bool keepsRecords() { return shuffle(warpIndex(), 0) == kComputeWarps - 1; }

class Run {
 public:
  // A small call's time is mostly latency, so a plain one finds its first piece with code that is compiled without the
  // rest, and lies ahead of it.
  XQA_INLINE explicit Run(const AttentionParams& params) {
    found_ = params.schedule.isPlain && step<kOptions & ~kIrregular>(params, piece_);
  }

  // Every warp that computes or loads must call this.
  template <typename Visit>
  XQA_INLINE void forEachPiece(const AttentionParams& params, Visit visit) {
#pragma unroll 1
    while (true) {
      if (kept<int>(found_)) visit(piece_);
      if (request_ >= params.problem.batch) return;
      if (totals_.items == kUnmeasured && params.problem.batch > kWarpSize) measureLargeBatch(params);
      found_ = step<kOptions>(params, piece_);
    }
  }

  // With even cuts the merge reads a Split for each slot. One warp calls `recordSplit` as it visits each piece, and
  // at last `clearUnusedSlots`.
  XQA_INLINE void recordSplit(const AttentionParams& params, const Piece& piece) {
    if (!cutsEvenly(params) || piece.slot == kUnsplit) return;
    const Line line(params.schedule, totals_);
    int atStart = 0, beforeEnd = 0;
#pragma unroll 1
    for (int first = 0; first < line.blocks(); first += kWarpSize) {
      const float at = latest_.stretch.itemsBefore(line.beginOf(first + laneIndex()));
      const int tile = line.cut(at, latest_.item, piece.tiles.count);
      atStart += __popc(lanesWhere(tile == 0));
      beforeEnd += __popc(lanesWhere(tile < piece.tiles.count));
    }
    if (laneIndex() == 0) params.schedule.splits[piece.slot] = {piece.unit, atStart - 1, beforeEnd - atStart + 1};
    usedSlots_ |= 1 << piece.slot % 2;
  }

  XQA_INLINE void clearUnusedSlots(const AttentionParams& params) const {
    if (!cutsEvenly(params) || laneIndex() >= 2 || (usedSlots_ >> laneIndex() & 1) != 0) return;
    params.schedule.splits[evenSlot(blockIdx.x, laneIndex() == 1)] = {};
  }

 private:
  struct Priced {
    Request request;
    Workload work;

    template <unsigned kMay = kOptions>
    XQA_INLINE static Priced at(const AttentionParams& params, int index) {
      const int batch = params.problem.batch;
      Request request = loadRequest<kMay>(params.problem, lesser(index, batch - 1));
      if (index >= batch) request.length = 0;
      return {request, Workload::of<kMay>(params, request, kRowTile)};
    }
  };

  XQA_INLINE static bool cutsEvenly(const AttentionParams& params) { return params.schedule.cuts == Cuts::kEven; }

  // Looks at a round of 32 requests for the run's next item, and moves past it. False if that gives no piece.
  template <unsigned kMay>
  XQA_INLINE bool step(const AttentionParams& params, Piece& piece) {
    constexpr bool kIsPlain = (kMay & kIrregular) == 0;
    const int round = request_ & -kWarpSize;
    const Priced own = Priced::at<kMay>(params, round + laneIndex());
    const unsigned end = roundBegin_ + sumThroughLane(own.work.cost), roundEnd = shuffle(end, kWarpSize - 1);
    const bool isOnlyRound = kIsPlain || params.problem.batch <= kWarpSize;
    if (isOnlyRound) totals_ = {roundEnd, sumOfLanes(own.work.items)};
    const Line line(params.schedule, totals_);
    const float runEnd = line.beginOf(blockIdx.x + 1);

    const Stretch stretch{static_cast<float>(end - own.work.cost), static_cast<float>(end),
                          __int2float_ru(own.work.items)};
    const float from = stretch.itemsBefore(line.beginOf(blockIdx.x)), to = stretch.itemsBefore(runEnd);
    // A fixed part belongs whole to the block in which it begins.
    const int first = cutsEvenly(params) ? from : ceilf(from), endItem = lesser<int>(ceilf(to), own.work.items);
    const int item = greater(first, round + laneIndex() == request_ ? item_ : 0);
    const bool remains = round + laneIndex() >= request_ && from < to && item < endItem;
    const unsigned lanes = lanesWhere(remains);
    const int lane = __ffs(lanes) - 1;

    latest_ = {shuffled(stretch, lane), shuffle(item, lane)};
    request_ = round + lane;
    item_ = latest_.item + 1;
    if (!anyLane(remains && (laneIndex() > lane || item + 1 < endItem))) {
      const bool isOver = isOnlyRound || roundEnd == totals_.cost || static_cast<float>(roundEnd) > runEnd;
      request_ = isOver ? params.problem.batch : round + kWarpSize;
      item_ = 0;
      roundBegin_ = roundEnd;
    }
    if (lanes == 0) return false;

    Request request{round + lane, 0, params.problem.maxQLen, 0, shuffle(own.request.length, lane), Fault::kNone};
    if constexpr (!kIsPlain) request = shuffled(own.request, lane);
    const unsigned parts = kIsPlain ? 1 : shuffle(own.work.parts, lane),
                   unit = parts == 1 ? latest_.item : latest_.item / parts;
    const UnitTokens found = UnitTokens::at<kMay>(params.problem, request, unit, kRowTile);
    piece = {request, found.unit, found.tokens, TileList::of(found.tokens), 0, 0, kUnsplit};
    piece.endTile = piece.tiles.count;
    if (parts > 1) cutFixed(params.schedule, unit, parts, piece);
    return !cutsEvenly(params) || cutEvenly(line, shuffle(from, lane), shuffle(to, lane), piece);
  }

  // The warps price up to 32 groups of rounds between them, and each then skips to the group in which the run begins.
  XQA_INLINE void measureLargeBatch(const AttentionParams& params) {
    constexpr int kOffset = kGeometry.lineOffset(), kWarps = kComputeWarps + (kGeometry.isHopper() ? 1 : 0);
    static_assert(kWarpSize * sizeof(LineTotals) <= kLineBytes);
    LineTotals* groups = &sharedAt<LineTotals>(kOffset);
    const int batch = params.problem.batch, size = ceilDiv<unsigned>(batch, kWarpSize * kWarpSize) * kWarpSize;
#pragma unroll 1
    for (int group = warpIndex(); group * size < batch; group += kWarps) {
      LineTotals own{};
#pragma unroll 1
      for (int round = 0; round < size; round += kWarpSize) {
        const Workload work = Priced::at(params, group * size + round + laneIndex()).work;
        own = {own.cost + work.cost, own.items + work.items};
      }
      own = {sumOfLanes(own.cost), sumOfLanes(own.items)};
      if (laneIndex() == 0) groups[group] = own;
    }
    syncBarrier(10, kWarps * kWarpSize);

    const LineTotals own = laneIndex() * size < batch ? groups[laneIndex()] : LineTotals{};
    const unsigned end = sumThroughLane(own.cost);
    totals_ = {sumOfLanes(own.cost), sumOfLanes(own.items)};
    const int skipped =
        lesser(__popc(lanesWhere(end < Line(params.schedule, totals_).beginOf(blockIdx.x))), kWarpSize - 1);
    request_ = skipped * size;
    roundBegin_ = shuffle(end - own.cost, skipped);
  }

  // False if the piece is another block's. One inside the unit stays even without tiles: the merge reads its result.
  XQA_INLINE bool cutEvenly(const Line& line, float from, float to, Piece& piece) const {
    const int tiles = greater(piece.tiles.count, 1);
    const int begin = line.cut(from, latest_.item, tiles), end = line.cut(to, latest_.item, tiles);
    if (begin > 0 || end < tiles) piece.slot = evenSlot(blockIdx.x, begin == 0);
    piece.firstTile = begin;
    piece.endTile = lesser(end, piece.tiles.count);
    return begin < tiles && end > 0;
  }

  XQA_INLINE void cutFixed(const Schedule& schedule, int unit, int parts, Piece& piece) const {
    const int part = latest_.item - unit * parts, partTiles = ceilDiv<unsigned>(piece.tiles.count, parts);
    piece.firstTile = part * partTiles;
    piece.endTile = lesser(piece.firstTile + partTiles, piece.tiles.count);
    piece.slot = fixedSlot(schedule, piece.request.index, unit, part);
  }

  static constexpr unsigned kUnmeasured = ~0u;

  LineTotals totals_{0, kUnmeasured};
  int request_ = 0, item_ = 0;  // nothing before these remains
  unsigned roundBegin_ = 0;
  struct {
    Stretch stretch;
    int item;
  } latest_{};
  int usedSlots_ = 0;
  Piece piece_;
  bool found_;
};

}  // namespace xqa::detail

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

// Scores are sums over a group, so their units hold whole queries, and the host says how many rows that makes.
XQA_INLINE int unitRows(const AttentionParams& params) { return has(kScores) ? params.schedule.rowTile : kRowTile; }

// A batch of several rounds is priced, and then searched. For one trip to memory to serve both, its indices lie in
// scratch until the run's first piece is found.
class StagedRequests {
 public:
  XQA_INLINE static bool serve(const Problem& problem) { return problem.batch <= kStagedRequests; }

  // Every computing thread must call this, and takes the requests that it will price.
  XQA_INLINE static void load(const Problem& problem) {
    constexpr int kTurns = kStagedRequests / kComputeThreads;
    StoredRequest stored[kTurns];
#pragma unroll
    for (int turn = 0; turn < kTurns; ++turn) {
      stored[turn] =
          StoredRequest::load<kOptions>(problem, lesser<int>(turn * kComputeThreads + threadIdx.x, problem.batch - 1));
    }
#pragma unroll
    for (int k = 0; k < kTurns * kFields; ++k) {
      field(k / kFields * kComputeThreads + threadIdx.x, k % kFields) =
          stored[k / kFields].fields[k % kFields].saturated();
    }
  }

  XQA_INLINE static StoredRequest at(int index) {
    StoredRequest stored{};
#pragma unroll
    for (int i = 0; i < kFields; ++i) stored.fields[i].low = field(lesser(index, kStagedRequests - 1), i);
    return stored;
  }

 private:
  static constexpr int kFields = StoredRequest::kFields, kOffset = kGeometry.scratchOffset();
  XQA_INLINE static int& field(int index, int which) { return (&sharedAt<int>(kOffset))[index * kFields + which]; }
};

class Run {
 public:
  // A small call's time is mostly latency, so a plain one finds its first piece with code that is compiled without the
  // rest, and lies ahead of it.
  XQA_INLINE explicit Run(const AttentionParams& params) {
    if (params.schedule.isPlain) found_ = step<kOptions & ~kIrregular>(params, piece_, false);
  }

  // Calls `visit(piece, run)` with each piece and the run as it then stands.
  template <typename Visit>
  XQA_INLINE void forEachPiece(const AttentionParams& params, Visit visit) {
    bool isStaged = false;
#pragma unroll 1
    while (true) {
      if (kept<int>(found_)) {
        if (!kIsHopper && isStaged) syncComputeWarps();  // the first copies overwrite them
        isStaged = false;
        if (piece_.slot != kUnsplit) cursor_.usedSlots |= 1 << (piece_.slot & 1);
        const Run& run = stashed();
        visit(run.piece_, run);
        cursor_ = run.cursor_;
      }
      if (cursor_.request >= params.problem.batch) return;
      if (cursor_.totals.items == kUnmeasured && isLargeBatch(params)) {
        skipToRun(params);
        isStaged = StagedRequests::serve(params.problem);
      }
      found_ = step<kOptions>(params, piece_, isStaged);
    }
  }

  XQA_INLINE static bool isLargeBatch(const AttentionParams& params) { return params.problem.batch > kWarpSize; }

  // The computing warps price up to 32 groups of rounds between them, for `skipToRun`.
  XQA_INLINE static void priceLargeBatch(const AttentionParams& params) {
    const int size = groupSize(params);
    const bool isStaged = StagedRequests::serve(params.problem);
    if (isStaged) StagedRequests::load(params.problem);
#pragma unroll 1
    for (int group = warpIndex(); group * size < params.problem.batch; group += kComputeWarps) {
      LineTotals own{};
#pragma unroll 1
      for (int round = 0; round < size; round += kWarpSize) {
        const Workload work = Priced::at(params, group * size + round + laneIndex(), isStaged).work;
        own = {own.cost + work.cost, own.items + work.items};
      }
      own = {sumOfLanes(own.cost), sumOfLanes(own.items)};
      if (laneIndex() == 0) groupTotals(group) = own;
    }
    awaitPrices();
  }

  // With even cuts the merge reads a Split for each slot. One warp calls `recordSplit` as it visits each piece, and
  // at last `clearUnusedSlots`.
  XQA_INLINE void recordSplit(const AttentionParams& params) const {
    if (!cutsEvenly(params) || piece_.slot == kUnsplit) return;
    const Line line(params.schedule, cursor_.totals);
    int atStart = 0, beforeEnd = 0;
#pragma unroll 1
    for (int first = 0; first < line.blocks(); first += kWarpSize) {
      const float at = latest_.stretch.itemsBefore(line.beginOf(first + laneIndex()));
      const int tile = line.cut(at, latest_.item, piece_.tiles.count);
      atStart += __popc(lanesWhere(tile == 0));
      beforeEnd += __popc(lanesWhere(tile < piece_.tiles.count));
    }
    const int firstBlock = blockIdx.x - (gangIndex(params) - atStart + 1) * params.schedule.siblings.value;
    if (laneIndex() == 0) params.schedule.splits[piece_.slot] = {piece_.unit, firstBlock, beforeEnd - atStart + 1};
  }

  XQA_INLINE void clearUnusedSlots(const AttentionParams& params) const {
    if (!cutsEvenly(params) || laneIndex() >= 2 || (cursor_.usedSlots >> laneIndex() & 1) != 0) return;
    params.schedule.splits[evenSlot(blockIdx.x, laneIndex() == 1)] = {};
  }

 private:
  struct Priced {
    Request request;
    Workload work;

    template <unsigned kEnabled = kOptions>
    XQA_INLINE static Priced at(const AttentionParams& params, int index, bool isStaged) {
      const Problem& problem = params.problem;
      const int inBatch = lesser(index, problem.batch - 1);
      const StoredRequest stored =
          isStaged ? StagedRequests::at(index) : StoredRequest::load<kEnabled>(problem, inBatch);
      Request request = checkedRequest<kEnabled>(problem, inBatch, stored);
      if (index >= problem.batch) request.length = 0;
      return {request, Workload::of<kEnabled>(params, request, unitRows(params))};
    }
  };

  XQA_INLINE static bool cutsEvenly(const AttentionParams& params) { return params.schedule.cuts == Cuts::kEven; }

  XQA_INLINE static unsigned gangIndex(const AttentionParams& params) {
    return params.schedule.siblings.into(blockIdx.x);
  }

  // Looks at a round of 32 requests for the run's next item, and moves past it. False if that gives no piece.
  template <unsigned kEnabled>
  XQA_INLINE bool step(const AttentionParams& params, Piece& piece, bool isStaged) {
    constexpr bool kIsPlain = (kEnabled & kIrregular) == 0;
    const int round = cursor_.request & -kWarpSize;
    const Priced own = Priced::at<kEnabled>(params, round + laneIndex(), isStaged);
    const unsigned end = cursor_.roundBegin + sumThroughLane(own.work.cost), roundEnd = shuffle(end, kWarpSize - 1);
    const bool isOnlyRound = kIsPlain || params.problem.batch <= kWarpSize;
    if (isOnlyRound) cursor_.totals = {roundEnd, sumOfLanes(own.work.items)};
    const Line line(params.schedule, cursor_.totals);
    // Worked out anew each time, so that it holds no register while a piece runs.
    const unsigned ownBlock = kept(blockIdx.x), gang = kIsPlain ? ownBlock : params.schedule.siblings.into(ownBlock);
    const float block = gang, runEnd = line.beginOf(block + 1);

    const Stretch stretch{static_cast<float>(end - own.work.cost), static_cast<float>(end),
                          __int2float_ru(own.work.items)};
    const float from = stretch.itemsBefore(line.beginOf(block)), to = stretch.itemsBefore(runEnd);
    // A fixed part belongs whole to the block in which it begins.
    const int first = cutsEvenly(params) ? from : ceilf(from), endItem = lesser<int>(ceilf(to), own.work.items);
    const int item = greater(first, round + laneIndex() == cursor_.request ? cursor_.item : 0);
    const bool remains = round + laneIndex() >= cursor_.request && from < to && item < endItem;
    const unsigned lanes = lanesWhere(remains);
    const int lane = __ffs(lanes) - 1;

    latest_ = {shuffled(stretch, lane), shuffle(item, lane)};
    cursor_.request = round + lane;
    cursor_.item = latest_.item + 1;
    if (!anyLane(remains && (laneIndex() > lane || item + 1 < endItem))) {
      const bool isOver = isOnlyRound || roundEnd == cursor_.totals.cost || static_cast<float>(roundEnd) > runEnd;
      cursor_.request = isOver ? params.problem.batch : round + kWarpSize;
      cursor_.item = 0;
      cursor_.roundBegin = roundEnd;
    }

    Request request{round + lane, 0, params.problem.maxQLen, 0, shuffle(own.request.length, lane), Fault::kNone};
    if constexpr (!kIsPlain) request = shuffled(own.request, lane);
    const unsigned parts = kIsPlain ? 1 : shuffle(own.work.parts, lane),
                   set = parts == 1 ? latest_.item : latest_.item / parts;
    const unsigned unit = kIsPlain ? set : ownBlock + (set - gang) * params.schedule.siblings.value;
    const UnitTokens found = UnitTokens::at<kEnabled>(params, request, unit, unitRows(params));
    piece = {request, found.unit, found.tokens, TileList::of(found.tokens), 0, 0, kUnsplit};
    piece.endTile = piece.tiles.count;
    if (parts > 1) cutFixed(params.schedule, unit, latest_.item - set * parts, parts, piece);
    const bool isOwn = !cutsEvenly(params) || cutEvenly(line, shuffle(from, lane), shuffle(to, lane), piece);
    return lanes != 0 && isOwn;
  }

  XQA_INLINE static int groupSize(const AttentionParams& params) {
    return ceilDiv<unsigned>(params.problem.batch, kWarpSize * kWarpSize) * kWarpSize;
  }
  XQA_INLINE static LineTotals& groupTotals(int group) {
    constexpr int kOffset = kGeometry.lineOffset();
    static_assert(kWarpSize * sizeof(LineTotals) <= kLineBytes);
    return (&sharedAt<LineTotals>(kOffset))[group];
  }
  XQA_INLINE static void awaitPrices() { syncBarrier(10, kComputeThreads + (kIsHopper ? kWarpSize : 0)); }

  // To the group of rounds in which it begins.
  XQA_INLINE void skipToRun(const AttentionParams& params) {
    kIsHopper ? awaitPrices() : priceLargeBatch(params);
    const int size = groupSize(params);
    const LineTotals own = laneIndex() * size < params.problem.batch ? groupTotals(laneIndex()) : LineTotals{};
    const unsigned end = sumThroughLane(own.cost);
    cursor_.totals = {sumOfLanes(own.cost), sumOfLanes(own.items)};
    const int skipped = lesser(
        __popc(lanesWhere(end < Line(params.schedule, cursor_.totals).beginOf(gangIndex(params)))), kWarpSize - 1);
    cursor_.request = skipped * size;
    cursor_.roundBegin = shuffle(end - own.cost, skipped);
  }

  // Warps that have slices have no registers to spare, so they keep the run in shared memory.
  XQA_INLINE const Run& stashed() const {
    constexpr int kOffset = kGeometry.controlOffset();
    static_assert(sizeof(Run) <= kStashBytes);
    if constexpr (kSlices == 1 || kIsHopper) return *this;
    Run& stash = sharedAt<Run>(kOffset + warpIndex() * kStashBytes);
    __syncwarp();
    if (laneIndex() == 0) stash = *this;
    __syncwarp();
    return stash;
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

  XQA_INLINE static void cutFixed(const Schedule& schedule, int unit, int part, int parts, Piece& piece) {
    const int partTiles = ceilDiv<unsigned>(piece.tiles.count, parts);
    piece.firstTile = part * partTiles;
    piece.endTile = lesser(piece.firstTile + partTiles, piece.tiles.count);
    piece.slot = fixedSlot(schedule, piece.request.index, unit, part);
  }

  static constexpr unsigned kUnmeasured = ~0u;

  struct {
    LineTotals totals{0, kUnmeasured};
    int request = 0, item = 0;  // nothing before these remains
    unsigned roundBegin = 0;
    int usedSlots = 0;
  } cursor_;
  struct {
    Stretch stretch;
    int item;
  } latest_;
  Piece piece_;
  bool found_ = false;
};

}  // namespace xqa::detail

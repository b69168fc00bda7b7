// All of a batch's work lies on one line, and every block takes an equal run of it. Each block finds its own run
// from the device's lengths, so the host plans nothing, a graph can be replayed, and no block waits for another.
#pragma once

#include "kernels/config.cuh"
#include "kernels/work.cuh"

namespace xqa::detail {

constexpr int kUnsplit = -1;

// The tiles [firstTile, endTile) of one unit.
struct Piece {
  Unit unit;
  Reach reach;
  TileList tiles;
  int firstTile, endTile;
  int slot;  // for its partial result, or kUnsplit
};

// What a block's threads tell each other about the line.
struct Line {
  Int64 warpCosts[kMaxWarps];
  Int64 cost;
  int activeBlocks;
  int request;  // the run begins `offset` after the start of this one
  Int64 offset, runEnd, runCost;
};

class Run {
 public:
  // Every thread of the block must call this.
  XQA_INLINE explicit Run(const AttentionParams& params) : params_(params) {
    findRun();
    request_ = line().request;
    offset_ = line().offset;
    left_ = line().runCost;
  }

  // Gives the run's next piece, or false at its end.
  XQA_INLINE bool next(Piece& piece) {
    while (left_ > 0 && request_ < params_.problem.batch) {
      const Request request = loadRequest(params_.problem, request_);
      const Workload workload = Workload::of<kHasDraftMask>(params_, request, kRowTile);
      if (offset_ < workload.cost()) {
        if (take(request, workload, piece)) return true;
      } else {
        offset_ -= workload.cost();
        ++request_;
      }
    }
    return false;
  }

 private:
  static constexpr int kWarps = kBlockThreads / kWarpSize;

  XQA_INLINE static Line& line() { return sharedAt<Line>(kControlOffset); }
  XQA_INLINE bool cutsEvenly() const { return params_.schedule.cuts == Cuts::kEven; }

  // Each thread prices a slice of the requests. The one whose slice holds the start of the run tells the others.
  XQA_INLINE void findRun() const {
    const int batch = params_.problem.batch;
    const int slice = ceilDiv<unsigned>(batch, kBlockThreads), first = threadIdx.x * slice;
    const bool warpHasRequests = warpIndex() * kWarpSize * slice < batch;

    Int64 own = 0, through = 0;
    if (warpHasRequests) {
#pragma unroll 1
      for (int index = first; index < lesser(first + slice, batch); ++index) {
        own += Workload::of<kHasDraftMask>(params_, loadRequest(params_.problem, index), kRowTile).cost();
      }
      through = sumThroughLane(own);
    }
    if (laneIndex() == kWarpSize - 1) line().warpCosts[warpIndex()] = through;
    if (threadIdx.x == 0) {
      line().request = 0;
      line().offset = line().runCost = 0;
      if (cutsEvenly()) params_.schedule.splits[blockIdx.x] = {};
    }
    __syncthreads();
    if (own > 0) announceRun(first, through - own, own);
    __syncthreads();
  }

  XQA_INLINE static Int64 sumThroughLane(Int64 sum) {
#pragma unroll
    for (int distance = 1; distance < kWarpSize; distance *= 2) {
      const Int64 earlier = __shfl_up_sync(kAllLanes, sum, distance);
      if (laneIndex() >= distance) sum += earlier;
    }
    return sum;
  }

  XQA_INLINE void announceRun(int request, Int64 sliceBegin, Int64 sliceCost) const {
    Int64 cost = 0;
#pragma unroll
    for (int warp = 0; warp < kWarps; ++warp) {
      if (warp == warpIndex()) sliceBegin += cost;
      cost += line().warpCosts[warp];
    }
    const int activeBlocks = blocksWorthUsing(cost);
    const Int64 begin = cost * blockIdx.x / activeBlocks, end = cost * (blockIdx.x + 1) / activeBlocks;
    if (begin < sliceBegin || begin >= sliceBegin + sliceCost) return;
    line().cost = cost;
    line().activeBlocks = activeBlocks;
    line().request = request;
    line().offset = begin - sliceBegin;
    line().runEnd = end;
    line().runCost = end - begin;
  }

  // Where there is too little work for the whole grid, a multiple of the units puts the cuts between equal ones.
  XQA_INLINE int blocksWorthUsing(Int64 cost) const {
    const Int64 runs = cost / params_.schedule.minRun;
    if (runs >= gridDim.x) return gridDim.x;
    const int blocks = greater<int>(runs, 1);
    const Int64 units = static_cast<Int64>(params_.problem.batch) * params_.problem.kvHeads;
    return blocks < units ? blocks : blocks - blocks % static_cast<int>(units);
  }

  // Moves to the end of the current part, or of the run. False if that stretch holds no tiles for this block.
  XQA_INLINE bool take(const Request& request, const Workload& workload, Piece& piece) {
    const Int64 partIndex = offset_ / workload.partCost();
    const int from = offset_ - partIndex * workload.partCost();
    const int to = from + lesser<Int64>(workload.partCost() - from, left_);
    offset_ += to - from;
    left_ -= to - from;

    int unit = partIndex;
    bool isLast = true, beginsSplit = false;
    piece.slot = kUnsplit;
    if (cutsEvenly()) {
      piece.firstTile = cutNear(from, workload.partTiles);
      piece.endTile = cutNear(to, workload.partTiles);
      if (piece.firstTile == piece.endTile) return false;
      const bool isFirst = piece.firstTile == 0;
      isLast = piece.endTile == workload.partTiles;
      if (!isFirst || !isLast) piece.slot = evenSlot(blockIdx.x, isFirst);
      beginsSplit = isFirst && !isLast;
    } else {
      if (from > 0) return false;  // a fixed part belongs whole to the block in which it begins
      unit = partIndex / workload.parts;
      const int part = partIndex - static_cast<Int64>(unit) * workload.parts;
      piece.firstTile = part * workload.partTiles;
      piece.endTile = piece.firstTile + workload.partTiles;
      isLast = part == workload.parts - 1;
      if (workload.parts > 1) piece.slot = fixedSlot(params_.schedule, request_, unit, part);
    }

    piece.unit = Unit::at(params_.problem, request, unit, kRowTile);
    if (beginsSplit && threadIdx.x == 0) recordSplit(unit, piece.unit.rows, workload.partTiles - sliver() - to);
    piece.reach = piece.unit.reach<kHasDraftMask>(params_.problem);
    piece.tiles = TileList::of(piece.reach);
    piece.reach.commonBegin = kept(piece.reach.commonBegin);
    piece.tiles.windowShift = kept(piece.tiles.windowShift);
    // The price was an estimate: the last piece takes whatever the unit really has.
    if (isLast || piece.endTile > piece.tiles.count) piece.endTile = piece.tiles.count;
    return true;
  }

  // A piece this short is not worth its partial result.
  XQA_INLINE int sliver() const { return params_.schedule.minRun / 8; }

  // The tile at which a unit is cut when a run ends `place` into it. Its overhead comes after its tiles.
  XQA_INLINE int cutNear(int place, int tiles) const {
    if (place >= tiles) return tiles;
    return place <= sliver() ? 0 : place >= tiles - sliver() ? tiles : place;
  }

  // This block ends inside a unit that it began. Every run that starts in the next `tilesLeft` holds a part too.
  XQA_INLINE void recordSplit(int unit, int rows, int tilesLeft) const {
    const int lastBlock = ((line().runEnd + tilesLeft) * line().activeBlocks - 1) / line().cost;
    params_.schedule.splits[blockIdx.x] = {request_, unit, rows, lastBlock - static_cast<int>(blockIdx.x) + 1};
  }

  const AttentionParams& params_;
  int request_;
  Int64 offset_, left_;
};

}  // namespace xqa::detail

// Combines the partial results of each unit that was split, always in the same order. With even cuts there is a column
// of blocks for each slot, and a unit's parts bring theirs along: so the merge widens as parts multiply.
#pragma once

#include "kernels/partial.cuh"

namespace xqa::detail {

constexpr int kMostSharers = 16;  // which leaves each part's channels in whole lines

// In one request to memory, a word for each lane. Most blocks read nothing else.
XQA_INLINE Split loadAsWarp(const Split& split) {
  constexpr int kWords = sizeof(Split) / 4;
  const int own = reinterpret_cast<const int*>(&split)[lesser(laneIndex(), kWords - 2)];  // the last is padding
  struct {
    int at[kWords];
  } words;
#pragma unroll
  for (int word = 0; word < kWords; ++word) words.at[word] = shuffle(own, word);
  return bitCast<Split>(words);
}

// A block's place among those that merge one unit.
struct Merger {
  Split split;
  int rank, blocks;

  XQA_INLINE static Merger find(const AttentionParams& params) {
    const Schedule& schedule = params.schedule;
    const int column = blockIdx.x, height = gridDim.y, level = blockIdx.y;
    if (schedule.cuts == Cuts::kEven) {
      const Split split = loadAsWarp(schedule.splits[column]);
      return {split, level * split.parts + static_cast<int>(schedule.siblings.into(column / 2 - split.first)),
              height * split.parts};
    }
    const int index = schedule.firstRequest + column / schedule.unitsPerRequest;
    if (index >= params.problem.batch) return {};
    const Request request = loadRequest(params.problem, index);
    const Workload work = Workload::of(params, request, schedule.rowTile);
    const int unit = column % schedule.unitsPerRequest;
    if (schedule.siblings.into(unit) * work.parts >= work.items) return {};
    return {{UnitTokens::at(params, request, unit, schedule.rowTile).unit, fixedSlot(schedule, request.index, unit, 0),
             work.parts},
            level,
            height};
  }
};

// One thread's share of the parts: every `step`th from `first` on.
XQA_INLINE Partial absorbParts(const AttentionParams& params, const Split& split, int first, int step, int row,
                               int channel) {
  const Schedule& schedule = params.schedule;
  const int valueDim = params.problem.valueDim;
  Partial share;
#pragma unroll 1
  for (; first < split.parts; first += step * kPartsInFlight) {
    Partial parts[kPartsInFlight];
#pragma unroll
    for (int i = 0; i < kPartsInFlight; ++i) {
      const int part = first + i * step;
      const int block = split.first + part * schedule.siblings.value;
      const int slot = schedule.cuts == Cuts::kEven ? evenSlot(block, part == 0) : split.first + part;
      if (part < split.parts) parts[i] = Partial::load(partialRow(schedule, valueDim, slot, row), valueDim, channel);
    }
#pragma unroll
    for (int i = 0; i < kPartsInFlight; ++i) {
      if (first + i * step < split.parts) share.absorb(parts[i]);
    }
  }
  return share;
}

// Threads `quads` apart have shares of the same channels. The first `quads` threads get the sums.
XQA_INLINE Partial gatherShares(Partial share, int quads) {
  __shared__ float4 values[kMergeThreads];
  __shared__ float2 tails[kMergeThreads];
#pragma unroll 1
  for (int distance = quads; distance < kWarpSize; distance *= 2) share.absorb(shuffled(share, laneIndex() ^ distance));
  values[threadIdx.x] = share.values;
  tails[threadIdx.x] = {share.reference, share.sum};
  __syncthreads();
  const int step = greater(quads, kWarpSize);
#pragma unroll 1
  for (int other = threadIdx.x + step; other < kMergeThreads && threadIdx.x < quads; other += step) {
    share.absorb({values[other], tails[other].x, tails[other].y});
  }
  __syncthreads();
  return share;
}

// A thread takes four channels of a row. Where parts are many, several threads share them, to keep to one trip to
// memory.
XQA_INLINE void runKernel(const AttentionParams& params) {
  waitForPreviousKernel();
  const Merger merger = Merger::find(params);
  const Split& split = merger.split;
  if (split.parts < 2) return;

  const int log2Sharers = 32 - __clz(lesser((split.parts - 1) / kPartsInFlight, kMostSharers - 1));
  const int quads = kMergeThreads >> log2Sharers, sharer = threadIdx.x << log2Sharers >> 7;
  static_assert(kMergeThreads == 1 << 7);
  const unsigned rowQuads = params.problem.valueDim / 4, allQuads = split.unit.rows * rowQuads;
#pragma unroll 1
  for (unsigned first = merger.rank * quads; first < allQuads; first += merger.blocks * quads) {
    const unsigned quad = first + (threadIdx.x & (quads - 1)), row = quad / rowQuads, channel = quad % rowQuads * 4;
    Partial partial;
    if (quad < allQuads) partial = absorbParts(params, split, sharer, 1 << log2Sharers, row, channel);
    if (log2Sharers > 0) partial = gatherShares(partial, quads);
    if (quad < allQuads && sharer == 0) finishRow(params, params.problem.type, split.unit, row, channel, partial);
  }
}

}  // namespace xqa::detail

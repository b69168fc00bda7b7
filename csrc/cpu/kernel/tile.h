// Where a tile's tokens are stored.
#pragma once

#include "cpu/kernel.h"

namespace xqa::detail::cpu {

// The order in which to visit a tile's blocks. Where tokens lie far apart it is first, last, second, last but one...
// Taken in turn, they would lead the hardware to fetch far past the tile, crowding out the prefetches that are needed.
class BlockOrder {
 public:
  XQA_INLINE BlockOrder(const CacheTensor& tensor, int vectorBytes) : zigzag_(tensor.slotStride > 2 * vectorBytes) {}

  // The first token of the block to visit once `done` of `count` tokens are.
  XQA_INLINE int next(int done, int count) const {
    if (!zigzag_) return done;
    const int half = done / (2 * kBlockTokens) * kBlockTokens;
    return done % (2 * kBlockTokens) == 0 ? half : count - kBlockTokens - half;
  }

 private:
  bool zigzag_;
};

// Tokens in neighbouring slots of one row of the cache.
struct Run {
  int count;
  int slot;
  Int64 row;  // -1 for tokens that must not be read
};

struct Tile {
  int first;  // the task's number for its first token
  int count, paddedCount;
  int runCount;
  Run runs[kTileTokens];

  // Takes the first of the task's tokens number [begin, end).
  XQA_INLINE void locateTokens(const Problem& problem, const Task& task, int begin, int end) {
    const Cache& cache = problem.cache;
    first = begin;
    count = clamped(end - begin, 0, task.tileTokens);
    paddedCount = roundUp(count, kBlockTokens);
    runCount = 0;
    const int firstOptional = problem.draftMask.data != nullptr ? task.request.prefix() : task.request.length;

    for (int index = 0; index < count; index += runs[runCount++].count) {
      const int token = task.token(first + index);
      Run& run = runs[runCount];
      if (token >= firstOptional && !isNeeded(problem, task.request, task.reach, token)) {
        run = {1, 0, -1};
        continue;
      }
      const Location location = locate(cache, task.request.index, token);
      run = {1, location.slot, location.row};
      if (cache.addressing == Addressing::kIndirect) continue;
      const int runEnd = token < task.reach.sinkEnd ? lesser(task.reach.sinkEnd, firstOptional) : firstOptional;
      run.count = clamped(runEnd - token, 1, lesser(count - index, cache.slotsPerRow - location.slot));
    }
  }

  // Gives each token's vector, and may overrun by kBlockTokens. Padding and tokens that must not be read get zeros,
  // since a weight of 0 would not cancel a NaN.
  XQA_INLINE void address(const CacheTensor& tensor, int head, const char** vectors) const {
    alignas(kCacheLine) static constexpr char kZeros[kMaxHeadDim * sizeof(float)] = {};
    const Int64 stride = tensor.slotStride;
    for (int index = 0; index < runCount; ++index) {
      const Run run = runs[index];
      const char* vector = run.row < 0 ? kZeros : tensor.address(run.row, head, run.slot);
      for (int block = 0; block < run.count; block += kBlockTokens) {
        for (int token = 0; token < kBlockTokens; ++token)
          vectors[block + token] = vector + block * stride + token * stride;
      }
      vectors += run.count;
    }
    for (int token = 0; token < kBlockTokens; ++token) vectors[token] = kZeros;
  }
};

}  // namespace xqa::detail::cpu

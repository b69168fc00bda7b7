// Where a tile's tokens are stored, and fetching them from memory ahead of their use.
#pragma once

#include <cstdint>

#include "cpu/kernel.h"

namespace xqa::detail::cpu {

constexpr int kBlockTokens = 8;  // the products take tokens in multiples of this

struct Tile {
  int first;  // the task's number for its first token
  int count, paddedCount;
  // At the task's first head. Null for padding, and for a token that must not be read.
  const char* keys[kTileTokens];
  const char* values[kTileTokens];

  XQA_INLINE void locateTokens(const Problem& problem, const Task& task, int begin, int end) {
    const Cache& cache = problem.cache;
    first = begin;
    count = clamped(end - begin, 0, kTileTokens);
    paddedCount = roundUp(count, kBlockTokens);
    const int firstOptional = problem.draftMask.data != nullptr ? task.request.prefix() : task.request.length;

    for (int index = 0, run = 0; index < count; index += run) {
      const int token = task.token(first + index);
      run = 1;
      if (token >= firstOptional && !isNeeded(problem, task.request, task.reach, token)) {
        keys[index] = values[index] = nullptr;
        continue;
      }
      const Location location = locate(cache, task.request.index, token);
      if (cache.addressing != Addressing::kIndirect) {
        const int runEnd = token < task.reach.sinkEnd ? lesser(task.reach.sinkEnd, firstOptional) : firstOptional;
        run = clamped(runEnd - token, 1, lesser(count - index, cache.slotsPerRow - location.slot));
      }
      fill(keys + index, run, cache.k.address(location.row, task.firstHead, location.slot), cache.k.slotStride);
      fill(values + index, run, cache.v.address(location.row, task.firstHead, location.slot), cache.v.slotStride);
    }
    for (int index = count; index < paddedCount; ++index) keys[index] = values[index] = nullptr;
  }

 private:
  static XQA_INLINE void fill(const char** addresses, int run, const char* address, Int64 stride) {
    for (int index = 0; index < run; ++index) addresses[index] = address + index * stride;
  }
};

// Asks for the next tile a few lines at a time, so that memory stays busy all through the current one's arithmetic.
class Prefetcher {
 public:
  // Spreads the tile over `steps` calls of `step`.
  XQA_INLINE void start(const Problem& problem, const Task& task, const Tile& tile, int steps) {
    const Cache& cache = problem.cache;
    const int bytes = bytesOf(cache.type);
    runCount_ = 0;
    add(tile.keys, tile.count, (task.heads - 1) * cache.k.headStride + problem.dim * bytes);
    if (!cache.valuesInKeys) {
      add(tile.values, tile.count, (task.heads - 1) * cache.v.headStride + problem.valueDim * bytes);
    }
    Int64 bursts = 0;
    for (int run = 0; run < runCount_; ++run) bursts += ceilDiv<Int64>(runs_[run].end - runs_[run].begin, kBurst);
    rate_ = static_cast<int>(ceilDiv<Int64>(bursts * kCredit, steps));
    credit_ = nextRun_ = 0;
    current_ = {};
  }

  XQA_INLINE void step() {
    for (credit_ += rate_; credit_ >= kCredit; credit_ -= kCredit) {
      if (current_.begin >= current_.end) {
        if (nextRun_ == runCount_) return;
        current_ = runs_[nextRun_++];
      }
      for (int offset = 0; offset < kBurst; offset += kCacheLine) {
        __builtin_prefetch(reinterpret_cast<const void*>(current_.begin + offset), 0, 2);
      }
      current_.begin += kBurst;
    }
  }

 private:
  static constexpr int kBurst = 4 * kCacheLine;
  static constexpr int kCredit = 256;  // the price of a burst

  struct Run {
    uintptr_t begin, end;
  };

  XQA_INLINE void add(const char* const* addresses, int count, Int64 bytes) {
    for (int index = 0; index < count; ++index) {
      const auto begin = reinterpret_cast<uintptr_t>(addresses[index]);
      if (begin == 0) continue;
      if (runCount_ == 0 || runs_[runCount_ - 1].end != begin)
        runs_[runCount_++].begin = begin / kCacheLine * kCacheLine;
      runs_[runCount_ - 1].end = begin + bytes;
    }
  }

  Run runs_[2 * kTileTokens];
  Run current_;
  int runCount_, nextRun_;
  int rate_, credit_;
};

}  // namespace xqa::detail::cpu

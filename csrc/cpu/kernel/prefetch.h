// Fetching the next tile from memory during the current one's arithmetic.
#pragma once

#include <cstdint>

#include "cpu/kernel/tile.h"

namespace xqa::detail::cpu {

// Walks a list of chunks at a steady pace. The pace matters: a core drops the prefetches that come in a burst.
// Loops work on a copy, which stays in registers.
class Prefetcher {
 public:
  // Spreads the chunks over `steps` calls of `step`, at most one to a call. More calls would overrun the list.
  XQA_INLINE Prefetcher(const uintptr_t* chunks, int count, int steps)
      : next_(chunks), rate_(count >= steps ? UINT32_MAX : (uint64_t{1} << 32) * count / steps), credit_(UINT32_MAX) {}

  XQA_INLINE void step() {
    if (!__builtin_add_overflow(credit_, rate_, &credit_)) return;
    const char* chunk = reinterpret_cast<const char*>(*next_++);
    for (int offset = 0; offset < kChunkBytes; offset += kCacheLine) __builtin_prefetch(chunk + offset, 0, 3);
  }

 private:
  const uintptr_t* next_;
  uint32_t rate_, credit_;
};

// The chunks of memory that hold some heads of a tile.
class ChunkList {
 public:
  // For task.headsPerFetch of the task's heads, from its number `head` on.
  XQA_INLINE ChunkList(const Problem& problem, const Task& task, const Tile& tile, int head, Scratch& scratch)
      : chunks_(scratch.chunks) {
    const Cache& cache = problem.cache;
    add(tile, cache.k, task.firstHead + head, task.headsPerFetch, problem.dim * bytesOf(cache.type));
    if (cache.valuesInKeys) return;
    add(tile, cache.v, task.firstHead + head, task.headsPerFetch, problem.valueDim * bytesOf(cache.type));
  }

  XQA_INLINE Prefetcher spreadOver(int steps) const { return {chunks_, count_, steps}; }

 private:
  static constexpr int kPageBytes = 4096;

  XQA_INLINE void add(const Tile& tile, const CacheTensor& tensor, int firstHead, int heads, int vectorBytes) {
    const Int64 tokenBytes = (heads - 1) * tensor.headStride + vectorBytes;
    for (int index = 0; index < tile.runCount; ++index) {
      const Run run = tile.runs[index];
      if (run.row < 0) continue;
      const auto first = reinterpret_cast<uintptr_t>(tensor.address(run.row, firstHead, run.slot));
      if (tensor.slotStride <= tokenBytes + kCacheLine) {
        addRange(first, (run.count - 1) * tensor.slotStride + tokenBytes);
      } else {
        for (int token = 0; token < run.count; ++token) addRange(first + token * tensor.slotStride, tokenBytes);
      }
    }
  }

  XQA_INLINE void addRange(uintptr_t begin, Int64 bytes) {
    const uintptr_t first = begin / kCacheLine * kCacheLine;
    const int count = lesser<Int64>(ceilDiv<uintptr_t>(begin + bytes - first, kChunkBytes), kMaxChunks - count_);
    uintptr_t* chunks = chunks_ + count_;
    for (Int64 index = 0; index < count; ++index) chunks[index] = first + index * kChunkBytes;
    count_ += count;

    // Page-table walks overlap only when they are asked for together. One at a time, each would stall the stream.
    const uintptr_t firstPage = begin / kPageBytes, lastPage = (begin + bytes - 1) / kPageBytes;
    for (uintptr_t page = firstPage + (firstPage == lastPage_); page <= lastPage; ++page) {
      __builtin_prefetch(reinterpret_cast<const void*>(greater(begin, page * kPageBytes)), 0, 2);
    }
    lastPage_ = lastPage;
  }

  uintptr_t* chunks_;
  int count_ = 0;
  uintptr_t lastPage_ = 0;
};

}  // namespace xqa::detail::cpu

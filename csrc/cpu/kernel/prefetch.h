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

XQA_INLINE void prefetchBlock(const char* const* vectors, int bytes) {
  for (int offset = 0; offset < bytes; offset += kCacheLine) {
    for (int token = 0; token < kBlockTokens; ++token) __builtin_prefetch(vectors[token] + offset, 0, 3);
  }
}

// Gives `sink.add(address, bytes)` the memory that holds a tile at task.headsPerFetch heads, from number `head` on.
template <typename Sink>
XQA_INLINE void listRanges(const Problem& problem, const Task& task, const Tile& tile, int head, Sink& sink) {
  const Cache& cache = problem.cache;
  for (int side = 0; side < (cache.valuesInKeys ? 1 : 2); ++side) {
    const CacheTensor& tensor = side == 0 ? cache.k : cache.v;
    const int vectorBytes = (side == 0 ? problem.dim : problem.valueDim) * bytesOf(cache.type);
    const Int64 tokenBytes = (task.headsPerFetch - 1) * tensor.headStride + vectorBytes, stride = tensor.slotStride;
    for (int index = 0; index < tile.runCount; ++index) {
      const Run run = tile.runs[index];
      if (run.row < 0) continue;
      const auto first = reinterpret_cast<uintptr_t>(tensor.address(run.row, task.firstHead + head, run.slot));
      if (stride <= tokenBytes + kCacheLine) {
        sink.add(first, (run.count - 1) * stride + tokenBytes);
      } else {
        for (int token = 0; token < run.count; ++token) sink.add(first + token * stride, tokenBytes);
      }
    }
  }
}

class ChunkList {
 public:
  XQA_INLINE explicit ChunkList(Scratch& scratch) : chunks_(scratch.chunks) {}

  XQA_INLINE void add(uintptr_t address, Int64 bytes) {
    const uintptr_t first = address / kCacheLine * kCacheLine;
    const int count = lesser<Int64>(ceilDiv<uintptr_t>(address + bytes - first, kChunkBytes), kMaxChunks - count_);
    uintptr_t* chunks = chunks_ + count_;
    for (Int64 index = 0; index < count; ++index) chunks[index] = first + index * kChunkBytes;
    count_ += count;
  }

  XQA_INLINE Prefetcher spreadOver(int steps) const { return {chunks_, count_, steps}; }

 private:
  uintptr_t* chunks_;
  int count_ = 0;
};

// Brings the coming pages into the TLB, many at a time. Page-table walks overlap only when they are asked for
// together; met one by one, each would stall the stream.
class PageWarmer {
 public:
  XQA_INLINE PageWarmer(Scratch& scratch, int begin, int end) : pages_(scratch.pages), warmUntil_(begin), end_(end) {}

  // Makes sure of the task's tokens before this number.
  XQA_INLINE void cover(const Problem& problem, const Task& task, int needed) {
    if (warmUntil_ >= needed) return;
    for (count_ = 0; warmUntil_ < needed || (count_ < kMaxPages / 2 && warmUntil_ < end_);) {
      Tile tile;
      tile.locateTokens(problem, task, warmUntil_, end_);
      for (int head = 0; head < task.heads; head += task.headsPerFetch) listRanges(problem, task, tile, head, *this);
      warmUntil_ += tile.count;
    }
    for (int index = 0; index < count_; ++index) __builtin_prefetch(reinterpret_cast<const void*>(pages_[index]), 0, 1);
  }

  XQA_INLINE void add(uintptr_t address, Int64 bytes) {
    const uintptr_t firstPage = address / kPageBytes, lastPage = (address + bytes - 1) / kPageBytes;
    for (uintptr_t page = firstPage + (firstPage == lastPage_); page <= lastPage && count_ < kMaxPages; ++page) {
      pages_[count_++] = greater(address, page * kPageBytes);
    }
    lastPage_ = lastPage;
  }

 private:
  static constexpr int kPageBytes = 4096;

  uintptr_t* pages_;
  uintptr_t lastPage_ = 0;
  int count_ = 0;
  int warmUntil_, end_;
};

}  // namespace xqa::detail::cpu

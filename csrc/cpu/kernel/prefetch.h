// Fetching the next tile from memory during the current one's arithmetic.
#pragma once

#include <cstdint>

#include "cpu/kernel/tile.h"

namespace xqa::detail::cpu {

// A core can wait for far more lines on behalf of its L2 cache than of its L1.
constexpr int kIntoL2 = 2;

// Walks some ranges of memory at the pace of the arithmetic, since a core stalls on a long burst of prefetches.
class Prefetcher {
 public:
  // Spreads the ranges, which have so many chunks, over so much work. A unit of work is one vector multiplication.
  XQA_INLINE Prefetcher(const Range* ranges, int count, Int64 chunks, Int64 work)
      : range_(ranges), lastRange_(ranges + count), rate_(chunks * kOneChunk / work + 1) {}

  XQA_INLINE void advance(Int64 work) {
    Int64 credit = credit_ + rate_ * work;
    uintptr_t next = next_;
    for (; credit >= kOneChunk; credit -= kOneChunk, next += kChunkBytes) {
      if (next >= end_) {
        if (range_ == lastRange_) {
          credit = rate_ = 0;
          break;
        }
        next = range_->begin;
        end_ = range_++->end;
      }
      for (int offset = 0; offset < kChunkBytes; offset += kCacheLine) {
        __builtin_prefetch(reinterpret_cast<const void*>(next + offset), 0, kIntoL2);
      }
    }
    credit_ = credit;
    next_ = next;
  }

  static constexpr int kChunkBytes = 4 * kCacheLine;

 private:
  static constexpr Int64 kOneChunk = 1 << 24;

  const Range *range_, *lastRange_;
  uintptr_t next_ = 0, end_ = 0;
  Int64 rate_, credit_ = 0;
};

// Fetches a tile at task.headsPerFetch heads, from number `head` on, during so much work.
Prefetcher prefetcherFor(const Problem& problem, const Task& task, const Tile& tile, int head, Int64 work,
                         Scratch& scratch);

// Brings the coming pages into the TLB, many at a time. Page-table walks overlap only when they are asked for
// together; met one by one, each would stall the stream.
class PageWarmer {
 public:
  XQA_INLINE PageWarmer(Scratch& scratch, int begin, int end) : pages_(scratch.pages), warmUntil_(begin), end_(end) {}

  // Makes sure of the task's tokens before this number.
  void cover(const Problem& problem, const Task& task, int needed);

 private:
  uintptr_t* pages_;
  int warmUntil_, end_;
};

}  // namespace xqa::detail::cpu

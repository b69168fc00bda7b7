// Fetching the next tile from memory during the current one's arithmetic.
#pragma once

#include <cstdint>

#include "cpu/kernel/tile.h"

namespace xqa::detail::cpu {

constexpr int kIntoL1 = 3, kIntoL2 = 2;

// Walks some ranges of memory at the pace of the arithmetic, since a core stalls on a long burst of prefetches.
class Prefetcher {
 public:
  // Spreads the ranges, which have so many chunks, over so much work. A unit of work is one vector multiplication.
  XQA_INLINE Prefetcher(const Range* ranges, int count, Int64 chunks, Int64 work, bool intoL1)
      : range_(ranges), lastRange_(ranges + count), rate_(chunks * kOneChunk / work + 1), intoL1_(intoL1) {}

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
      intoL1_ ? fetch<kIntoL1>(next) : fetch<kIntoL2>(next);
    }
    credit_ = credit;
    next_ = next;
  }

  static constexpr int kChunkBytes = 4 * kCacheLine;

 private:
  static constexpr Int64 kOneChunk = 1 << 24;

  template <int kLocality>
  static XQA_INLINE void fetch(uintptr_t chunk) {
    for (int offset = 0; offset < kChunkBytes; offset += kCacheLine) {
      __builtin_prefetch(reinterpret_cast<const void*>(chunk + offset), 0, kLocality);
    }
  }

  const Range *range_, *lastRange_;
  uintptr_t next_ = 0, end_ = 0;
  Int64 rate_, credit_ = 0;
  bool intoL1_;
};

// Fetches a tile at task.headsPerFetch heads, from number `head` on, during so much work on so many lanes.
Prefetcher prefetcherFor(const Problem& problem, const Task& task, const Tile& tile, int head, Int64 work, int lanes,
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

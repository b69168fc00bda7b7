// Fetching the next tile from memory during the current one's arithmetic.
#pragma once

#include <cstdint>

#include "cpu/kernel/tile.h"

namespace xqa::detail::cpu {

// A core can wait for far more lines on behalf of its L2 cache than of its L1.
constexpr int kIntoL2 = 2;

// Walks a list of chunks at a steady pace. The pace matters: a core drops the prefetches that come in a burst.
// Loops work on a copy, which stays in registers.
class Prefetcher {
 public:
  // Spreads the chunks over `steps` calls of `step`, at most one to a call. A zero ends the list.
  XQA_INLINE Prefetcher(const uintptr_t* chunks, int count, int steps)
      : next_(chunks), rate_(count >= steps ? UINT32_MAX : (uint64_t{1} << 32) * count / steps), credit_(UINT32_MAX) {}

  XQA_INLINE void step() {
    if (!__builtin_add_overflow(credit_, rate_, &credit_)) return;
    const char* chunk = reinterpret_cast<const char*>(*next_);
    if (chunk == nullptr) return;
    ++next_;
    for (int offset = 0; offset < kChunkBytes; offset += kCacheLine) __builtin_prefetch(chunk + offset, 0, kIntoL2);
  }

 private:
  const uintptr_t* next_;
  uint32_t rate_, credit_;
};

// Fetches a tile at task.headsPerFetch heads, from number `head` on, in about so many steps.
Prefetcher prefetcherFor(const Problem& problem, const Task& task, const Tile& tile, int head, int steps,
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

// Fetching the next tile from memory during the current one's arithmetic.
#pragma once

#include <cstddef>
#include <cstdint>

#include "cpu/kernel/tile.h"

namespace xqa::detail::cpu {

constexpr int kIntoL1 = 3, kIntoL2 = 2;

// Fetches a list of chunks at the pace of the arithmetic, since a core stalls on a long burst of prefetches. It walks
// several parts of the list at once: memory answers a few streams sooner than one.
class Prefetcher {
 public:
  static constexpr int kChunkBytes = 4 * kCacheLine, kStreams = 8;
  static constexpr int kAtOnce = 2, kTurns = kStreams / kAtOnce;  // streams that share the work of finding their place

  // Each stream has `length` chunks. A unit of work is one vector multiplication.
  XQA_INLINE Prefetcher(const uintptr_t* chunks, int length, Int64 work, bool intoL1)
      : chunks_(chunks), length_(length), rate_((Int64{length} * kTurns << kShift) / work + 1), intoL1_(intoL1) {}

  XQA_INLINE void advance(Int64 work) {
    const size_t first = progress_ >> kShift;
    progress_ += rate_ * work;
    const size_t end = lesser(progress_ >> kShift, length_ * kTurns);
    intoL1_ ? fetch<kIntoL1>(first, end) : fetch<kIntoL2>(first, end);
  }

 private:
  static constexpr int kShift = 24;  // bits of a chunk's fractions

  template <int kLocality>
  XQA_INLINE void fetch(size_t next, size_t end) const {
    for (; next < end; ++next) {
      const uintptr_t* chunk = chunks_ + next % kTurns * kAtOnce * length_ + next / kTurns;
      for (int stream = 0; stream < kAtOnce; ++stream, chunk += length_) {
        for (int offset = 0; offset < kChunkBytes; offset += kCacheLine) {
          __builtin_prefetch(reinterpret_cast<const void*>(*chunk + offset), 0, kLocality);
        }
      }
    }
  }

  const uintptr_t* chunks_;
  size_t length_, rate_, progress_ = 0;
  bool intoL1_;
};

// Fetches a tile at task.headsPerFetch heads, from number `head` on, during so much work on so many lanes. With
// no lanes, nothing is fetched into the L1 cache.
Prefetcher prefetcherFor(const Problem& problem, const Task& task, const Tile& tile, int head, Int64 work, int lanes,
                         Scratch& scratch);

// Starts on what no earlier arithmetic could fetch.
void fetchFirstTile(const Problem& problem, const Task& task, const Tile& tile, Scratch& scratch);

}  // namespace xqa::detail::cpu

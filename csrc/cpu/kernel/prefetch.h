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
      : chunks_(chunks),
        length_(length),
        price_((work << kShift) / greater(length * kTurns, 1)),
        credit_(length == 0 ? kNever : -price_),
        intoL1_(intoL1) {}

  XQA_INLINE void advance(Int64 work) {
    credit_ += work << kShift;
    if (credit_ >= 0) intoL1_ ? fetch<kIntoL1>() : fetch<kIntoL2>();
  }

 private:
  static constexpr int kShift = 16;  // bits of a unit of work's fractions
  static constexpr Int64 kNever = -(Int64{1} << 62);

  template <int kLocality>
  XQA_INLINE void fetch() {
    do {
      const uintptr_t* chunk = chunks_ + next_ % kTurns * kAtOnce * length_ + next_ / kTurns;
      for (int stream = 0; stream < kAtOnce; ++stream, chunk += length_) {
        for (int offset = 0; offset < kChunkBytes; offset += kCacheLine) {
          __builtin_prefetch(reinterpret_cast<const void*>(*chunk + offset), 0, kLocality);
        }
      }
      credit_ -= price_;
      if (++next_ == length_ * kTurns) credit_ = kNever;
    } while (credit_ >= 0);
  }

  const uintptr_t* chunks_;
  size_t length_, next_ = 0;
  Int64 price_, credit_;  // the work for which a turn is taken, and how much more than that has been done
  bool intoL1_;
};

// Fetches a tile at task.headsPerFetch heads, from number `head` on, during so much work on so many lanes. With
// no lanes, nothing is fetched into the L1 cache.
Prefetcher prefetcherFor(const Problem& problem, const Task& task, const Tile& tile, int head, Int64 work, int lanes,
                         Scratch& scratch);

// Starts on what no earlier arithmetic could fetch.
void fetchFirstTile(const Problem& problem, const Task& task, const Tile& tile, Scratch& scratch);

}  // namespace xqa::detail::cpu

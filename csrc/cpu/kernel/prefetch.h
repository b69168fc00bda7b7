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
  static constexpr int kShortChunk = 2 * kCacheLine, kLongChunk = 2 * kShortChunk;

  // `count` is a multiple of `streams`. A unit of work is one vector multiplication.
  XQA_INLINE Prefetcher(const uintptr_t* chunks, int count, int streams, bool longChunks, Int64 work, bool intoL1)
      : chunks_(chunks),
        last_(count - 1),
        length_(count / streams),
        price_((work << kShift) / greater(count, 1)),
        credit_(count == 0 ? kNever : -price_),
        longChunks_(longChunks),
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
    Int64 next = next_, credit = credit_;
    do {
      const uintptr_t chunk = chunks_[next];
      fetchShortChunk<kLocality>(chunk);
      if (longChunks_) fetchShortChunk<kLocality>(chunk + kShortChunk);
      credit = next == last_ ? kNever : credit - price_;
      next += length_;
      if (next > last_) next -= last_;  // to the first stream's next chunk
    } while (credit >= 0);
    next_ = next;
    credit_ = credit;
  }

  template <int kLocality>
  static XQA_INLINE void fetchShortChunk(uintptr_t chunk) {
    __builtin_prefetch(reinterpret_cast<const void*>(chunk), 0, kLocality);
    __builtin_prefetch(reinterpret_cast<const void*>(chunk + kCacheLine), 0, kLocality);
  }

  const uintptr_t* chunks_;
  Int64 next_ = 0, last_;
  Int64 length_;          // of a stream
  Int64 price_, credit_;  // the work for which a chunk is fetched, and how much more than that has been done
  bool longChunks_, intoL1_;
};

// Fetches a tile at task.headsPerFetch heads, from number `head` on, during so much work on so many lanes. With
// no lanes, nothing is fetched into the L1 cache.
Prefetcher prefetcherFor(const Problem& problem, const Task& task, const Tile& tile, int head, Int64 work, int lanes,
                         Scratch& scratch);

// Starts on what no earlier arithmetic could fetch.
void fetchFirstTile(const Problem& problem, const Task& task, const Tile& tile, Scratch& scratch);

}  // namespace xqa::detail::cpu

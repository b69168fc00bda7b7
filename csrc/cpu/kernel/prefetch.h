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

  // `count` is a multiple of `streams`, which is even. A unit of work is one vector multiplication.
  XQA_INLINE Prefetcher(const uintptr_t* chunks, int count, int streams, bool longChunks, Int64 work, bool intoL1)
      : next_(chunks),
        end_(chunks + count),
        length_(count / streams),
        rewind_(count - 1),
        bursts_(longChunks ? count : count / 2),
        price_((work << kShift) / greater<Int64>(bursts_, 1)),
        credit_(count == 0 ? kNever : -price_),
        longChunks_(longChunks),
        intoL1_(intoL1) {}

  XQA_INLINE void advance(Int64 work) {
    credit_ += work << kShift;
    if (__builtin_expect(credit_ < 0, true)) return;
    if (longChunks_) return intoL1_ ? fetch<kIntoL1, kLongChunk>() : fetch<kIntoL2, kLongChunk>();
    intoL1_ ? fetch<kIntoL1, kShortChunk>() : fetch<kIntoL2, kShortChunk>();
  }

 private:
  static constexpr int kShift = 16;  // bits of a unit of work's fractions
  static constexpr Int64 kNever = -(Int64{1} << 62);

  // A burst is one long chunk or two short ones.
  template <int kLocality, int kChunk>
  XQA_INLINE void fetch() {
    do {
      const uintptr_t* next = next_;
      for (int chunk = 0; chunk < kLongChunk / kChunk; ++chunk, next += length_) {
        const char* first = reinterpret_cast<const char*>(*next);
        for (int line = 0; line < kChunk; line += kCacheLine) __builtin_prefetch(first + line, 0, kLocality);
      }
      next_ = next < end_ ? next : next - rewind_;
      credit_ = --bursts_ == 0 ? kNever : credit_ - price_;
      asm("" : "+m"(*this));  // in registers it would displace the products' addresses
    } while (credit_ >= 0);
  }

  const uintptr_t *next_, *end_;
  Int64 length_, rewind_;  // of a stream; from past the last one to the first one's next chunk
  Int64 bursts_;           // that are left
  Int64 price_, credit_;   // the work for which a burst is fetched, and how much more than that has been done
  bool longChunks_, intoL1_;
};

// Fetches a tile at task.headsPerFetch heads, from number `head` on, during so much work on so many lanes. With
// no lanes, nothing is fetched into the L1 cache.
Prefetcher prefetcherFor(const Problem& problem, const Task& task, const Tile& tile, int head, Int64 work, int lanes,
                         Scratch& scratch);

// Starts on what no earlier arithmetic could fetch.
void fetchFirstTile(const Problem& problem, const Task& task, const Tile& tile, Scratch& scratch);

}  // namespace xqa::detail::cpu

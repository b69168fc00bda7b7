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
  // A line from each of four streams of short chunks, or else a long chunk from the next of eight streams.
  enum class Burst : uint8_t { kLines, kIntoL1, kIntoL2 };
  static constexpr int kShortChunk = 2 * kCacheLine, kLongChunk = 4 * kCacheLine, kLineStreams = 4, kStreams = 8;

  // `count` is a multiple of the streams. A unit of work is one vector multiplication.
  XQA_INLINE Prefetcher(const uintptr_t* chunks, unsigned count, Burst burst, Int64 work)
      : next_(chunks),
        end_(chunks + count),
        length_(burst == Burst::kLines ? count / kLineStreams : count / kStreams),
        bursts_(burst == Burst::kLines ? 2 * length_ : count),
        price_((work << kShift) / greater<Int64>(bursts_, 1)),
        credit_(count == 0 ? kNever : -price_),
        burst_(burst) {}

  XQA_INLINE void advance(Int64 work) {
    credit_ += work << kShift;
    if (__builtin_expect(credit_ < 0, true)) return;
    if (burst_ == Burst::kLines) return fetchLines();
    burst_ == Burst::kIntoL1 ? fetchChunks<kIntoL1>() : fetchChunks<kIntoL2>();
  }

 private:
  static constexpr int kShift = 16;  // bits of a unit of work's fractions
  static constexpr Int64 kNever = -(Int64{1} << 62);

  XQA_INLINE void fetchLines() {
    do {
      const Int64 line = bursts_ & 1;
      for (int stream = 0; stream < kLineStreams; ++stream) {
        __builtin_prefetch(reinterpret_cast<const char*>(next_[stream * length_]) + line * kCacheLine, 0, kIntoL1);
      }
      next_ += line;
    } while (payForBurst());
  }

  template <int kLocality>
  XQA_INLINE void fetchChunks() {
    do {
      const char* first = reinterpret_cast<const char*>(*next_);
      for (int line = 0; line < kLongChunk; line += kCacheLine) __builtin_prefetch(first + line, 0, kLocality);
      next_ += next_ + length_ < end_ ? length_ : 1 - (kStreams - 1) * length_;
    } while (payForBurst());
  }

  // Says whether another is due.
  XQA_INLINE bool payForBurst() {
    credit_ = --bursts_ == 0 ? kNever : credit_ - price_;
    asm("" : "+m"(*this));  // in registers it would displace the products' addresses
    return credit_ >= 0;
  }

  const uintptr_t *next_, *end_;
  Int64 length_;          // of a stream
  Int64 bursts_;          // that are left
  Int64 price_, credit_;  // the work for which a burst is fetched, and how much more than that has been done
  Burst burst_;
};

// Fetches a tile at task.headsPerFetch heads, from number `head` on, during so much work on so many lanes. With
// no lanes, long chunks are not fetched into the L1 cache.
Prefetcher prefetcherFor(const Problem& problem, const Task& task, const Tile& tile, int head, Int64 work, int lanes,
                         Scratch& scratch);

// Starts on what no earlier arithmetic could fetch.
void fetchFirstTile(const Problem& problem, const Task& task, const Tile& tile, Scratch& scratch);

}  // namespace xqa::detail::cpu

// Fetching the next tile from memory during the current one's arithmetic.
#pragma once

#include <cstdint>

#include "cpu/kernel/tile.h"

namespace xqa::detail::cpu {

// Walks a list of chunks at a steady pace. The pace matters: a core drops the prefetches that come in a burst.
// Loops work on a copy, which stays in registers.
class Prefetcher {
 public:
  // Spreads the chunks over exactly `steps` calls of `step`, at most one to a call.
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

// The chunks of memory that hold a tile, in the order of their addresses.
class ChunkList {
 public:
  XQA_INLINE explicit ChunkList(Scratch& scratch) : chunks_(scratch.chunks) {}

  XQA_INLINE void add(const Tile& tile, const CacheTensor& tensor, int firstHead, int heads, int vectorBytes) {
    const bool headsInner = heads > 1 && tensor.headStride < tensor.slotStride;
    for (int index = 0; index < tile.runCount; ++index) {
      const Run run = tile.runs[index];
      if (run.row < 0) continue;
      const Axis headAxis{heads, tensor.headStride}, slotAxis{run.count, tensor.slotStride};
      const Axis inner = headsInner ? headAxis : slotAxis, outer = headsInner ? slotAxis : headAxis;
      const auto first = reinterpret_cast<uintptr_t>(tensor.address(run.row, firstHead, run.slot));
      if (inner.stride == vectorBytes && outer.stride == inner.count * vectorBytes) {
        addRange(first, outer.count * outer.stride);
        continue;
      }
      for (int i = 0; i < outer.count; ++i) {
        if (inner.stride == vectorBytes) {
          addRange(first + i * outer.stride, inner.count * vectorBytes);
        } else {
          for (int j = 0; j < inner.count; ++j) addRange(first + i * outer.stride + j * inner.stride, vectorBytes);
        }
      }
    }
  }

  XQA_INLINE Prefetcher spreadOver(int steps) const { return {chunks_, count_, steps}; }

 private:
  static constexpr int kPageBytes = 4096;

  struct Axis {
    int count;
    Int64 stride;
  };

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

// Where a tile's tokens are stored.
#pragma once

#include "cpu/kernel/mask.h"

namespace xqa::detail::cpu {

// Successive tokens in neighbouring slots of one row of the cache.
struct Run {
  int token;  // the first, or kNoToken for one place that must not be read
  int count;
  int row, slot;
};

struct Tile {
  int first;  // the task's number for its first place
  int count, paddedCount;
  int runCount;
  int firstToken;  // if the others follow it one by one, or else kNoToken
  bool readsAny;
  bool allSeen;   // by every row, padding included, but for the mask
  bool isMasked;  // the mask hides or biases some of it
  Run runs[kTileTokens];

  // Takes the first of the task's places number [begin, end), after any tiles that the mask hides.
  void locateTokens(const Problem& problem, const Task& task, const MaskRows& mask, int begin, int end);

  // Calls `function(index in the tile, first token, count)` for ranges that hold every token that is read.
  template <typename Function>
  XQA_INLINE void forEachRange(const Function& function) const {
    if (firstToken != kNoToken) return function(0, firstToken, count);
    for (int run = 0, index = 0; run < runCount; index += runs[run++].count) {
      if (runs[run].token != kNoToken) function(index, runs[run].token, runs[run].count);
    }
  }

  // Gives each token's place in a CacheTensor or its TokenScales, and may overrun by kBlockTokens. Padding and tokens
  // that must not be read get zeros, since a weight of 0 would not cancel a NaN.
  template <typename Tensor>
  XQA_INLINE void address(const Tensor& tensor, int head, const char** addresses) const {
    const char* const base = tensor.address(0, head, 0);
    const intptr_t rowStride = tensor.rowStride, stride = tensor.slotStride;
    using Four = intptr_t __attribute__((vector_size(4 * sizeof(intptr_t))));
    const Four steps{0, stride, 2 * stride, 3 * stride};
    for (const Run *run = runs, *end = runs + runCount; run < end; addresses += run++->count) {
      const char* address = run->token == kNoToken ? zeros() : base + run->row * rowStride + run->slot * stride;
      const auto first = reinterpret_cast<intptr_t>(address);
      int done = 0;
      do {
        const Four four = steps + (first + done * stride);
        __builtin_memcpy(static_cast<void*>(addresses + done), &four, sizeof four);
      } while ((done += 4) < run->count);
    }
    for (int token = 0; token < kBlockTokens; ++token) addresses[token] = zeros();
  }

  static XQA_INLINE const char* zeros() {
    alignas(kCacheLine) static constexpr char kZeros[kMaxHeadDim * sizeof(float)] = {};
    return kZeros;
  }

 private:
  void locateListed(const Problem& problem, const Task& task);
};

}  // namespace xqa::detail::cpu

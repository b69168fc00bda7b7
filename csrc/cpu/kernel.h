// The seam between code built for any CPU and the kernels in kernel/, each built for one instruction set.
//
// The linker keeps one copy of an inline function, whichever flags it was built with. So everything that kernel/
// calls is either XQA_INLINE or a template of its instruction set, and it calls nothing from the C++ library.
#pragma once

#include <cstdint>

#include "common/visibility.h"

namespace xqa::detail::cpu {

constexpr int kCacheLine = 64;
constexpr int kTileTokens = 64;  // the most tokens between two updates of the softmax
constexpr int kBlockTokens = 8;  // the products take tokens in multiples of this
constexpr int kQuad = 4;         // rows that share a vector
constexpr int kMaxRowsPerHead = 64;
constexpr int kMaxRows = 128;        // of all of a task's heads
constexpr int kChannelStep = 32;     // rows in scratch memory are padded to a multiple of this
constexpr int kStagedChannels = 64;  // of values widened at once: few enough for a tile of them to stay in L1
constexpr int kChunkBytes = 256;     // the unit of prefetching
constexpr int kMaxChunks = 4096, kMaxPages = 768;

// Some query rows of one request, and the neighbouring KV heads that they attend to.
// A KV head's row `r` is query token `r / group` and head `r % group` of its group.
struct Task {
  Request request;
  Reach reach;
  int firstHead, heads;
  Int64 firstRow;
  int rows;
  int tileTokens;
  int headsPerFetch;  // all of them where a token's heads lie side by side, or else one

  XQA_INLINE int paddedRows() const { return roundUp(rows, kQuad); }
  XQA_INLINE int sinkTokens() const { return reach.sinkEnd - reach.sinkBegin; }
  // The reachable tokens are numbered without the gap behind the window.
  XQA_INLINE int tokens() const { return sinkTokens() + reach.end - reach.begin; }
  XQA_INLINE int token(int index) const {
    return index < sinkTokens() ? reach.sinkBegin + index : reach.begin + index - sinkTokens();
  }
};

// Attention over part of a task's tokens, not yet normalised. Each array is [heads, paddedRows, ...].
struct Partial {
  float* max;  // finite even if the row saw nothing
  float* sum;
  float* out;
};

// One thread's memory. A call touches only what its shapes need.
struct alignas(kCacheLine) Scratch {
  float queries[kMaxRows * kMaxHeadDim];  // [heads, paddedRows, padded dim], zero-padded: the kernel's input
  float packedQueries[kMaxRows * kMaxHeadDim];
  float scores[kMaxRowsPerHead * kTileTokens];
  float weights[kMaxRowsPerHead * kTileTokens];
  int visible[kMaxRowsPerHead * kTileTokens];
  float staged[greater(kBlockTokens * kMaxHeadDim, kTileTokens* kStagedChannels)];
  uintptr_t chunks[kMaxChunks], pages[kMaxPages];
};

// Attends to the task's tokens number [begin, end).
using AttendFunction = void (*)(const Problem&, const Task&, int begin, int end, Scratch&, const Partial&);

struct Kernels {
  AttendFunction attend;
  // Between float32 and a strided row of any element type. Narrowing rounds to nearest even; to 8 bits it saturates.
  void (*readRow)(const char* from, Int64 stride, Element type, int count, float* to);
  void (*writeRow)(const float* from, int count, Element type, char* to, Int64 stride);
};

extern const Kernels kPortableKernels, kAvx2Kernels, kAvx512Kernels, kAvx512BFloat16Kernels;

}  // namespace xqa::detail::cpu

// The seam between code built for any CPU and the kernels in kernel/, each built for one instruction set.
//
// The linker keeps one copy of an inline function, whichever flags it was built with. So everything that kernel/
// calls is either XQA_INLINE or a template of its instruction set, and it calls nothing from the C++ library.
#pragma once

#include <cstdint>

#include "common/tokens.h"

namespace xqa::detail::cpu {

constexpr int kCacheLine = 64;
constexpr int kTileTokens = 64;  // the most tokens between two updates of the softmax
constexpr int kBlockTokens = 8;  // the products take tokens in multiples of this
constexpr int kQuad = 4;         // rows that share a vector
constexpr int kMaxRowsPerHead = 64;
constexpr int kMaxRows = 256;     // of all of a task's heads
constexpr int kChannelStep = 64;  // the most channels widened at once: rows in scratch memory are padded to it
constexpr int kScaleStep = 16;    // groups of channels are multiples of this
constexpr int kRowFloats = 128 * kMaxHeadDim;  // the most that a task's queries fill, and its results
constexpr int kMaxChunks = 4608;               // of a few lines, fetched ahead at once
static_assert(kMaxRowsPerHead * (kMaxHeadDim + kMaxValueDim) <= kRowFloats);

XQA_INLINE constexpr int padded(int dim) { return roundUp(dim, kChannelStep); }

// A row of queries in scratch memory holds q and then, if there is one, qv.
XQA_INLINE int queryStride(const Problem& problem) {
  return padded(problem.dim) + (problem.qv.data != nullptr ? padded(problem.valueDim) : 0);
}

// Rows of results that lay a whole number of kilobytes apart would compete for a few sets of the L1 cache.
XQA_INLINE int outStride(const Problem& problem) {
  const int floats = padded(problem.valueDim);
  return floats % 256 == 0 ? floats + kCacheLine / 4 : floats;
}

// A token scale for the whole vector, or for long groups, multiplies scores and weights instead of every channel.
XQA_INLINE bool scalesEachChannel(const CacheTensor& tensor, int dim) {
  const int group = tensor.tokenScales.group;
  return group != dim && group % kChannelStep != 0;
}

XQA_INLINE bool givesScores(const Problem& problem) { return problem.scoring != Scoring::kNone; }
XQA_INLINE bool readsValues(const Problem& problem) { return !givesScores(problem) || problem.qv.data != nullptr; }
XQA_INLINE float unseenScore(const Problem& problem) {
  return problem.scoring == Scoring::kIndex ? -__builtin_inff() : 0;
}

// One query token's head, which is the same member of the group for each of a task's KV heads.
struct Row {
  Request request;
  int query, member;

  XQA_INLINE char* in(const TokenTensor& tensor, int head) const {
    return tensor.address(request.index, request.firstQuery + query, head);
  }
};

enum class Fetching : uint8_t { kNone, kByLines, kByChunks };  // see Prefetcher

// Some rows, and the tokens of neighbouring KV heads that they attend to.
struct Task {
  Request request;  // whose tokens they are
  TokenSet tokens;
  int firstHead, heads;
  int rows;
  int tileTokens;
  float hidingBias = -__builtin_inff();  // this and any lower one give a token no weight
  Fetching fetching;
  int headsPerFetch;  // all of them where a token's heads lie side by side, or else one

  XQA_INLINE int paddedRows() const { return roundUp(rows, kQuad); }
  XQA_INLINE int quads() const { return ceilDiv(rows, kQuad); }
};

// Attention over part of a task's tokens, not yet normalised. Each array is [heads, paddedRows, ...].
struct Partial {
  float* max;  // finite even if the row saw nothing
  float* sum;
  float* out;
};

struct Stretch;
struct Scores;
class Prefetcher;

// A product for INT8 keys that a path may add.
struct IntegerKeys {
  int mostQuads;
  float (*packQuery)(const float* query, int member, int dim, float* quad);
  void (*score)(const Stretch&, const float* quad, const Scores&, Prefetcher&);
};

// One thread's memory. A call touches only what its shapes need.
struct alignas(kCacheLine) Scratch {
  // The kernel's input. The queries are [heads, paddedRows, queryStride], with zeros past their dims, and include the
  // factors of a cache that has one for each channel.
  float queries[kRowFloats];
  Row rows[kMaxRowsPerHead];
  const IntegerKeys* integerKeys;  // if the call may use them

  alignas(kCacheLine) float packedQueries[kRowFloats];
  float integerQueries[kRowFloats / 2 + kMaxRows / kQuad * kCacheLine / sizeof(float)];
  float scores[kMaxRowsPerHead * kTileTokens];
  float weights[kMaxRowsPerHead * kTileTokens];
  int visible[kMaxRowsPerHead * kTileTokens];
  float biases[kMaxRowsPerHead * kTileTokens];
  float staged[kTileTokens * kMaxHeadDim / 2];                    // at most a tile's keys in bfloat16
  float channelScales[2][kTileTokens][kMaxHeadDim / kScaleStep];  // of keys, and of values
  float raggedEnds[kTileTokens][kChannelStep];
  uintptr_t chunks[kMaxChunks + 3];
};

// Attends to the task's tokens number [begin, end). The result lacks the values' factor.
// A call for scores writes those of the tokens that it reads instead, and leaves the Partial alone.
using AttendFunction = void (*)(const Problem&, const Task&, int begin, int end, Scratch&, const Partial&);

struct Kernels {
  AttendFunction attend;
  // Between float32 and a row of any format, whose units lie `stride` bytes apart.
  void (*readRow)(const char* from, Int64 stride, Element type, int count, float* to);
  void (*writeRow)(const float* from, float factor, int count, Element type, char* to, Int64 stride);
};

extern const Kernels kPortableKernels, kAvx2Kernels, kAvx512Kernels, kAvx512BFloat16Kernels, kAmxKernels;
extern const Kernels kNeonKernels, kNeonBFloat16Kernels;
extern const IntegerKeys kAvx2Keys, kVnniKeys, kNeonDotKeys, kNeonMatrixKeys;

}  // namespace xqa::detail::cpu

#pragma once

#include <cstddef>
#include <functional>
#include <optional>

#include "xqa/kv_cache.h"
#include "xqa/tensor.h"

namespace xqa {

enum class XQAKernelType { kAMPERE_WARP_SPECIALIZED, kHOPPER_WARP_SPECIALIZED };

// One call. The fields mean what the Python arguments of the same names mean.
// With `k` the new tokens are appended first; without `q` the call only appends.
struct XQAParams {
  TensorView q;    // [batch, heads, dim], [batch, q_len, heads, dim], or [tokens, heads, dim] with cuSeqlensQ
  TensorView out;  // like q, with the values' dim; may be kFloat32 or kFloat8E4M3
  TensorView lse;  // optional: float32, like q without its last dimension

  TensorView seqLens;  // tokens per request, including this call's
  TensorView seqStarts;
  TensorView cuSeqlensQ;
  std::optional<int64_t> maxQLen;
  TensorView draftMask;

  std::optional<double> scale;
  std::optional<int64_t> window;
  int64_t sinkTokens = 0;
  std::optional<double> softcap;
  TensorView sinks;
  TensorView alibiSlopes;

  TensorView k, v;
  TensorView slots;  // in place of seqLens, in a call that only appends
  TensorView ropeCos, ropeSin;
  bool ropeInterleaved = false;

  bool batchInvariant = false;
  bool check = false;  // on a GPU, synchronise and throw for out-of-range lengths and block ids

  int numThreads = 0;  // for the CPU implementation; 0 means every core

  // Optional source of GPU scratch, called at most once. The memory may be dirty, must be 16-byte aligned and must
  // last until the work queued on the call's stream is done. The default is the driver's stream-ordered allocator.
  std::function<void*(size_t bytes)> allocateWorkspace;

  std::optional<XQAKernelType> kernelType;  // of the CUDA kernels; by default the best for the device

  TensorView qv;  // like q, with the values' dim
  bool causal = true;
  std::optional<int64_t> chunk;
  TensorView tokenIndices;  // for each query token [n], or [kv_heads, n]
  int64_t sharedPrefix = 0;
  TensorView ropePositions;  // one for each new token
  KVScale outScale;          // one value

  TensorView mask;  // like q, with the request's tokens for channels; any other axis may be 1
  std::optional<int64_t> lookahead;

  // With `scores` the call fills that in place of `out`: as index_scores with `headWeights`, and else as
  // attention_scores, for which it reads `lse`.
  TensorView scores;       // float32 [..., kv_heads, the tokens that one request can hold]
  TensorView headWeights;  // like q without its last dimension

  bool flashLse = false;  // `lse` has its last two axes swapped, and +inf in place of -inf
};

}  // namespace xqa

// A validated call as plain data: the one description that host code, CPU kernels and GPU kernels all read.
// Strides are in bytes; absent arrays are null.
#pragma once

#include "common/format.h"

namespace xqa::detail {

// Lengths, positions and windows stay at or below this, so the sum of two fits an int.
constexpr int kMaxTokens = (1 << 30) - 1;
constexpr int kMaxHeadDim = 576;
constexpr int kMaxValueDim = 512;
constexpr int kScaleGroupStep = 16;  // a group of token scales is a whole vector, or a multiple of so many channels

// An index as it is stored. A GPU waits for a load where it is first used, so loading is apart from `saturated`.
struct StoredIndex {
  int low, high;
  bool isInt64;

  XQA_INLINE int saturated() const { return !isInt64 || high == low >> 31 ? low : high >> 31 ^ 0x7fffffff; }
};

// int32 or int64 values in one or two dimensions.
struct IndexArray {
  const char* data;
  Int64 rowStride, stride;
  bool isInt64;
  int absent = 0;  // what `loadIfAny` gives without data

  XQA_INLINE Int64 at(Int64 row, Int64 index) const {
    const char* address = data + row * rowStride + index * stride;
    return isInt64 ? *reinterpret_cast<const Int64*>(address) : *reinterpret_cast<const int*>(address);
  }
  XQA_INLINE Int64 at(Int64 index) const { return at(0, index); }

  XQA_INLINE StoredIndex load(unsigned row, unsigned index) const {
    const int* words = reinterpret_cast<const int*>(data + row * rowStride + index * stride);
    return {words[0], isInt64 ? words[1] : 0, isInt64};
  }
  XQA_INLINE StoredIndex load(unsigned index) const { return load(0, index); }
  XQA_INLINE StoredIndex loadIfAny(unsigned index) const {
    return data != nullptr ? load(index) : StoredIndex{absent, 0, false};
  }
};

// float32, float16 or bfloat16 values in one or two dimensions.
struct FloatArray {
  const char* data;
  Int64 rowStride, stride;
  Element type;

  XQA_INLINE const char* address(Int64 row, Int64 index) const { return data + row * rowStride + index * stride; }
};

// One vector per new token and head: q, out, lse, and the k and v to append.
// Packed tokens have a requestStride of 0 and count `token` from the start of the batch.
struct TokenTensor {
  char* data;
  Int64 requestStride, tokenStride, headStride, channelStride;

  XQA_INLINE char* address(Int64 request, Int64 token, Int64 head) const {
    return data + request * requestStride + token * tokenStride + head * headStride;
  }
};

// A list of tokens for each new token, or for each of its KV heads. Indexed like a TokenTensor.
struct TokenLists {
  bool present;  // the lists may be empty, and `data` null
  bool isInt64;
  int length;
  const char* data;
  Int64 requestStride, tokenStride, headStride, stride;  // a headStride of 0 if the heads share a list

  XQA_INLINE IndexArray of(Int64 request, Int64 token, Int64 kvHead) const {
    return {data + request * requestStride + token * tokenStride + kvHead * headStride, 0, stride, isInt64};
  }
};

// A number, or in its place float32 values that are read at launch: one, one per KV head, or one per channel of each.
struct Scale {
  const char* data;
  Int64 headStride, channelStride;  // 0 where they share one
  float value;

  XQA_INLINE bool hasChannels() const { return channelStride != 0; }
  XQA_INLINE float of(int head = 0, int channel = 0) const {
    return data != nullptr ? *reinterpret_cast<const float*>(data + head * headStride + channel * channelStride)
                           : value;
  }
};

// A scale for each group of a cached vector's channels: float32, E4M3 or E8M0.
struct TokenScales {
  char* data;
  Int64 rowStride, headStride, slotStride, groupStride;
  Element type;
  int group;  // its channels: the whole vector, or a multiple of 16 that divides it. 0 without token scales.

  XQA_INLINE char* address(Int64 row, Int64 head, Int64 slot) const {
    return data + row * rowStride + head * headStride + slot * slotStride;
  }
};

// The cached keys or values. Channels are contiguous; the alignment may be as low as one element's.
// Real value = stored x token scale x factor. Only a narrow type has token scales.
struct CacheTensor {
  char* data;
  Int64 rowStride, headStride, slotStride;
  Element type;
  Scale factor;
  TokenScales tokenScales;

  XQA_INLINE char* address(Int64 row, Int64 head, Int64 slot) const {
    return data + row * rowStride + head * headStride + slot * slotStride;
  }
};

// How a token finds its row of the cache.
enum class Addressing : int {
  kLinear,    // the request's own row
  kIndirect,  // table[request, slot]
  kPaged,     // table[request, token / slotsPerRow]
};

struct Cache {
  CacheTensor k, v;
  IndexArray table;
  Addressing addressing;
  int rows, slotsPerRow;
  int capacity;       // slots that one request can address, capped at kMaxTokens
  int cyclicFrom;     // -1 unless the buffer is cyclic
  Divisor lap;        // the slots of a row, from `cyclicFrom` on
  int sharedPrefix;   // every request reads its first so many tokens from request 0; at most `cyclicFrom`, if cyclic
  bool valuesInKeys;  // v is the leading channels of k, with the same type and token scales, as in latent attention
};

struct DraftMask {
  const char* data;  // one byte each
  Int64 requestStride, queryStride, keyStride;

  XQA_INLINE bool at(Int64 request, Int64 query, Int64 key) const {
    return data[request * requestStride + query * queryStride + key * keyStride] != 0;
  }
};

// An entry for each new token, query head and token of its request. A stride is 0 where they share one.
struct Mask {
  enum class Kind : int { kNone, kBool, kBias };

  Kind kind;
  Element biasType;
  TokenTensor rows;         // its channels are the request's tokens
  int length = kMaxTokens;  // of a row; no request without a fault is longer

  XQA_INLINE bool isPresent() const { return kind != Kind::kNone; }
};

// What a call gives in place of attention's output: for each cached token, a sum over a KV head's query heads.
enum class Scoring : int {
  kNone,
  kIndex,      // of headWeights x ReLU(logit); -inf where the query does not see the token
  kAttention,  // of exp(logit - lse); 0 where it does not. `lse` is read.
};

struct Rope {
  FloatArray cos, sin;  // [positions, pairs]
  int positions;
  int pairs;  // the first 2 * pairs channels turn; 0 without RoPE
  bool interleaved;
};

struct Problem {
  bool attends, appends;
  Element type;     // of q, qv, newK and newV
  Element outType;  // `type`, float32 or E4M3
  int batch;
  int tokens;   // new tokens in the whole batch
  int maxQLen;  // every request's count, unless cuSeqlensQ is given
  int heads, kvHeads, group;
  Divisor byGroup;
  int dim, valueDim;  // in channels, however many a byte holds

  TokenTensor q, out, lse;
  TokenTensor qv;          // with the values' dim: logits are q.k + qv.v, of real values
  Scale outScale;          // `out` holds the result over this
  TokenTensor newK, newV;  // newV is absent if cache.valuesInKeys
  Cache cache;

  IndexArray seqLens, seqStarts, cuSeqlensQ;
  IndexArray slots, ropePositions;  // [request, token], indexed like a TokenTensor
  TokenLists tokenLists;
  DraftMask draftMask;
  Rope rope;

  float scale;
  float softcap;  // 0 for none
  int window;     // kMaxTokens for none
  int sinkTokens;
  int chunk;               // 0 for none
  bool seesLaterTokens;    // causal=False
  FloatArray sinks;        // [heads]
  FloatArray alibiSlopes;  // [request, head]; a rowStride of 0 if the requests share them
  bool batchInvariant;

  int lookahead;  // how many later positions a query sees: 0 unless `seesLaterTokens`
  Mask mask;

  Scoring scoring;     // unless it is kNone, the call has no `out`, appends nothing and reads values only for `qv`
  TokenTensor scores;  // float32; its heads are the KV heads, and its channels all `cache.capacity` tokens
  TokenTensor headWeights;
  Element headWeightType;

  bool flashLse;
  XQA_INLINE float storedLse(float value) const { return flashLse && value < -0x1.fffffeP127F ? -value : value; }
};

}  // namespace xqa::detail

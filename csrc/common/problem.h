// A validated call as plain data: the one description that host code, CPU kernels and GPU kernels all read.
// NVRTC compiles this folder too, so it includes no system header. Strides are in bytes; absent arrays are null.
#pragma once

#ifdef __CUDACC_RTC__
#define XQA_INLINE __device__ __forceinline__
#define XQA_ROLLED _Pragma("unroll 1")  // for rare loops, which unrolled would only slow the compiler
#else
// Always inlined, so that no copy built for one instruction set is linked into code for another.
#define XQA_INLINE inline __attribute__((always_inline))
#define XQA_ROLLED
#endif

namespace xqa::detail {

using Int64 = long long;

// Lengths, positions and windows stay at or below this, so the sum of two fits an int.
constexpr int kMaxTokens = (1 << 30) - 1;
constexpr int kMaxHeadDim = 576;
constexpr int kMaxValueDim = 512;

enum class Element : int { kFloat32, kFloat16, kBFloat16, kFloat8E4M3, kInt8 };

XQA_INLINE constexpr int bytesOf(Element type) {
  return type == Element::kFloat32 ? 4 : type == Element::kFloat16 || type == Element::kBFloat16 ? 2 : 1;
}

template <typename T>
XQA_INLINE constexpr T lesser(T a, T b) {
  return b < a ? b : a;
}

template <typename T>
XQA_INLINE constexpr T greater(T a, T b) {
  return a < b ? b : a;
}

template <typename T>
XQA_INLINE constexpr T clamped(T value, T low, T high) {
  return lesser(greater(value, low), high);
}

template <typename T>
XQA_INLINE constexpr T ceilDiv(T a, T b) {
  return (a + b - 1) / b;
}

template <typename T>
XQA_INLINE constexpr T roundUp(T a, T b) {
  return ceilDiv(a, b) * b;
}

// int32 or int64 values in one or two dimensions.
struct IndexArray {
  const char* data;
  Int64 rowStride, stride;
  bool isInt64;

  XQA_INLINE Int64 at(Int64 row, Int64 index) const {
    const char* address = data + row * rowStride + index * stride;
    return isInt64 ? *reinterpret_cast<const Int64*>(address) : *reinterpret_cast<const int*>(address);
  }
  XQA_INLINE Int64 at(Int64 index) const { return at(0, index); }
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

// The cached keys or values. Channels are contiguous; the alignment may be as low as one element's.
struct CacheTensor {
  char* data;
  Int64 rowStride, headStride, slotStride;
  const char* scales;  // float32 per KV head, in place of `scale`
  Int64 scaleStride;   // 0 if the heads share one
  float scale;

  XQA_INLINE char* address(Int64 row, Int64 head, Int64 slot) const {
    return data + row * rowStride + head * headStride + slot * slotStride;
  }
  XQA_INLINE float scaleOf(int head) const {
    return scales != nullptr ? *reinterpret_cast<const float*>(scales + head * scaleStride) : scale;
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
  Element type;
  int rows, slotsPerRow;
  int capacity;       // slots that one request can address, capped at kMaxTokens
  int cyclicFrom;     // -1 unless the buffer is cyclic
  bool valuesInKeys;  // v is the leading channels of k, as in latent attention
};

struct DraftMask {
  const char* data;  // one byte each
  Int64 requestStride, queryStride, keyStride;

  XQA_INLINE bool at(Int64 request, Int64 query, Int64 key) const {
    return data[request * requestStride + query * queryStride + key * keyStride] != 0;
  }
};

struct Rope {
  FloatArray cos, sin;  // [positions, pairs]
  int positions;
  int pairs;  // the first 2 * pairs channels turn; 0 without RoPE
  bool interleaved;
};

struct Problem {
  bool attends, appends;
  Element type;  // of q, out, newK and newV
  int batch;
  int tokens;   // new tokens in the whole batch
  int maxQLen;  // every request's count, unless cuSeqlensQ is given
  int heads, kvHeads, group;
  int dim, valueDim;

  TokenTensor q, out, lse;
  TokenTensor newK, newV;  // newV is absent if cache.valuesInKeys
  Cache cache;

  IndexArray seqLens, seqStarts, cuSeqlensQ;
  IndexArray slots;  // [request, token], indexed like a TokenTensor
  DraftMask draftMask;
  Rope rope;

  float scale;
  float softcap;  // 0 for none
  int window;     // kMaxTokens for none
  int sinkTokens;
  FloatArray sinks, alibiSlopes;  // [heads]
  bool batchInvariant;
};

}  // namespace xqa::detail

// What all code shares, on the host and on the device. NVRTC compiles this folder too, so it includes no system header.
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

template <typename To, typename From>
XQA_INLINE To bitCast(From from) {
  return __builtin_bit_cast(To, from);
}

}  // namespace xqa::detail

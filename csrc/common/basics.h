// What all code shares, on the host and on the device. NVRTC compiles this folder too, so it includes no system header.
#pragma once

#ifdef __CUDACC_RTC__
#define XQA_INLINE __device__ __forceinline__
#define XQA_ROLLED _Pragma("unroll 1")  // for rare loops, which unrolled would only slow the compiler
#define XQA_COPY memcpy
#else
// Always inlined, so that no copy built for one instruction set is linked into code for another.
#define XQA_INLINE inline __attribute__((always_inline))
#define XQA_ROLLED
#define XQA_COPY __builtin_memcpy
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

// Divides a number below 2^31 by a multiplication, since a GPU's division takes twenty instructions.
struct Divisor {
  unsigned value, multiplier, shift;

  XQA_INLINE static constexpr Divisor of(unsigned value) {
    unsigned shift = 31;
    while (1ULL << (shift - 31) < value) ++shift;
    return {value, static_cast<unsigned>(ceilDiv<unsigned long long>(1ULL << shift, greater(value, 1U))), shift};
  }

  XQA_INLINE constexpr unsigned into(unsigned number) const {
    return static_cast<unsigned>(1ULL * number * multiplier >> shift);
  }
};

template <typename To, typename From>
XQA_INLINE To bitCast(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  XQA_COPY(&to, &from, sizeof to);
  return to;
}

}  // namespace xqa::detail

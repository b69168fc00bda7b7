// Conversions between float32 and the 16-bit and 8-bit formats.
#pragma once

#include "common/problem.h"

namespace xqa::detail {

constexpr float kLog2E = 1.4426950408889634f;
constexpr float kLn2 = 0.6931471805599453f;

XQA_INLINE float infinity() { return __uint_as_float(0x7f800000u); }
XQA_INLINE float notANumber() { return __uint_as_float(0x7fffffffu); }

XQA_INLINE unsigned packPair(Element type, float low, float high) {
  unsigned pair;
  if (type == Element::kFloat16) {
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  } else {
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  }
  return pair;
}

XQA_INLINE float lowBFloat16(unsigned pair) { return __uint_as_float(pair << 16); }
XQA_INLINE float highBFloat16(unsigned pair) { return __uint_as_float(pair & 0xffff0000u); }

XQA_INLINE float loadFloat(Element type, const char* address) {
  if (type == Element::kFloat32) return *reinterpret_cast<const float*>(address);
  const unsigned short bits = *reinterpret_cast<const unsigned short*>(address);
  float asFloat16;
  asm("cvt.f32.f16 %0, %1;" : "=f"(asFloat16) : "h"(bits));
  return type == Element::kFloat16 ? asFloat16 : lowBFloat16(bits);
}

XQA_INLINE float loadFloat(const FloatArray& array, Int64 row, Int64 index) {
  return loadFloat(array.type, array.address(row, index));
}

// Rounds to nearest even and saturates. In software, since the instruction starts at sm_89.
XQA_INLINE unsigned toFloat8E4M3(float x) {
  if (x != x) return 0x7f;
  const unsigned sign = __float_as_uint(x) >> 31 << 7;
  const float magnitude = fminf(fabsf(x), 448);
  if (magnitude < 0x1p-6f) return sign | __float2int_rn(magnitude * 0x1p9f);
  const unsigned bits = __float_as_uint(magnitude);
  const unsigned rounded = (bits + 0x7ffff + (bits >> 20 & 1)) >> 20;
  return sign | (rounded - ((127 - 7) << 3));
}

XQA_INLINE void storeFloat(Element type, char* address, float x) {
  if (type == Element::kFloat32) {
    *reinterpret_cast<float*>(address) = x;
  } else if (type == Element::kFloat8E4M3) {
    *address = static_cast<char>(toFloat8E4M3(x));
  } else if (type == Element::kInt8) {
    *address = static_cast<char>(clamped(__float2int_rn(x), -127, 127));
  } else {
    *reinterpret_cast<unsigned short*>(address) = static_cast<unsigned short>(packPair(type, x, x));
  }
}

// Four 8-bit values as two float16 pairs; both formats fit float16 exactly. The pairs are bytes (0, 1) and (2, 3),
// or with `kAlternate` (0, 2) and (1, 3).
struct Widened {
  unsigned first, second;
};

// What a widened value must be multiplied by to give the stored one.
XQA_INLINE constexpr float widenedScale(Element type) {
  return type == Element::kFloat8E4M3 && __CUDA_ARCH__ < 890 ? 0x1p8f : 1;
}

template <bool kAlternate>
XQA_INLINE Widened widenFloat8E4M3(unsigned bytes) {
  Widened pairs;
#if __CUDA_ARCH__ >= 890
  asm("{ .reg .b16 low, high; mov.b32 {low, high}, %2; cvt.rn.f16x2.e4m3x2 %0, low; cvt.rn.f16x2.e4m3x2 %1, high; }"
      : "=r"(pairs.first), "=r"(pairs.second)
      : "r"(kAlternate ? __byte_perm(bytes, 0, 0x3120) : bytes));
  return pairs;
#else
  // Sign-extended and shifted, the fields fall on float16's, subnormals included. The difference in exponent bias is
  // left to widenedScale.
  asm("prmt.b32 %0, %1, 0, %2;" : "=r"(pairs.first) : "r"(bytes), "n"(kAlternate ? 0xa280 : 0x9180));
  asm("prmt.b32 %0, %1, 0, %2;" : "=r"(pairs.second) : "r"(bytes), "n"(kAlternate ? 0xb391 : 0xb3a2));
  return {pairs.first << 7 & 0xbf80bf80u, pairs.second << 7 & 0xbf80bf80u};
#endif
}

template <bool kAlternate>
XQA_INLINE Widened widenInt8(unsigned bytes) {
  // The float16 0x64nn is 1024 + nn, and flipping the sign bit adds 128.
  const unsigned biased = bytes ^ 0x80808080u;
  Widened pairs{__byte_perm(biased, 0x64, kAlternate ? 0x4240 : 0x4140),
                __byte_perm(biased, 0x64, kAlternate ? 0x4341 : 0x4342)};
  asm("sub.f16x2 %0, %0, %1;" : "+r"(pairs.first) : "r"(0x64806480u));
  asm("sub.f16x2 %0, %0, %1;" : "+r"(pairs.second) : "r"(0x64806480u));
  return pairs;
}

}  // namespace xqa::detail

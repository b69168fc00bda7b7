// The GPU's own conversions for 16-bit floats, where csrc/common/format.h would take many instructions.
#pragma once

#include "common/problem.h"

namespace xqa::detail {

constexpr float kLog2E = 1.4426950408889634f;
constexpr float kLn2 = 0.6931471805599453f;

XQA_INLINE float infinity() { return __uint_as_float(kInfinityBits); }
XQA_INLINE float notANumber() { return __uint_as_float(kNaNBits); }
XQA_INLINE float powerOfTwo(int exponent) { return __uint_as_float((127 + exponent) << 23); }

// A bias may be as low as the lowest float, which has no float in base 2. So from where neighbouring floats are too far
// apart to share any weight, a logit is only shifted.
constexpr float kLargestShift = 1 << 26;
XQA_INLINE float biasedToBase2(float x) { return x + fminf(fmaxf(x * (kLog2E - 1), -kLargestShift), kLargestShift); }
XQA_INLINE float biasedFromBase2(float x) { return x - fminf(fmaxf(x * (1 - kLn2), -kLargestShift), kLargestShift); }

XQA_INLINE float maxOrNaN(float a, float b) {
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}

// `type` is float16 or bfloat16.
XQA_INLINE unsigned packPair(Element type, float low, float high) {
  unsigned pair;
  if (type == Element::kFloat16) {
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  } else {
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  }
  return pair;
}

XQA_INLINE unsigned multiplyFloat16Pairs(unsigned a, unsigned b) {
  asm("mul.rn.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  return a;
}

// These take float32, float16 or bfloat16. Loading is apart from widening, so that several loads can be in flight.
XQA_INLINE unsigned loadFloatCode(Element type, const char* address) {
  return type == Element::kFloat32 ? *reinterpret_cast<const unsigned*>(address)
                                   : *reinterpret_cast<const unsigned short*>(address);
}

XQA_INLINE float widenFloat(Element type, unsigned code) {
  float asFloat16;
  asm("cvt.f32.f16 %0, %1;" : "=f"(asFloat16) : "h"(static_cast<unsigned short>(code)));
  return type == Element::kFloat16 ? asFloat16 : __uint_as_float(type == Element::kFloat32 ? code : code << 16);
}

XQA_INLINE float loadFloat(const FloatArray& array, Int64 row, Int64 index) {
  return widenFloat(array.type, loadFloatCode(array.type, array.address(row, index)));
}

}  // namespace xqa::detail

#pragma once

#include <immintrin.h>

#include "cpu/kernel/readers.h"

namespace xqa::detail::cpu {

struct Avx512 {
  using Floats = float __attribute__((vector_size(64)));
  using Ints = int __attribute__((vector_size(64)));
  using Shorts = uint16_t __attribute__((vector_size(64)));
  static constexpr int kLanes = 16, kRegisters = 32;
  static constexpr bool kMultipliesByLane = false, kScalesByPowers = true;

  static XQA_INLINE Floats fma(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }
  static XQA_INLINE Floats splat(const void* address) { return _mm512_set1_ps(load<float>(address)); }
  static XQA_INLINE Floats splatSpan(const void* address) { return _mm512_broadcast_f32x4(load<__m128>(address)); }

  static XQA_INLINE Floats fractionOf(Floats x) {
    return _mm512_reduce_ps(x, _MM_FROUND_TO_NEG_INF | _MM_FROUND_NO_EXC);
  }
  static XQA_INLINE Floats scaleByPower(Floats x, Floats exponent) {
    return _mm512_maskz_scalef_ps(_mm512_cmp_ps_mask(exponent, _mm512_set1_ps(-125), _CMP_NLT_UQ), x, exponent);
  }
};

}  // namespace xqa::detail::cpu

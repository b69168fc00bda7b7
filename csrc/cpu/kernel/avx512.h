#pragma once

#include "cpu/kernel/x86.h"

namespace xqa::detail::cpu {

struct Avx512 {
  using Floats = float __attribute__((vector_size(64)));
  using Ints = int __attribute__((vector_size(64)));
  using Shorts = uint16_t __attribute__((vector_size(32)));
  static constexpr int kLanes = 16, kRegisters = 32;

  static XQA_INLINE Floats fma(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }
  static XQA_INLINE Floats splat(const void* address) { return _mm512_set1_ps(load<float>(address)); }
  static XQA_INLINE Floats splatSpan(const void* address) { return _mm512_broadcast_f32x4(load<__m128>(address)); }

  template <Element kType>
  static XQA_INLINE Floats widen(const char* from) {
    if constexpr (kType == Element::kFloat32) {
      return load<Floats>(from);
    } else if constexpr (kType == Element::kFloat16) {
      return _mm512_cvtph_ps(load<__m256i>(from));
    } else if constexpr (kType == Element::kBFloat16) {
      return _mm512_castsi512_ps(_mm512_slli_epi32(_mm512_cvtepu16_epi32(load<__m256i>(from)), 16));
    } else if constexpr (kType == Element::kInt8) {
      return _mm512_cvtepi32_ps(_mm512_cvtepi8_epi32(load<__m128i>(from)));
    } else {
      const auto extended = bitCast<Shorts>(_mm256_cvtepi8_epi16(load<__m128i>(from)));
      return _mm512_cvtph_ps(bitCast<__m256i>(float8AsFloat16(extended))) * kFloat8OverFloat16;
    }
  }
};

}  // namespace xqa::detail::cpu

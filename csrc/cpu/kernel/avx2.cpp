#include "cpu/kernel/attend.h"
#include "cpu/kernel/rows.h"
#include "cpu/kernel/x86.h"

namespace xqa::detail::cpu {
namespace {

struct Avx2 {
  using Floats = float __attribute__((vector_size(32)));
  using Ints = int __attribute__((vector_size(32)));
  using Shorts = uint16_t __attribute__((vector_size(16)));
  static constexpr int kLanes = 8, kRegisters = 16;

  static XQA_INLINE Floats fma(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }
  static XQA_INLINE Floats splat(const void* address) { return _mm256_set1_ps(load<float>(address)); }
  static XQA_INLINE Floats splatSpan(const void* address) {
    return _mm256_castpd_ps(_mm256_set1_pd(load<double>(address)));
  }

  template <Element kType>
  static XQA_INLINE Floats widen(const char* from) {
    if constexpr (kType == Element::kFloat32) {
      return load<Floats>(from);
    } else if constexpr (kType == Element::kFloat16) {
      return _mm256_cvtph_ps(load<__m128i>(from));
    } else if constexpr (kType == Element::kBFloat16) {
      return _mm256_castsi256_ps(_mm256_slli_epi32(_mm256_cvtepu16_epi32(load<__m128i>(from)), 16));
    } else if constexpr (kType == Element::kInt8) {
      return _mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(_mm_cvtsi64_si128(load<Int64>(from))));
    } else {
      const auto extended = bitCast<Shorts>(_mm_cvtepi8_epi16(_mm_cvtsi64_si128(load<Int64>(from))));
      return _mm256_cvtph_ps(bitCast<__m128i>(float8AsFloat16(extended))) * kFloat8OverFloat16;
    }
  }
};

}  // namespace

const Kernels kAvx2Kernels{attend<Float32Math<Avx2>>, readRow<Avx2>, writeRow<Avx2>};

}  // namespace xqa::detail::cpu

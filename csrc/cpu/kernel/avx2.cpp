#include <immintrin.h>

#include "cpu/kernel/attend.h"
#include "cpu/kernel/integer_keys.h"
#include "cpu/kernel/rows.h"

namespace xqa::detail::cpu {
namespace {

struct Avx2 {
  using Floats = float __attribute__((vector_size(32)));
  using Ints = int __attribute__((vector_size(32)));
  using Shorts = uint16_t __attribute__((vector_size(32)));
  static constexpr int kLanes = 8, kRegisters = 16;
  static constexpr bool kMultipliesByLane = false, kScalesByPowers = false, kWidens = true;

  static XQA_INLINE Floats fma(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }
  static XQA_INLINE Floats splat(const void* address) { return _mm256_set1_ps(load<float>(address)); }
  static XQA_INLINE Floats splatSpan(const void* address) {
    return _mm256_castpd_ps(_mm256_set1_pd(load<double>(address)));
  }

  static XQA_INLINE Shorts extendBytes(const char* from) {
    return bitCast<Shorts>(_mm256_cvtepi8_epi16(load<__m128i>(from)));
  }
  static XQA_INLINE void widenHalves(const char* from, Floats* floats) {
    floats[0] = _mm256_cvtph_ps(load<__m128i>(from));
    floats[1] = _mm256_cvtph_ps(load<__m128i>(from + 2 * kLanes));
  }
  static XQA_INLINE void widenBytes(const char* from, Floats* floats) {
    floats[0] = _mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(_mm_cvtsi64_si128(load<Int64>(from))));
    floats[1] = _mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(_mm_cvtsi64_si128(load<Int64>(from + kLanes))));
  }

  // The eight magnitudes. A code is XORed into the top bits of the one that it picks: that sets the sign, and takes
  // out the three bits that are XORed in here.
  template <Element kType>
  struct Entry {
    Ints values;
    Entry() = default;
    XQA_RARE explicit Entry(float scale) : values{} {
      for (int code = 0; code < 8; ++code) values[code] = bitCast<int>(Format<kType>::widen(code) * scale) ^ code << 28;
    }
  };

  template <Element kType, Scaling kScaling>
  struct Nibbles : TableReader<Entry<kType>, kScaling> {
    static XQA_INLINE void read(const Cursor& at, Floats* operands) {
      constexpr Ints kShifts{0, 4, 8, 12, 16, 20, 24, 28};
      const auto values = bitCast<__m256i>(Nibbles::entry(at, 0).values);
      XQA_UNROLL for (int vector = 0; vector < 2; ++vector) {
        const auto codes = bitCast<__m256i>(bitCast<Ints>(splat(at.data + 4 * vector)) >> kShifts);
        operands[vector] = bitCast<Floats>(_mm256_permutevar8x32_epi32(values, codes) ^ _mm256_slli_epi32(codes, 28));
      }
    }
  };
};

// INT8 keys on vpmaddwd.
struct PairedWords : Avx2 {
  static XQA_INLINE Ints readKeys(const char* from) { return bitCast<Ints>(extendBytes(from)); }
  static XQA_INLINE void orderQuery(const int16_t* values, int16_t* operands) { store(operands, load<Ints>(values)); }
  static XQA_INLINE Ints dot(Ints sum, Ints query, Ints keys) {
    return sum + bitCast<Ints>(_mm256_madd_epi16(bitCast<__m256i>(query), bitCast<__m256i>(keys)));
  }
  static XQA_INLINE Floats toFloats(Ints sum) { return __builtin_convertvector(sum, Floats); }
};

}  // namespace

const Kernels kAvx2Kernels{attend<Float32Math<Avx2>>, readRow<Float32Math<Avx2>>, writeRow<Avx2>};
const IntegerKeys kAvx2Keys = IntegerProduct<PairedWords>::upTo(/*quads=*/4);

}  // namespace xqa::detail::cpu

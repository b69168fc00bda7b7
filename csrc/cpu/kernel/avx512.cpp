#include "cpu/kernel/avx512.h"

#include "cpu/kernel/attend.h"
#include "cpu/kernel/rows.h"

namespace xqa::detail::cpu {
namespace {

struct Avx512Widening : Avx512 {
  static constexpr bool kWidens = true;

  static XQA_INLINE Shorts extendBytes(const char* from) {
    return bitCast<Shorts>(_mm512_cvtepi8_epi16(load<__m256i>(from)));
  }
  static XQA_INLINE void widenHalves(const char* from, Floats* floats) {
    floats[0] = _mm512_cvtph_ps(load<__m256i>(from));
    floats[1] = _mm512_cvtph_ps(load<__m256i>(from + 2 * kLanes));
  }
  static XQA_INLINE void widenBytes(const char* from, Floats* floats) {
    floats[0] = _mm512_cvtepi32_ps(_mm512_cvtepi8_epi32(load<__m128i>(from)));
    floats[1] = _mm512_cvtepi32_ps(_mm512_cvtepi8_epi32(load<__m128i>(from + kLanes)));
  }

  template <Element kType>
  struct Entry {
    Floats values;
    Entry() = default;
    XQA_RARE explicit Entry(float scale) : values{} {
      for (int code = 0; code < 16; ++code) values[code] = Format<kType>::widen(code) * scale;
    }
  };

  template <Element kType, Scaling kScaling>
  struct Nibbles : TableReader<Entry<kType>, kScaling> {
    static constexpr bool kInOrder = false;
    static constexpr int channelAt(int place) { return place / 16 * 16 + place % 2 * 8 + place % 16 / 2; }
    static XQA_INLINE void read(const Cursor& at, Floats* operands) {
      constexpr Ints kShifts{0, 0, 4, 4, 8, 8, 12, 12, 16, 16, 20, 20, 24, 24, 28, 28};
      XQA_UNROLL for (int vector = 0; vector < 2; ++vector) {
        const Ints codes = bitCast<Ints>(_mm512_set1_epi64(load<Int64>(at.data + 8 * vector))) >> kShifts;
        operands[vector] = _mm512_permutexvar_ps(bitCast<__m512i>(codes), Nibbles::entry(at, vector * kLanes).values);
      }
    }
  };
};

}  // namespace

const Kernels kAvx512Kernels{attend<Float32Math<Avx512Widening>>, readRow<Float32Math<Avx512Widening>>,
                             writeRow<Avx512Widening>};

}  // namespace xqa::detail::cpu

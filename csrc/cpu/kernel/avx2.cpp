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

  // One half of the vector looks up the even channels, and the other the odd ones.
  template <Element kType, Scaling kScaling>
  struct Nibbles : TableReader<ByteTables<Avx2, kType>, kScaling> {
    static constexpr bool kInOrder = false;
    static constexpr int channelAt(int place) { return place % 4 * 4 + place / 4 % 2 + place / 8 * 2; }
    static XQA_INLINE void read(const Cursor& at, Floats* operands) {
      constexpr Ints kShifts{0, 0, 0, 0, 4, 4, 4, 4};
      const auto codes = bitCast<__m256i>(bitCast<Ints>(splatSpan(at.data)) >> kShifts & 0x0f0f0f0f);
      const auto lookUp = [=](const uint8_t* table) {
        return _mm256_shuffle_epi8(_mm256_broadcastsi128_si256(load<__m128i>(table)), codes);
      };
      const auto& entry = Nibbles::entry(at, 0);
      const __m256i pairs = _mm256_unpacklo_epi8(lookUp(entry.low), lookUp(entry.high));
      BFloat16Halves<Avx2>::read({reinterpret_cast<const char*>(&pairs), nullptr, nullptr}, operands);
    }
  };
};

struct Avx2Math : Float32Math<Avx2> {
  // Left to choose among the instruction's three forms, GCC moves the sums from register to register.
  static XQA_INLINE Floats multiplyAdd(Floats a, Floats b, Floats sum) {
    asm volatile("vfmadd231ps %1, %2, %0" : "+x"(sum) : "xm"(a), "x"(b));
    return sum;
  }
};

// INT8 keys on vpmaddwd.
struct PairedWords : Avx2 {
  static XQA_INLINE Ints readKeys(const char* from) { return bitCast<Ints>(extendBytes(from)); }
  static XQA_INLINE void orderQuery(const int16_t* values, int16_t* operands) { store(operands, load<Ints>(values)); }
  static XQA_INLINE Ints dot(Ints sum, Ints query, Ints keys) {
    sum += bitCast<Ints>(_mm256_madd_epi16(bitCast<__m256i>(query), bitCast<__m256i>(keys)));
    asm volatile("" : "+x"(sum));  // or GCC regroups the additions, and runs out of registers
    return sum;
  }
  static XQA_INLINE Floats toFloats(Ints sum) { return __builtin_convertvector(sum, Floats); }
};

}  // namespace

const Kernels kAvx2Kernels{attend<Avx2Math>, readRow<Avx2Math>, writeRow<Avx2>};
const IntegerKeys kAvx2Keys = IntegerProduct<PairedWords>::upTo(/*quads=*/5);

}  // namespace xqa::detail::cpu

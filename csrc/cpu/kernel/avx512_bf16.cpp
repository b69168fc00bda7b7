// bfloat16 queries on vdpbf16ps, which multiplies twice as many operands as a float32 instruction.
#include "cpu/kernel/attend.h"
#include "cpu/kernel/avx512.h"
#include "cpu/kernel/rows.h"

namespace xqa::detail::cpu {
namespace {

// The low and high bytes of the bfloat16 that equals each 7-bit magnitude of an 8-bit type.
struct alignas(kCacheLine) WideningTable {
  uint8_t low[128], high[128];
};

constexpr WideningTable wideningTable(Element type) {
  WideningTable table{};
  for (int code = 1; code < 128; ++code) {
    int significand = code, exponent = 0;
    if (type == Element::kFloat8E4M3) {
      significand = code < 8 ? code : 8 + code % 8;
      exponent = greater(code / 8, 1) - 10;
    }
    for (; significand < 128; significand *= 2) --exponent;
    const int bits = type == Element::kFloat8E4M3 && code == 127 ? 0x7fc0 : (exponent + 134) * 128 + significand - 128;
    table.low[code] = bits % 256;
    table.high[code] = bits / 256;
  }
  return table;
}

struct BFloat16Math : Avx512 {
  static constexpr Element kOperand = Element::kBFloat16;
  static constexpr int kWidenStep = 64;

  static XQA_INLINE Floats multiplyAdd(Floats a, Floats b, Floats sum) {
    return _mm512_dpbf16_ps(sum, bitCast<__m512bh>(a), bitCast<__m512bh>(b));
  }

  static XQA_INLINE void storeOperands(char* to, Floats values) { store(to, _mm512_cvtneps_pbh(values)); }

  template <Element kType>
  static XQA_INLINE void widenOperands(const char* from, char* to) {
    if constexpr (bytesOf(kType) == 1) {
      static constexpr WideningTable kTable = wideningTable(kType);
      // Ordered so that unpacking within 128-bit lanes leaves the channels in order.
      const __m512i codes = _mm512_permutexvar_epi64(_mm512_setr_epi64(0, 4, 1, 5, 2, 6, 3, 7), load<__m512i>(from));
      const __m512i magnitudes = kType == Element::kInt8 ? _mm512_abs_epi8(codes) : codes;
      const __m512i low = lookUp(kTable.low, magnitudes);
      __m512i high = lookUp(kTable.high, magnitudes);
      if constexpr (kType == Element::kInt8) {  // 128 is past the table
        high = _mm512_mask_set1_epi8(high, _mm512_movepi8_mask(magnitudes), 0x43);
      }
      high |= codes & _mm512_set1_epi8(-128);
      store(to, _mm512_unpacklo_epi8(low, high));
      store(to + sizeof(Floats), _mm512_unpackhi_epi8(low, high));
    } else {
      __builtin_memcpy(to, from, 2 * sizeof(Floats));
    }
  }

  static XQA_INLINE void loadValues(const char* const* tokens, Int64 offset, Floats* values) {
    const auto first = load<__m512i>(tokens[0] + offset), second = load<__m512i>(tokens[1] + offset);
    values[0] = _mm512_castsi512_ps(_mm512_unpacklo_epi16(first, second));
    values[1] = _mm512_castsi512_ps(_mm512_unpackhi_epi16(first, second));
  }

  static XQA_INLINE void restoreOrder(float* channels) {
    const auto low = load<__m512i>(channels), high = load<__m512i>(channels + kLanes);
    store(channels, _mm512_permutex2var_epi64(low, _mm512_setr_epi64(0, 1, 8, 9, 2, 3, 10, 11), high));
    store(channels + kLanes, _mm512_permutex2var_epi64(low, _mm512_setr_epi64(4, 5, 12, 13, 6, 7, 14, 15), high));
  }

 private:
  static XQA_INLINE __m512i lookUp(const uint8_t* table, __m512i indices) {
    return _mm512_permutex2var_epi8(load<__m512i>(table), indices, load<__m512i>(table + 64));
  }
};

}  // namespace

const Kernels kAvx512BFloat16Kernels{attend<BFloat16Math>, readRow<BFloat16Math>, writeRow<BFloat16Math>};

}  // namespace xqa::detail::cpu

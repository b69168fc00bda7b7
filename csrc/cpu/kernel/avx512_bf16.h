// bfloat16 operands in AVX-512 vectors.
#pragma once

#include "cpu/kernel/avx512.h"

namespace xqa::detail::cpu {
namespace {  // each path that includes this needs a copy of its own

using BFloat16 = Format<Element::kBFloat16>;
using Floats = Avx512::Floats;

// Looks up the low and the high byte of each 7-bit magnitude's bfloat16.
template <Element kType>
struct Bytes : Reader {
  struct alignas(kCacheLine) Table {
    uint8_t low[128], high[128];
    XQA_RARE Table() : low{}, high{} {
      for (unsigned code = 0; code < 128; ++code) {
        const unsigned bits = BFloat16::narrow(Format<kType>::widen(code));
        low[code] = bits % 256;
        high[code] = bits / 256;
      }
    }
  };
  static constexpr bool kInOrder = false;
  static constexpr int channelAt(int place) { return place % 32 / 8 * 16 + place / 32 * 8 + place % 8; }
  static const void* table(Element /*scaleType*/) {
    static const Table table;
    return &table;
  }
  static XQA_INLINE void read(const Cursor& at, Floats* operands) {
    constexpr bool kTwosComplement = kType == Element::kInt8;
    const Table& table = *static_cast<const Table*>(at.table);
    const auto codes = load<__m512i>(at.data);
    const __m512i magnitudes = kTwosComplement ? _mm512_abs_epi8(codes) : codes;
    const __m512i low = lookUp(table.low, magnitudes);
    __m512i high = lookUp(table.high, magnitudes);
    // 128 is past the table, and finds the entry for 0.
    if (kTwosComplement) high = _mm512_mask_set1_epi8(high, _mm512_movepi8_mask(magnitudes), 0x43);
    high |= codes & _mm512_set1_epi8(-128);
    operands[0] = bitCast<Floats>(_mm512_unpacklo_epi8(low, high));
    operands[1] = bitCast<Floats>(_mm512_unpackhi_epi8(low, high));
  }
  static XQA_INLINE __m512i lookUp(const uint8_t* table, __m512i indices) {
    return _mm512_permutex2var_epi8(load<__m512i>(table), indices, load<__m512i>(table + 64));
  }
};

template <Element kType>
struct alignas(32) Entry {
  uint16_t values[16];
  Entry() = default;
  XQA_RARE explicit Entry(float scale) : values{} {
    for (int code = 0; code < 16; ++code) values[code] = BFloat16::narrow(Format<kType>::widen(code) * scale);
  }
};

template <Element kType, Scaling kScaling>
struct Nibbles : TableReader<Entry<kType>, kScaling> {
  static constexpr int kVectors = 1;
  static constexpr bool kInOrder = false;
  static constexpr int channelAt(int place) { return place % 8 * 4 + place / 8; }
  static XQA_INLINE void read(const Cursor& at, Floats* operands) {
    constexpr Int64 kOnes = 0x0001000100010001;
    const __m512i shifts = _mm512_setr_epi64(0, 0, 4 * kOnes, 4 * kOnes, 8 * kOnes, 8 * kOnes, 12 * kOnes, 12 * kOnes);
    __m512i codes = _mm512_srlv_epi16(_mm512_broadcast_i32x4(load<__m128i>(at.data)), shifts), values;
    const auto first = load<__m256i>(&Nibbles::entry(at, 0));
    if constexpr (kScaling == Scaling::kBytePer16) {
      constexpr int kAndThenOr = 0xea;
      codes = _mm512_ternarylogic_epi64(codes, _mm512_set1_epi16(15), _mm512_setr4_epi64(0, 16 * kOnes, 0, 16 * kOnes),
                                        kAndThenOr);
      values = _mm512_inserti64x4(_mm512_castsi256_si512(first), load<__m256i>(&Nibbles::entry(at, kScaleStep)), 1);
    } else {
      values = _mm512_broadcast_i64x4(first);
    }
    operands[0] = bitCast<Floats>(_mm512_permutexvar_epi16(codes, values));
  }
};

// With token scales that leave the operands exact. Each quarter of either vector is of one group.
template <Element kType>
struct ScaledBytes : Bytes<kType> {
  static constexpr Scaling kScaling = Scaling::kFloats;
  static constexpr int kMostQuads = 0;
  static XQA_INLINE void read(const Cursor& at, Floats* operands) {
    Bytes<kType>::read(at, operands);
    const __m512i groups = _mm512_setr_epi32(0, 0, 0, 0, 1, 1, 1, 1, 2, 2, 2, 2, 3, 3, 3, 3);
    const Floats scales = _mm512_permutexvar_ps(groups, Avx512::splatSpan(at.scales));
    XQA_UNROLL for (int vector = 0; vector < 2; ++vector) {
      const auto pairs = bitCast<Avx512::Ints>(operands[vector]);
      const auto even = bitCast<__m512i>(bitCast<Floats>(pairs << 16) * scales);
      const auto odd = bitCast<__m512i>(bitCast<Floats>(pairs & ~0xffff) * scales);
      operands[vector] = bitCast<Floats>(_mm512_srli_epi32(even, 16) | (odd & _mm512_set1_epi32(~0xffff)));
    }
  }
};

struct BFloat16Math : Avx512 {
  static constexpr Element kOperand = Element::kBFloat16;

  static XQA_INLINE Floats multiplyAdd(Floats a, Floats b, Floats sum) {
    return _mm512_dpbf16_ps(sum, bitCast<__m512bh>(a), bitCast<__m512bh>(b));
  }

  static XQA_INLINE void storeOperands(char* to, Floats low, Floats high) { store(to, _mm512_cvtne2ps_pbh(high, low)); }

  static XQA_INLINE void mixTokens(const Floats* tokens, Floats* mixed) {
    const auto first = bitCast<__m512i>(tokens[0]), second = bitCast<__m512i>(tokens[1]);
    mixed[0] = bitCast<Floats>(_mm512_unpacklo_epi16(first, second));
    mixed[1] = bitCast<Floats>(_mm512_unpackhi_epi16(first, second));
  }
  static constexpr int mixedPlace(int place) {
    return place / 32 * 32 + place % 8 / 4 * kLanes + place % 32 / 8 * 4 + place % 4;
  }

  // fitsBFloat16 in isa.cpp keeps the rest away.
  template <Element kType, Scaling kScaling>
  static constexpr auto reader() {
    constexpr FormatTraits kTraits = Format<kType>::kTraits;
    if constexpr (kType == kOperand) {
      return Operands<BFloat16Math, 1>{};
    } else if constexpr (!kTraits.isNarrow() || (kTraits.bits == 4 && kScaling == Scaling::kFloats)) {
      return;
    } else if constexpr (kTraits.bits == 4) {
      return Nibbles<kType, kScaling>{};
    } else if constexpr (kScaling != Scaling::kNone) {
      return ScaledBytes<kType>{};
    } else {
      static_assert(kTraits.bits == 8);
      return Bytes<kType>{};
    }
  }
};

}  // namespace
}  // namespace xqa::detail::cpu

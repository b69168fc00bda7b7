// Readers turn cached channels into a product's operands, exactly and in registers.
//
// Every format has ByConversion, which needs only its scalar conversion. The others are faster, and need of an `Isa`
// with `kWidens`:
//   Shorts                       as many 16-bit lanes as fill a vector
//   extendBytes(from)            that many signed bytes as Shorts
//   widenHalves(from, floats)    float16 into two vectors
//   widenBytes(from, floats)     signed bytes into two vectors
//   Nibbles<type, scaling>       a TableReader of any 4-bit format
#pragma once

#include "cpu/kernel/vector.h"

namespace xqa::detail::cpu {

// The token scales that a reader multiplies by, which lie side by side.
enum class Scaling { kNone, kFloats, kBytePer16, kBytePer32 };

constexpr int groupOf(Scaling scaling) { return scaling == Scaling::kBytePer32 ? 32 : kScaleStep; }

// Where a read finds its channels, and their token scales.
struct Cursor {
  const char* data;
  const char* scales;
  const void* table;  // the reader's own

  // Of the read's own channel number `channel`.
  XQA_INLINE const char* floatScale(int channel) const { return scales + channel / kScaleStep * sizeof(float); }
};

// A reader's defaults. It adds `read(cursor, operands)`, which gives kVectors vectors.
struct Reader {
  static constexpr int kVectors = 2;
  static constexpr int kMostQuads = 1;       // that it serves from registers; more share a widened copy
  static constexpr float kFactor = 1;        // the real values are the operands times this
  static constexpr bool kIsOperand = false;  // it only loads
  static constexpr Scaling kScaling = Scaling::kNone;
  static constexpr bool kInOrder = true;
  static constexpr bool kIntegers = false;  // see integer_keys.h
  // Which of a read's channels is at each place among its operands.
  static constexpr int channelAt(int place) { return place; }
  static XQA_INLINE const void* table(Element /*scaleType*/) { return nullptr; }
};

// AVX2 widens on ports that do not multiply, so a cheap reader may as well repeat that for a few quads.
template <typename Math>
constexpr int quadsWorthWideningFor(int withAvx2) {
  return Math::kLanes == 8 ? withAvx2 : 1;
}

// `Entry(scale)` for each code of a one-byte scale type, or without scaling only `Entry(1)`. Made on first use.
template <typename Entry, Scaling kScaling>
const Entry* entriesForScales(Element scaleType) {
  if constexpr (kScaling == Scaling::kNone) {
    static const Entry unscaled(1);
    return &unscaled;
  } else {
    return withFormat(scaleType, [](auto format) -> const Entry* {
      using Scale = decltype(format);
      struct Table {
        Entry entries[256];
        XQA_RARE Table() {
          for (unsigned code = 0; code < 256; ++code) entries[code] = Entry(Scale::widen(code));
        }
      };
      if constexpr (Scale::kTraits.bits == 8) {
        static const Table table;
        return table.entries;
      }
      return nullptr;
    });
  }
}

// For a 4-bit format. A one-byte scale picks an `Entry` of scaled values, out of which each code picks its own.
template <typename Entry, Scaling kHow>
struct TableReader : Reader {
  static constexpr Scaling kScaling = kHow;
  static XQA_INLINE const void* table(Element scaleType) { return entriesForScales<Entry, kScaling>(scaleType); }
  static XQA_INLINE const Entry& entry(const Cursor& at, int channel) {
    const unsigned code = kScaling == Scaling::kNone ? 0 : load<uint8_t>(at.scales + channel / groupOf(kScaling));
    return static_cast<const Entry*>(at.table)[code];
  }
};

// An entry for a byte shuffle: the two bytes of each value's bfloat16, which holds it exactly.
template <typename Isa, Element kType>
struct alignas(32) ByteTables {
  uint8_t low[16], high[16];
  ByteTables() = default;
  XQA_RARE explicit ByteTables(float scale) : low{}, high{} {
    for (int code = 0; code < 16; ++code) {
      const unsigned bits = Format<Element::kBFloat16>::narrow(Format<kType>::widen(code) * scale);
      low[code] = bits % 256;
      high[code] = bits / 256;
    }
  }
};

template <typename Math, int kCount>
struct Operands : Reader {
  static constexpr int kVectors = kCount;
  // A span of one channel is not worth a load of its own.
  static constexpr int kMostQuads = Math::kLanes == kQuad && Math::kOperand == Element::kFloat32 ? kMaxRows / kQuad : 1;
  static constexpr bool kIsOperand = true;
  static XQA_INLINE void read(const Cursor& at, typename Math::Floats* operands) {
    XQA_UNROLL for (int vector = 0; vector < kVectors; ++vector) {
      operands[vector] = load<typename Math::Floats>(at.data + vector * sizeof *operands);
    }
  }
};

template <typename Math, Element kType>
struct ByConversion : Reader {
  static constexpr int kVectors = greater(2, kScaleStep / Math::kLanes);
  static constexpr int kMostQuads = 0;
  static XQA_INLINE void read(const Cursor& at, typename Math::Floats* operands) {
    Units<kType>::widen(at.data, kVectors * Math::kLanes, reinterpret_cast<float*>(operands));
  }
};

// The even channels are one shift, and the odd ones one mask.
template <typename Math>
struct BFloat16Halves : Reader {
  using Floats = typename Math::Floats;
  static constexpr int kMostQuads = greater(2, quadsWorthWideningFor<Math>(4));
  static constexpr bool kInOrder = false;
  static constexpr int channelAt(int place) { return place % Math::kLanes * 2 + place / Math::kLanes; }
  static XQA_INLINE void read(const Cursor& at, Floats* operands) {
    const auto pairs = load<typename Math::Ints>(at.data);
    operands[0] = bitCast<Floats>(pairs << 16);
    operands[1] = bitCast<Floats>(pairs & ~0xffff);
  }
};

// Formats whose bits can be moved into a float16, which the processor converts.
template <typename Math, Element kType>
struct ThroughFloat16 : Reader {
  using Shorts = typename Math::Shorts;
  static constexpr int kMostQuads = kType == Element::kFloat16 ? quadsWorthWideningFor<Math>(4) : 1;
  static constexpr float kFactor = kType == Element::kFloat8E4M3 ? 256 : 1;
  static XQA_INLINE void read(const Cursor& at, typename Math::Floats* operands) {
    if constexpr (kType == Element::kFloat16) {
      Math::widenHalves(at.data, operands);
    } else if constexpr (kType == Element::kFloat8E5M2) {
      widen(Math::extendBytes(at.data) << 8, operands);
    } else {
      static_assert(kType == Element::kFloat8E4M3);
      // The top exponent bit is a copy of the sign. It must be set for NaN alone, which alone carries into it.
      const Shorts bits = Math::extendBytes(at.data) << 7;
      widen(bits ^ ((bits + 0x80) & 0x4000), operands);
    }
  }

  // On x86 a detour through memory spares the shuffles, which would compete with the products.
  static XQA_INLINE void widen(Shorts halves, typename Math::Floats* operands) {
#ifdef __AVX2__
    asm("" : "+m"(halves));
#endif
    Math::widenHalves(reinterpret_cast<const char*>(&halves), operands);
  }
};

template <typename Math>
struct SignedBytes : Reader {
  static constexpr int kMostQuads = quadsWorthWideningFor<Math>(2);
  static XQA_INLINE void read(const Cursor& at, typename Math::Floats* operands) {
    Math::widenBytes(at.data, operands);
  }
};

// Another reader's float32 operands, times their token scales.
template <typename Math, typename Unscaled>
struct Scaled : Unscaled {
  static constexpr Scaling kScaling = Scaling::kFloats;
  static constexpr int kMostQuads = lesser(Unscaled::kMostQuads, 1);
  static XQA_INLINE void read(const Cursor& at, typename Math::Floats* operands) {
    Unscaled::read(at, operands);
    XQA_UNROLL for (int vector = 0; vector < Unscaled::kVectors; ++vector) {
      operands[vector] *= Math::splat(at.floatScale(vector * Math::kLanes));
    }
  }
};

// How the two products multiply: here in float32, one operand to a word. The bf16 paths have the other way.
template <typename Isa>
struct Float32Math : Isa {
  using Floats = typename Isa::Floats;
  static constexpr Element kOperand = Element::kFloat32;

  static XQA_INLINE Floats multiplyAdd(Floats a, Floats b, Floats sum) { return Isa::fma(a, b, sum); }

  // Stores 2 * kLanes floats as operands.
  static XQA_INLINE void storeOperands(char* to, Floats low, Floats high) {
    store(to, low);
    store(to + sizeof low, high);
  }

  // From a vector of each of the tokens that share a word, makes as many that are ready for the weights.
  static XQA_INLINE void mixTokens(const Floats* tokens, Floats* mixed) { mixed[0] = tokens[0]; }
  // Where that puts the operand at each place.
  static constexpr int mixedPlace(int place) { return place; }

  template <Element kType, Scaling kScaling>
  static constexpr auto reader() {
    if constexpr (Isa::kWidens && Format<kType>::kTraits.bits == 4 && kScaling != Scaling::kFloats) {
      return typename Isa::template Nibbles<kType, kScaling>{};
    } else if constexpr (kScaling != Scaling::kNone) {
      return Scaled<Float32Math, decltype(reader<kType, Scaling::kNone>())>{};
    } else if constexpr (kType == kOperand) {
      return Operands<Float32Math, 2>{};
    } else if constexpr (kType == Element::kBFloat16) {
      return BFloat16Halves<Float32Math>{};
    } else if constexpr (Isa::kWidens && kType == Element::kInt8) {
      return SignedBytes<Float32Math>{};
    } else if constexpr (Isa::kWidens && (kType == Element::kFloat16 || kType == Element::kFloat8E4M3 ||
                                          kType == Element::kFloat8E5M2)) {
      return ThroughFloat16<Float32Math, kType>{};
    } else {
      return ByConversion<Float32Math, kType>{};
    }
  }
};

}  // namespace xqa::detail::cpu

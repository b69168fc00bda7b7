// The number formats. Each is one Format: its traits, and its conversions from and to float32, which have no branches,
// so that loops over them vectorise. Code that needs a case for each format switches without a default, or specialises
// a template, so that a missing case does not compile.
#pragma once

#include "common/basics.h"

namespace xqa::detail {

enum class Element : int { kFloat32, kFloat16, kBFloat16, kFloat8E4M3, kInt8, kFloat8E5M2, kFloat4E2M1, kFloat8E8M0 };

struct FormatTraits {
  int bits;
  float largest = 0;  // of a narrow format: larger values saturate, and a token's scale maps its largest value here

  // Any cache may have a narrow format, with token scales or without. One that is not narrow has the queries'.
  XQA_INLINE constexpr bool isNarrow() const { return largest > 0; }
  XQA_INLINE constexpr int bytesFor(int channels) const { return channels * bits / 8; }
};

constexpr unsigned kSignBit = 0x80000000, kInfinityBits = 0x7f800000, kNaNBits = 0x7fc00000;

// Adding and then subtracting this rounds a small float to an integer, which is also the sum's low bits.
constexpr float kRoundingBias = 0x1.8p23F;

// A float with fewer exponent and mantissa bits than float32, subnormals included. It rounds to nearest even.
// Codes are of magnitudes: those past `kLastNumber` are infinity or NaN, and what is too large becomes `kOverflow`.
template <int kBits, int kMantissaBits, unsigned kLastNumber, unsigned kOverflow, unsigned kNaN>
struct SmallFloat {
  static constexpr int kShift = 23 - kMantissaBits;
  static constexpr unsigned kSign = 1U << (kBits - 1), kBias = (kSign >> (kMantissaBits + 1)) - 1;
  static constexpr unsigned kRebias = (127 - kBias) << 23, kSmallestNormal = kRebias + (1U << 23);

  static XQA_INLINE float widen(unsigned code) {
    const unsigned magnitude = code & (kSign - 1), bits = (magnitude << kShift) + kRebias;
    const float subnormal = bitCast<float>(bits + (1U << 23)) - bitCast<float>(kSmallestNormal);
    const unsigned special = magnitude > kLastNumber ? kInfinityBits : 0;
    return bitCast<float>((bits < kSmallestNormal ? bitCast<unsigned>(subnormal) : bits) | special |
                          (code & kSign) << (32 - kBits));
  }

  static XQA_INLINE unsigned narrow(float value) {
    constexpr unsigned kUnit = kSmallestNormal + (unsigned{kShift} << 23);  // its last place is the subnormals' step
    const unsigned sign = bitCast<unsigned>(value) & kSignBit, bits = bitCast<unsigned>(value) & ~kSignBit;
    const unsigned subnormal = bitCast<unsigned>(bitCast<float>(bits) + bitCast<float>(kUnit)) - kUnit;
    const unsigned normal = (bits - kRebias + (1U << (kShift - 1)) - 1 + (bits >> kShift & 1)) >> kShift;
    const unsigned rounded = lesser(bits < kSmallestNormal ? subnormal : normal, kOverflow);
    return (bits > kInfinityBits ? kNaN : rounded) | sign >> (32 - kBits);
  }
};

// `widen` takes, and `narrow` gives, a code in the low bits of an unsigned. `Unit` is what memory is addressed in.
template <Element kType>
struct Format;

template <>
struct Format<Element::kFloat32> {
  static XQA_INLINE constexpr const char* name() { return "fp32"; }
  static constexpr FormatTraits kTraits{32};
  using Unit = unsigned;
  static XQA_INLINE float widen(unsigned code) { return bitCast<float>(code); }
  static XQA_INLINE unsigned narrow(float value) { return bitCast<unsigned>(value); }
};

template <>
struct Format<Element::kFloat16> : SmallFloat<16, 10, 0x7bff, 0x7c00, 0x7e00> {
  static XQA_INLINE constexpr const char* name() { return "fp16"; }
  static constexpr FormatTraits kTraits{16};
  using Unit = unsigned short;
};

template <>
struct Format<Element::kBFloat16> {
  static XQA_INLINE constexpr const char* name() { return "bf16"; }
  static constexpr FormatTraits kTraits{16};
  using Unit = unsigned short;
  static XQA_INLINE float widen(unsigned code) { return bitCast<float>(code << 16); }
  static XQA_INLINE unsigned narrow(float value) {
    const auto bits = bitCast<unsigned>(value);
    return ((bits & ~kSignBit) > kInfinityBits ? kNaNBits : bits + 0x7fff + (bits >> 16 & 1)) >> 16;
  }
};

template <>
struct Format<Element::kFloat8E4M3> : SmallFloat<8, 3, 0x7e, 0x7e, 0x7f> {
  static XQA_INLINE constexpr const char* name() { return "fp8"; }
  static constexpr FormatTraits kTraits{8, 448};
  using Unit = unsigned char;
};

template <>
struct Format<Element::kFloat8E5M2> : SmallFloat<8, 2, 0x7b, 0x7b, 0x7f> {
  static XQA_INLINE constexpr const char* name() { return "e5m2"; }
  static constexpr FormatTraits kTraits{8, 57344};
  using Unit = unsigned char;
};

// Two to a byte, the even channel in the low bits. It has no NaN: one becomes zero, and shows in the token's scale.
template <>
struct Format<Element::kFloat4E2M1> : SmallFloat<4, 1, 7, 7, 0> {
  static XQA_INLINE constexpr const char* name() { return "fp4"; }
  static constexpr FormatTraits kTraits{4, 6};
  using Unit = unsigned char;
};

template <>
struct Format<Element::kInt8> {
  static XQA_INLINE constexpr const char* name() { return "int8"; }
  static constexpr FormatTraits kTraits{8, 127};
  using Unit = unsigned char;
  static XQA_INLINE float widen(unsigned code) { return static_cast<signed char>(code); }
  static XQA_INLINE unsigned narrow(float value) {
    const float bounded = value == value ? clamped(value, -127.F, 127.F) : 0.F;
    return bitCast<unsigned>(bounded + kRoundingBias) & 0xff;
  }
};

// A power of two, for token scales alone. It rounds up, so that no value saturates.
template <>
struct Format<Element::kFloat8E8M0> {
  static XQA_INLINE constexpr const char* name() { return "e8m0"; }
  static constexpr FormatTraits kTraits{8};
  using Unit = unsigned char;
  static constexpr unsigned kHalfOfNormal = 1U << 22;  // 2^-127, its smallest; with every exponent bit set, NaN
  static XQA_INLINE float widen(unsigned code) {
    return bitCast<float>(code << 23 | (code == 0 || code == 0xff ? kHalfOfNormal : 0));
  }
  static XQA_INLINE unsigned narrow(float value) {
    const unsigned bits = bitCast<unsigned>(value) & ~kSignBit;
    return bits <= kHalfOfNormal ? 0 : lesser((bits + 0x7fffff) >> 23, 0xffU);
  }
};

template <Element kElement>
struct FormatTag : Format<kElement> {
  static constexpr Element kType = kElement;
};

// Returns `function(FormatTag<type>{})`.
template <typename Function>
XQA_INLINE constexpr auto withFormat(Element type, const Function& function) {
  switch (type) {
    case Element::kFloat16:
      return function(FormatTag<Element::kFloat16>{});
    case Element::kBFloat16:
      return function(FormatTag<Element::kBFloat16>{});
    case Element::kFloat8E4M3:
      return function(FormatTag<Element::kFloat8E4M3>{});
    case Element::kInt8:
      return function(FormatTag<Element::kInt8>{});
    case Element::kFloat8E5M2:
      return function(FormatTag<Element::kFloat8E5M2>{});
    case Element::kFloat4E2M1:
      return function(FormatTag<Element::kFloat4E2M1>{});
    case Element::kFloat8E8M0:
      return function(FormatTag<Element::kFloat8E8M0>{});
    case Element::kFloat32:
      break;
  }
  return function(FormatTag<Element::kFloat32>{});
}

XQA_INLINE constexpr FormatTraits traitsOf(Element type) {
  return withFormat(type, [](auto format) {
    using Tag = decltype(format);
    return FormatTraits{Tag::kTraits.bits, Tag::kTraits.largest};  // a copy would put each one in a GPU's memory
  });
}

XQA_INLINE constexpr const char* nameOf(Element type) {
  return withFormat(type, [](auto format) { return format.name(); });
}

XQA_INLINE float widen(Element type, unsigned code) {
  return withFormat(type, [=](auto format) { return format.widen(code); });
}

XQA_INLINE unsigned narrow(Element type, float value) {
  return withFormat(type, [=](auto format) { return format.narrow(value); });
}

// What to narrow in place of a value. A scale of 0, as a group of zeros or a channel that is never used has, stores 0.
XQA_INLINE float overScale(float value, float scale) { return scale == 0 ? 0 : value / scale; }

// Appending chooses each group's scale from its values, once they are divided by k_scale or v_scale.
class GroupScale {
 public:
  // The larger of two magnitudes, or NaN if either is.
  static XQA_INLINE float largerOf(float a, float b) {
    return bitCast<float>(greater(bitCast<unsigned>(a) & ~kSignBit, bitCast<unsigned>(b) & ~kSignBit));
  }

  XQA_INLINE GroupScale(Element scaleType, Element cacheType, float largest)
      : code_(narrow(scaleType, largest / traitsOf(cacheType).largest)), stored_(widen(scaleType, code_)) {}

  XQA_INLINE unsigned code() const { return code_; }
  // What to narrow in place of `value`.
  XQA_INLINE float scaled(float value) const { return overScale(value, stored_); }

 private:
  unsigned code_;
  float stored_;
};

}  // namespace xqa::detail

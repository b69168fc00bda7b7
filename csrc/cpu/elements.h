// Scalar conversions of every element type. They have no branches, so loops over them vectorise.
#pragma once

#include <cstdint>

#include "common/problem.h"

namespace xqa::detail::cpu {

template <typename To, typename From>
XQA_INLINE To bitCast(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  __builtin_memcpy(&to, &from, sizeof to);
  return to;
}

template <typename T>
XQA_INLINE T load(const void* address) {
  T value;
  __builtin_memcpy(&value, address, sizeof value);
  return value;
}

template <typename T>
XQA_INLINE void store(void* address, T value) {
  __builtin_memcpy(address, &value, sizeof value);
}

constexpr uint32_t kSignBit = 0x80000000, kInfinityBits = 0x7f800000, kNaNBits = 0x7fc00000;

// Adding and then subtracting this rounds a small float to an integer, which is also the sum's low bits.
constexpr float kRoundingBias = 0x1.8p23F;

// The magnitudes of a float with fewer exponent and mantissa bits than float32, subnormals included.
template <int kMantissaBits, int kBias>
struct NarrowFloat {
  static constexpr int kShift = 23 - kMantissaBits;
  static constexpr uint32_t kRebias = uint32_t{127 - kBias} << 23;
  static constexpr uint32_t kSmallestNormal = kRebias + (1U << 23);

  static XQA_INLINE uint32_t widen(uint32_t magnitude) {
    const uint32_t bits = (magnitude << kShift) + kRebias;
    const float subnormal = bitCast<float>(bits + (1U << 23)) - bitCast<float>(kSmallestNormal);
    return bits < kSmallestNormal ? bitCast<uint32_t>(subnormal) : bits;
  }
  static XQA_INLINE uint32_t narrow(uint32_t bits) {
    constexpr uint32_t kUnit = kSmallestNormal + (uint32_t{kShift} << 23);  // its last place is the subnormals' step
    const uint32_t subnormal = bitCast<uint32_t>(bitCast<float>(bits) + bitCast<float>(kUnit)) - kUnit;
    const uint32_t normal = (bits - kRebias + (1U << (kShift - 1)) - 1 + ((bits >> kShift) & 1)) >> kShift;
    return bits < kSmallestNormal ? subnormal : normal;
  }
};

template <Element kType>
struct Format;

template <>
struct Format<Element::kFloat32> {
  using Bits = float;
  static XQA_INLINE float widen(Bits bits) { return bits; }
  static XQA_INLINE Bits narrow(float value) { return value; }
};

template <>
struct Format<Element::kBFloat16> {
  using Bits = uint16_t;
  static XQA_INLINE float widen(Bits bits) { return bitCast<float>(uint32_t{bits} << 16); }
  static XQA_INLINE Bits narrow(float value) {
    const auto bits = bitCast<uint32_t>(value);
    return ((bits & ~kSignBit) > kInfinityBits ? kNaNBits : bits + 0x7fff + ((bits >> 16) & 1)) >> 16;
  }
};

template <>
struct Format<Element::kFloat16> {
  using Bits = uint16_t;
  using Magnitude = NarrowFloat<10, 15>;
  static XQA_INLINE float widen(Bits bits) {
    const uint32_t magnitude = bits & 0x7fffU, special = magnitude >= 0x7c00 ? kInfinityBits : 0;
    return bitCast<float>(Magnitude::widen(magnitude) | special | ((uint32_t{bits} << 16) & kSignBit));
  }
  static XQA_INLINE Bits narrow(float value) {
    const uint32_t bits = bitCast<uint32_t>(value), magnitude = bits & ~kSignBit;
    const uint32_t rounded = lesser(Magnitude::narrow(magnitude), 0x7c00U);
    return (magnitude > kInfinityBits ? 0x7e00 : rounded) | ((bits & kSignBit) >> 16);
  }
};

template <>
struct Format<Element::kFloat8E4M3> {
  using Bits = uint8_t;
  using Magnitude = NarrowFloat<3, 7>;
  static XQA_INLINE float widen(Bits bits) {
    const uint32_t magnitude = bits & 0x7fU, special = (0x7e - magnitude) & kNaNBits;  // borrows only for NaN
    return bitCast<float>(Magnitude::widen(magnitude) | special | ((uint32_t{bits} << 24) & kSignBit));
  }
  static XQA_INLINE Bits narrow(float value) {
    const uint32_t bits = bitCast<uint32_t>(value), magnitude = bits & ~kSignBit;
    const uint32_t rounded = lesser(Magnitude::narrow(magnitude), 0x7eU);
    return (magnitude > kInfinityBits ? 0x7f : rounded) | ((bits & kSignBit) >> 24);
  }
};

template <>
struct Format<Element::kInt8> {
  using Bits = int8_t;
  static XQA_INLINE float widen(Bits bits) { return bits; }
  static XQA_INLINE Bits narrow(float value) {
    const float bounded = __builtin_isnan(value) ? 0.F : clamped(value, -127.F, 127.F);
    return static_cast<Bits>(bitCast<uint32_t>(bounded + kRoundingBias));
  }
};

template <Element kType>
XQA_INLINE float loadElement(const char* address) {
  return Format<kType>::widen(load<typename Format<kType>::Bits>(address));
}

XQA_INLINE float loadFloat(const FloatArray& array, Int64 index) {
  const char* address = array.address(0, index);
  if (array.type == Element::kFloat16) return loadElement<Element::kFloat16>(address);
  if (array.type == Element::kBFloat16) return loadElement<Element::kBFloat16>(address);
  return loadElement<Element::kFloat32>(address);
}

template <Element kElement>
struct ElementTag {
  static constexpr Element kType = kElement;
};

// Calls `function` with the ElementTag of a run-time type.
template <typename Function>
XQA_INLINE void withElement(Element type, const Function& function) {
  switch (type) {
    case Element::kFloat32:
      return function(ElementTag<Element::kFloat32>{});
    case Element::kFloat16:
      return function(ElementTag<Element::kFloat16>{});
    case Element::kBFloat16:
      return function(ElementTag<Element::kBFloat16>{});
    case Element::kFloat8E4M3:
      return function(ElementTag<Element::kFloat8E4M3>{});
    case Element::kInt8:
      return function(ElementTag<Element::kInt8>{});
  }
}

}  // namespace xqa::detail::cpu

// Loading and storing elements of any format, through its scalar conversions. These loops vectorise.
#pragma once

#include "common/problem.h"

namespace xqa::detail::cpu {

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

// Channels of one format. A unit of several has the first in its low bits.
template <Element kType>
struct Units {
  using Unit = typename Format<kType>::Unit;
  static constexpr int kBytes = sizeof(Unit), kBits = Format<kType>::kTraits.bits, kChannels = 8 * kBytes / kBits;

  static XQA_INLINE void widen(const char* __restrict from, int channels, float* __restrict to) {
    const int units = channels / kChannels;
    // Unrolled, a short loop would be left scalar.
#pragma GCC unroll 1
    for (int index = 0; index < units; ++index) {
      const unsigned unit = load<Unit>(from + index * kBytes);
      for (int part = 0; part < kChannels; ++part) {
        to[index * kChannels + part] = Format<kType>::widen(unit >> part * kBits & ~0U >> (32 - kBits));
      }
    }
  }

  static XQA_INLINE void narrow(const float* __restrict from, float factor, int channels, char* __restrict to) {
    for (int index = 0; index < channels / kChannels; ++index) {
      unsigned unit = 0;
      for (int part = 0; part < kChannels; ++part) {
        unit |= Format<kType>::narrow(from[index * kChannels + part] * factor) << part * kBits;
      }
      store(to + index * kBytes, static_cast<Unit>(unit));
    }
  }
};

XQA_INLINE int unitBytes(Element type) {
  return withFormat(type, [](auto format) { return Units<decltype(format)::kType>::kBytes; });
}

XQA_INLINE float loadFloat(const FloatArray& array, Int64 row, Int64 index) {
  const char* address = array.address(row, index);
  return withFormat(array.type,
                    [=](auto format) { return format.widen(load<typename decltype(format)::Unit>(address)); });
}

}  // namespace xqa::detail::cpu

// Kernels::readRow and writeRow. `Isa` only keeps each instruction set's copy apart.
#pragma once

#include "cpu/elements.h"

namespace xqa::detail::cpu {

template <typename Isa>
void readRow(const char* __restrict from, Int64 stride, Element type, int count, float* __restrict to) {
  withElement(type, [=](auto tag) {
    constexpr Element kType = decltype(tag)::kType;
    if (stride == bytesOf(kType)) {
      for (int i = 0; i < count; ++i) to[i] = loadElement<kType>(from + i * bytesOf(kType));
    } else {
      for (int i = 0; i < count; ++i) to[i] = loadElement<kType>(from + i * stride);
    }
  });
}

template <typename Isa>
void writeRow(const float* __restrict from, int count, Element type, char* __restrict to, Int64 stride) {
  withElement(type, [=](auto tag) {
    constexpr Element kType = decltype(tag)::kType;
    if (stride == bytesOf(kType)) {
      for (int i = 0; i < count; ++i) store(to + i * bytesOf(kType), Format<kType>::narrow(from[i]));
    } else {
      for (int i = 0; i < count; ++i) store(to + i * stride, Format<kType>::narrow(from[i]));
    }
  });
}

}  // namespace xqa::detail::cpu

// Kernels::readRow and writeRow. `Isa` only keeps each instruction set's copy apart.
#pragma once

#include "cpu/elements.h"

namespace xqa::detail::cpu {

template <typename Isa>
void readRow(const char* from, Int64 stride, Element type, int count, float* to) {
  withFormat(type, [=](auto format) {
    using Row = Units<decltype(format)::kType>;
    if (stride == Row::kBytes) return Row::widen(from, count, to);
    for (int unit = 0; unit < count / Row::kChannels; ++unit) {
      Row::widen(from + unit * stride, Row::kChannels, to + unit * Row::kChannels);
    }
  });
}

template <typename Isa>
void writeRow(const float* from, float factor, int count, Element type, char* to, Int64 stride) {
  withFormat(type, [=](auto format) {
    using Row = Units<decltype(format)::kType>;
    if (stride == Row::kBytes) return Row::narrow(from, factor, count, to);
    for (int unit = 0; unit < count / Row::kChannels; ++unit) {
      Row::narrow(from + unit * Row::kChannels, factor, Row::kChannels, to + unit * stride);
    }
  });
}

}  // namespace xqa::detail::cpu

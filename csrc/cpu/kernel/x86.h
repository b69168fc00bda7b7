// What the x86 instruction sets share.
#pragma once

#include <immintrin.h>

#include "cpu/elements.h"

namespace xqa::detail::cpu {

// An e4m3 number's bits, moved into a float16, stand for its value over this.
constexpr float kFloat8OverFloat16 = 256;

// From sign-extended e4m3 in 16-bit lanes. Only NaN carries into the float16's top exponent bit.
template <typename Shorts>
XQA_INLINE Shorts float8AsFloat16(Shorts extended) {
  const Shorts bits = (extended << 7) & 0xbf80;
  return bits | ((bits + 0x80) & 0x4000);
}

}  // namespace xqa::detail::cpu

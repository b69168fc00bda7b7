// What the simulator keeps in the 128 opaque bytes of a CUtensorMap.
#pragma once

#include "base.h"

namespace ptxsim {

struct TensorMap {
  static constexpr u64 kSignature = 0x50414D524F534E45;
  static constexpr u32 kBytes = 128, kAlignment = 64, kMaxRank = 5;

  u64 signature = kSignature;
  u64 base = 0;
  std::array<u64, kMaxRank> sizes = {};
  std::array<u64, kMaxRank> strides = {};  // In bytes. The first is the element's size.
  std::array<u16, kMaxRank> box = {};
  std::array<u8, kMaxRank> steps = {};
  u8 rank = 0;
  u8 swizzle_bytes = 16;  // 16 for none.
  bool fill_with_nan = false;
};
static_assert(sizeof(TensorMap) <= TensorMap::kBytes);

// Within each span, 16-byte chunks are permuted by the low bits of the number of their 128-byte line.
constexpr u32 swizzle(u32 address, u32 span_bytes) { return address ^ (address >> 3 & (span_bytes - 16)); }

}  // namespace ptxsim

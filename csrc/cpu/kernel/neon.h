#pragma once

#include <arm_neon.h>

#include "cpu/kernel/readers.h"

namespace xqa::detail::cpu {

// `Path` keeps apart the copies that are built with different flags.
template <typename Path>
struct Neon {
  using Floats = float32x4_t;
  using Ints = int32x4_t;
  using Shorts = uint16x8_t;
  static constexpr int kLanes = 4, kRegisters = 32;
  static constexpr bool kMultipliesByLane = true, kScalesByPowers = false, kWidens = true;

  static XQA_INLINE Floats fma(Floats a, Floats b, Floats c) { return vfmaq_f32(c, a, b); }
  static XQA_INLINE Floats multiplyAddLane(Floats a, int lane, Floats b, Floats sum) {
    return fma(vdupq_n_f32(a[lane]), b, sum);
  }
  static XQA_INLINE Floats splat(const void* address) { return vdupq_n_f32(load<float>(address)); }
  static XQA_INLINE Floats splatSpan(const void* address) { return splat(address); }

  static XQA_INLINE Shorts extendBytes(const char* from) { return bitCast<Shorts>(vmovl_s8(load<int8x8_t>(from))); }
  static XQA_INLINE void widenHalves(const char* from, Floats* floats) {
    const auto halves = load<float16x8_t>(from);
    floats[0] = vcvt_f32_f16(vget_low_f16(halves));
    floats[1] = vcvt_high_f32_f16(halves);
  }
  static XQA_INLINE void widenBytes(const char* from, Floats* floats) {
    const auto shorts = bitCast<int16x8_t>(extendBytes(from));
    floats[0] = vcvtq_f32_s32(vmovl_s16(vget_low_s16(shorts)));
    floats[1] = vcvtq_f32_s32(vmovl_high_s16(shorts));
  }

  template <Element kType, Scaling kScaling>
  struct NibblesAsBFloat16 : TableReader<ByteTables<Path, kType>, kScaling> {
    static XQA_INLINE void read(const Cursor& at, Floats* operands) {
      const uint8x16_t bytes = vcombine_u8(load<uint8x8_t>(at.data), uint8x8_t{});
      const uint8x16_t codes = vzip1q_u8(bytes & 15, bytes >> 4);
      const auto& entry = NibblesAsBFloat16::entry(at, 0);
      const uint8x16_t low = vqtbl1q_u8(vld1q_u8(entry.low), codes), high = vqtbl1q_u8(vld1q_u8(entry.high), codes);
      operands[0] = bitCast<Floats>(vzip1q_u8(low, high));
      operands[1] = bitCast<Floats>(vzip2q_u8(low, high));
    }
  };

  template <Element kType, Scaling kScaling>
  struct Nibbles : NibblesAsBFloat16<kType, kScaling> {
    static constexpr int kVectors = 4;
    static XQA_INLINE void read(const Cursor& at, Floats* operands) {
      Floats narrow[2];
      NibblesAsBFloat16<kType, kScaling>::read(at, narrow);
      XQA_UNROLL for (int half = 0; half < 2; ++half) {
        operands[2 * half] = bitCast<Floats>(vzip1q_u16(Shorts{}, bitCast<Shorts>(narrow[half])));
        operands[2 * half + 1] = bitCast<Floats>(vzip2q_u16(Shorts{}, bitCast<Shorts>(narrow[half])));
      }
    }
  };
};

}  // namespace xqa::detail::cpu

// A tile's token scales. They may be of any size, but what multiplies an operand must fit float16: so a power of two
// above the largest is taken out of them, and given back to the float32 results.
#pragma once

#include "kernels/tile.cuh"
#include "kernels/widening.cuh"

namespace xqa::detail {

template <typename Side>
class TileScales {
  using Widened = Widening<Side::kType>;

  // How far the largest widened value can be lifted within float16.
  XQA_INLINE static constexpr int headroom() {
    int bits = 0;
    while (bits < 15 && (traitsOf(Side::kType).largest + 1) / Widened::kFactor * (2 << bits) <= 65504) ++bits;
    return bits;
  }

 public:
  // One scale for a warp's whole token multiplies the logit or the weight. Any other multiplies the widened operands.
  static constexpr bool kOfTokens = Side::kScaleCount == 1 && kSlices == 1;
  static constexpr bool kOfOperands = Side::kScaleCount > 0 && !kOfTokens;
  static constexpr bool kHasFixedExponent = Side::kScaleType == Element::kFloat8E4M3;  // whose whole range fits
  static constexpr int kLowestExponent = -100;

  XQA_INLINE explicit TileScales(const Stage<1>& stage) : offset_(stage.scaleOffset<Side>()) {}

  XQA_INLINE float at(int token, unsigned channel = 0) const { return widenScale(codeAt(token, channel)); }

  // Scales are divided by two to this power.
  XQA_INLINE int exponent() const {
    constexpr int kLift = kOfOperands ? headroom() : 0, kAboveE4M3 = 9;
    if constexpr (kHasFixedExponent) return kAboveE4M3 - kLift;
    constexpr int kCount = kTileTokens * Side::kScaleCount;
    float largest = 0;
#pragma unroll
    for (int first = 0; first < kCount; first += kWarpSize) {
      const int index = first + laneIndex() % (first + kWarpSize <= kCount ? kWarpSize : kTileTokens);
      largest = fmaxf(largest, fabsf(widenScale(sharedAt<Code>(offset_ + index * sizeof(Code)))));
    }
    return clamped(static_cast<int>(largestOfLanes(__float_as_uint(largest)) >> 23) - 126 - kLift, kLowestExponent,
                   126);
  }

  // The float16 multipliers of two tokens.
  XQA_INLINE unsigned pairAt(int first, int second, unsigned channel, int exponent) const {
    const float factor = powerOfTwo(-exponent);
    return packPair(Element::kFloat16, at(first, channel) * factor, at(second, channel) * factor);
  }

 private:
  using Code = typename Format<Side::kScaleType>::Unit;

  XQA_INLINE static float widenScale(unsigned code) { return Format<Side::kScaleType>::widen(code); }

  XQA_INLINE unsigned codeAt(int token, unsigned channel) const {
    const unsigned group = lesser<unsigned>(channel / Side::kScaleGroup, Side::kScaleCount - 1);  // past it is padding
    return sharedAt<Code>(offset_ + token * Side::kScaleBytes + group * sizeof(Code));
  }

  int offset_;
};

}  // namespace xqa::detail

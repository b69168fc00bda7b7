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
  // E4M3's whole range fits an operand, but would push small weights out of float16.
  static constexpr bool kHasFixedExponent = kOfOperands && Side::kScaleType == Element::kFloat8E4M3;
  static constexpr bool kHasWordForEachLoad =  // as NVFP4 has
      kHasFixedExponent && 4 * Side::kScaleGroup == Side::kLoadChannels && Side::kScaleBytes % 4 == 0;
  static constexpr int kLowestExponent = -100;

  XQA_INLINE explicit TileScales(const Stage<1>& stage) : offset_(stage.notes + Side::kScaleOffset) {}

  XQA_INLINE float at(int token, unsigned channel = 0) const { return widenScale(codeAt(token, channel)); }

  // Scales are divided by two to this power.
  XQA_INLINE int exponent() const {
    constexpr int kLift = kOfOperands ? headroom() : 0, kAboveE4M3 = 9;
    if constexpr (kHasFixedExponent) {
      // A widened FP4 value times an E4M3 scale is exact in float16 as it is.
      return Side::kType == Element::kFloat4E2M1 ? 0 : kAboveE4M3 - kLift;
    }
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

  // The float16 multipliers of two tokens, for the two halves of a load: at `channel`, and half a load on.
  XQA_INLINE void multipliers(int first, int second, unsigned channel, int exponent, unsigned (&pairs)[2],
                              unsigned& flags) const {
    const float factor = powerOfTwo(-exponent);
    if constexpr (kHasWordForEachLoad) {
      using Scale = Widening<Element::kFloat8E4M3>;
      const unsigned group = groupOf(channel);
      const auto wordOf = [&](int token) {
        return sharedAt<unsigned>(offset_ + token * Side::kScaleBytes + group / 4 * 4);
      };
      const unsigned codes = __byte_perm(wordOf(first), wordOf(second), 0x6240 + channel / 16 % 2 * 0x1111);
      Scale::widen<false>(codes, pairs);
      Scale::flagNaNs(codes, flags);
      if (exponent == Scale::kLog2Factor) return;
      const unsigned factors = kFloat16Ones + (Scale::kLog2Factor - exponent) * kFloat16Doublings;
#pragma unroll
      for (unsigned& pair : pairs) pair = multiplyFloat16Pairs(pair, factors);
    } else {
#pragma unroll
      for (int half = 0; half < 2; ++half, channel += Side::kLoadChannels / 2) {
        pairs[half] = packPair(Element::kFloat16, at(first, channel) * factor, at(second, channel) * factor);
      }
    }
  }

  // What `flags` are about.
  static constexpr Element kFlagged = kHasWordForEachLoad ? Side::kScaleType : Side::kType;

 private:
  using Code = typename Format<Side::kScaleType>::Unit;
  static constexpr unsigned kFloat16Ones = 0x3c003c00, kFloat16Doublings = 0x04000400;

  // E8M0's least becomes zero, as its float16 multiplier would anyway, and its NaN infinity.
  XQA_INLINE static float widenScale(unsigned code) {
    return Side::kScaleType == Element::kFloat8E8M0 ? __uint_as_float(code << 23)
                                                    : Format<Side::kScaleType>::widen(code);
  }

  // Channels past the vector's end are zeros, and may have any of its scales.
  XQA_INLINE static unsigned groupOf(unsigned channel) {
    constexpr bool kIsPadded = Side::kLoads * Side::kLoadChannels * kSlices > Side::kScaleCount * Side::kScaleGroup;
    return kIsPadded ? lesser<unsigned>(channel / Side::kScaleGroup, Side::kScaleCount - 1)
                     : channel / Side::kScaleGroup;
  }

  XQA_INLINE unsigned codeAt(int token, unsigned channel) const {
    return sharedAt<Code>(offset_ + token * Side::kScaleBytes + groupOf(channel) * sizeof(Code));
  }

  int offset_;
};

}  // namespace xqa::detail

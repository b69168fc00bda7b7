// How each cache format becomes tensor-core operands: a 32-bit word of it turns into pairs of 16-bit floats, exactly.
//
// A word of keys holds adjacent channels of one token, which `channelOf` pairs up. A word that ldmatrix has transposed
// holds channels of one token in its low half and of the next in its high half, and gives a pair for each channel.
#pragma once

#include "kernels/ptx.cuh"

namespace xqa::detail {

template <Element kType>
struct Widening;

template <int kPairCount, int kShift = 0>
struct WideningTraits {
  static constexpr int kPairs = kPairCount, kLog2Factor = kShift;
  static constexpr float kFactor = 1 << kLog2Factor;  // widened value x this = stored value

  // Of dependent products in K Q'. One will do where the widening between them hides their latency, or memory does.
  static constexpr int kChains = 1;

  XQA_INLINE static constexpr int channelOf(int pair, int half) { return 2 * pair + half; }

  // Where widening turns a stored NaN into a number, `flagNaNs` sets the top bit of some byte of `flags`.
  static constexpr bool kHidesNaN = false;
  XQA_INLINE static void flagNaNs(unsigned, unsigned&) {}
};

template <Element kType>
XQA_INLINE bool anyFlaggedNaN(unsigned flags) {
  return Widening<kType>::kHidesNaN && anyLane((flags & 0x80808080u) != 0);
}

struct NoWidening : WideningTraits<1> {
  template <bool kTransposed>
  XQA_INLINE static void widen(unsigned word, unsigned* pairs) {
    pairs[0] = word;
  }
};

template <>
struct Widening<Element::kFloat16> : NoWidening {};
template <>
struct Widening<Element::kBFloat16> : NoWidening {};

#if __CUDA_ARCH__ >= 890
template <>
struct Widening<Element::kFloat8E4M3> : WideningTraits<2> {
  template <bool kTransposed>
  XQA_INLINE static void widen(unsigned word, unsigned* pairs) {
    asm("{ .reg .b16 low, high; mov.b32 {low, high}, %2; cvt.rn.f16x2.e4m3x2 %0, low; cvt.rn.f16x2.e4m3x2 %1, high; }"
        : "=r"(pairs[0]), "=r"(pairs[1])
        : "r"(kTransposed ? __byte_perm(word, 0, 0x3120) : word));
  }
};
#else
// Sign-extended and shifted, the fields fall on float16's, subnormals included.
template <>
struct Widening<Element::kFloat8E4M3> : WideningTraits<2, 8> {
  template <bool kTransposed>
  XQA_INLINE static void widen(unsigned word, unsigned* pairs) {
    asm("prmt.b32 %0, %1, 0, %2;" : "=r"(pairs[0]) : "r"(word), "n"(kTransposed ? 0xa280 : 0x9180));
    asm("prmt.b32 %0, %1, 0, %2;" : "=r"(pairs[1]) : "r"(word), "n"(kTransposed ? 0xb391 : 0xb3a2));
    pairs[0] = pairs[0] << 7 & 0xbf80bf80u;
    pairs[1] = pairs[1] << 7 & 0xbf80bf80u;
  }

  // Adding one carries into the sign of a NaN alone.
  static constexpr bool kHidesNaN = true;
  XQA_INLINE static void flagNaNs(unsigned word, unsigned& flags) {
    asm("lop3.b32 %0, %0, %1, %2, 0xf6;" : "+r"(flags) : "r"(word), "r"(word + 0x01010101u));  // a | (b ^ c)
  }
};
#endif

// It is the upper byte of a float16.
template <>
struct Widening<Element::kFloat8E5M2> : WideningTraits<2> {
  template <bool kTransposed>
  XQA_INLINE static void widen(unsigned word, unsigned* pairs) {
    pairs[0] = __byte_perm(word, 0, kTransposed ? 0x2404 : 0x1404);
    pairs[1] = __byte_perm(word, 0, kTransposed ? 0x3414 : 0x3424);
  }
};

// The float16 0x64nn is 1024 + nn, and flipping the sign bit adds 128.
template <>
struct Widening<Element::kInt8> : WideningTraits<2> {
  template <bool kTransposed>
  XQA_INLINE static void widen(unsigned word, unsigned* pairs) {
    const unsigned biased = word ^ 0x80808080u;
    pairs[0] = __byte_perm(biased, 0x64, kTransposed ? 0x4240 : 0x4140);
    pairs[1] = __byte_perm(biased, 0x64, kTransposed ? 0x4341 : 0x4342);
    asm("sub.f16x2 %0, %0, %1;" : "+r"(pairs[0]) : "r"(0x64806480u));
    asm("sub.f16x2 %0, %0, %1;" : "+r"(pairs[1]) : "r"(0x64806480u));
  }
};

#if __CUDA_ARCH__ >= 1000
// The conversion takes a byte's two values, and exists only on targets such as sm_120a.
template <>
struct Widening<Element::kFloat4E2M1> : WideningTraits<4> {
  static constexpr int kChains = 2;

  template <bool kTransposed>
  XQA_INLINE static void widen(unsigned word, unsigned* pairs) {
    if constexpr (kTransposed) {
      const unsigned even = chooseBits(0x0f0f, word, word >> 12), odd = chooseBits(0xf0f00000, word, word << 12);
      pairs[0] = pairAt<0>(even), pairs[1] = pairAt<2>(odd), pairs[2] = pairAt<1>(even), pairs[3] = pairAt<3>(odd);
    } else {
      pairs[0] = pairAt<0>(word), pairs[1] = pairAt<1>(word), pairs[2] = pairAt<2>(word), pairs[3] = pairAt<3>(word);
    }
  }

 private:
  template <int kByte>
  XQA_INLINE static unsigned pairAt(unsigned word) {
    asm("{ .reg .b8 byte<4>; mov.b32 {byte0, byte1, byte2, byte3}, %0; cvt.rn.f16x2.e2m1x2 %0, byte%1; }"
        : "+r"(word)
        : "n"(kByte));
    return word;
  }
};
#else
// The magnitude's three bits go to the bottom of float16's exponent and the top of its mantissa, subnormals included.
template <>
struct Widening<Element::kFloat4E2M1> : WideningTraits<4, 14> {
  XQA_INLINE static constexpr int channelOf(int pair, int half) { return pair + 4 * half; }

  template <bool>
  XQA_INLINE static void widen(unsigned word, unsigned* pairs) {
    constexpr unsigned kFields = 0x8e008e00u;
    unsigned even,
        odd = chooseBits(0x80808080, word, word >> 3);  // a value in each byte, among bits that kFields drops
    asm("mad.lo.u32 %0, %1, 2, 0x70707070;" : "=r"(even) : "r"(word & 0x0f0f0f0fu));  // the sign carries to the top
    pairs[0] = even << 8 & kFields;
    pairs[1] = odd << 8 & kFields;
    pairs[2] = even & kFields;
    pairs[3] = odd & kFields;
  }
};
#endif

}  // namespace xqa::detail

// bfloat16 queries on bfdot, which multiplies twice as many operands as a float32 instruction.
#ifdef __aarch64__  // the linter reads every file

#include "cpu/kernel/attend.h"
#include "cpu/kernel/neon.h"
#include "cpu/kernel/rows.h"

namespace xqa::detail::cpu {
namespace {

// The upper halves of a float32 reader's operands, whose lower halves are zero.
template <typename Wide>
struct UpperHalves : Wide {
  static constexpr int kVectors = Wide::kVectors / 2;
  static XQA_INLINE void read(const Cursor& at, float32x4_t* operands) {
    float32x4_t wide[Wide::kVectors];
    Wide::read(at, wide);
    XQA_UNROLL for (int vector = 0; vector < kVectors; ++vector) {
      const auto first = bitCast<uint16x8_t>(wide[2 * vector]), second = bitCast<uint16x8_t>(wide[2 * vector + 1]);
      operands[vector] = bitCast<float32x4_t>(vuzp2q_u16(first, second));
    }
  }
};

struct BFloat16Math : Neon<BFloat16Math> {
  static constexpr Element kOperand = Element::kBFloat16;

  static XQA_INLINE Floats multiplyAdd(Floats a, Floats b, Floats sum) {
    return vbfdotq_f32(sum, bitCast<bfloat16x8_t>(a), bitCast<bfloat16x8_t>(b));
  }

  static XQA_INLINE Floats multiplyAddLane(Floats a, int lane, Floats b, Floats sum) {
    const auto words = bitCast<bfloat16x8_t>(a), pairs = bitCast<bfloat16x8_t>(b);
    return lane == 0   ? vbfdotq_laneq_f32(sum, pairs, words, 0)
           : lane == 1 ? vbfdotq_laneq_f32(sum, pairs, words, 1)
           : lane == 2 ? vbfdotq_laneq_f32(sum, pairs, words, 2)
                       : vbfdotq_laneq_f32(sum, pairs, words, 3);
  }

  static XQA_INLINE void storeOperands(char* to, Floats low, Floats high) {
    store(to, vcvtq_high_bf16_f32(vcvtq_low_bf16_f32(low), high));
  }

  static XQA_INLINE void mixTokens(const Floats* tokens, Floats* mixed) {
    const auto first = bitCast<Shorts>(tokens[0]), second = bitCast<Shorts>(tokens[1]);
    mixed[0] = bitCast<Floats>(vzip1q_u16(first, second));
    mixed[1] = bitCast<Floats>(vzip2q_u16(first, second));
  }
  static constexpr int mixedPlace(int place) { return place; }

  // fitsBFloat16 in isa.cpp keeps the rest away.
  template <Element kType, Scaling kScaling>
  static constexpr auto reader() {
    constexpr FormatTraits kTraits = Format<kType>::kTraits;
    if constexpr (kType == kOperand) {
      return Operands<BFloat16Math, 1>{};
    } else if constexpr (!kTraits.isNarrow() || (kTraits.bits == 4 && kScaling == Scaling::kFloats)) {
      return;
    } else if constexpr (kTraits.bits == 4) {
      return NibblesAsBFloat16<kType, kScaling>{};
    } else {
      return UpperHalves<decltype(Float32Math<Neon>::template reader<kType, kScaling>())>{};
    }
  }
};

}  // namespace

const Kernels kNeonBFloat16Kernels{attend<BFloat16Math>, readRow<BFloat16Math>, writeRow<BFloat16Math>};

}  // namespace xqa::detail::cpu

#endif

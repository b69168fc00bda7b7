// INT8 keys on sdot. It multiplies bytes, so even words take a query's high bytes and odd words its low ones.
#ifdef __aarch64__  // the linter reads every file

#include "cpu/kernel/integer_keys.h"
#include "cpu/kernel/neon.h"

namespace xqa::detail::cpu {
namespace {

struct Dot : Neon<Dot> {
  static XQA_INLINE Ints readKeys(const char* from) {
    const Ints words = vcombine_s32(load<int32x2_t>(from), int32x2_t{});
    return vzip1q_s32(words, words);
  }
  static XQA_INLINE void orderQuery(const int16_t* values, int16_t* operands) {
    const auto whole = load<int16x8_t>(values);
    const auto high = bitCast<int32x2_t>(vrshrn_n_s16(whole, 8)), low = bitCast<int32x2_t>(vmovn_s16(whole));
    store(operands, vcombine_s32(vzip1_s32(high, low), vzip2_s32(high, low)));
  }
  static XQA_INLINE Ints dot(Ints sum, Ints query, Ints keys) {
    return vdotq_s32(sum, bitCast<int8x16_t>(query), bitCast<int8x16_t>(keys));
  }
  static XQA_INLINE Floats toFloats(Ints sum) { return vcvtq_f32_s32(sum) * Floats{256, 1, 256, 1}; }
};

}  // namespace

const IntegerKeys kNeonDotKeys = IntegerProduct<Dot>::upTo(kMaxRowsPerHead / kQuad);

}  // namespace xqa::detail::cpu

#endif

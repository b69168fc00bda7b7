// INT8 keys on vpdpwssd.
#include "cpu/kernel/avx512.h"
#include "cpu/kernel/integer_keys.h"

namespace xqa::detail::cpu {
namespace {

struct Vnni : Avx512 {
  static XQA_INLINE Ints readKeys(const char* from) { return bitCast<Ints>(_mm512_cvtepi8_epi16(load<__m256i>(from))); }
  static XQA_INLINE void orderQuery(const int16_t* values, int16_t* operands) { store(operands, load<Ints>(values)); }
  static XQA_INLINE Ints dot(Ints sum, Ints query, Ints keys) {
    return bitCast<Ints>(_mm512_dpwssd_epi32(bitCast<__m512i>(sum), bitCast<__m512i>(query), bitCast<__m512i>(keys)));
  }
  static XQA_INLINE Floats toFloats(Ints sum) { return __builtin_convertvector(sum, Floats); }
};

}  // namespace

const IntegerKeys kVnniKeys = IntegerProduct<Vnni>::upTo(/*quads=*/2);

}  // namespace xqa::detail::cpu

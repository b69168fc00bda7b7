// Integer arithmetic. The simulator is built with -fwrapv, so signed results wrap as they do in PTX.
#include <algorithm>
#include <limits>

#include "instructions/lanewise.h"
#include "instructions/numbers.h"

namespace ptxsim {
namespace {

using Wide = __int128;

template <class T>
using Twice = std::conditional_t<
    std::is_signed_v<T>, std::conditional_t<sizeof(T) == 2, s32, std::conditional_t<sizeof(T) == 4, s64, __int128>>,
    std::conditional_t<sizeof(T) == 2, u32, std::conditional_t<sizeof(T) == 4, u64, unsigned __int128>>>;

Wide valueOf(u64 extended, Type type) { return type.isSigned() ? Wide{static_cast<s64>(extended)} : Wide{extended}; }

// The rare forms: carries in and out (add.cc, addc, subc, madc), saturation and 24-bit products.
void extendedArithmetic(Decoder& d, Type type) {
  const std::string_view opcode = d.opcode();
  const bool multiplies = opcode[0] == 'm', subtracts = opcode[0] == 's', narrow = opcode.back() == '4';
  const bool carry_in = opcode.back() == 'c', carry_out = d.take("cc"), saturates = !multiplies && d.take("sat");
  const int product_shift = multiplies && d.needOneOf({"lo", "hi"}) == 1 ? (narrow ? 16 : type.bits) : 0;
  const Reg to = d.target(type), a = d.source(type), factor = multiplies ? d.source(type) : d.constant(1, type);
  const Reg b = opcode == "mul24" ? d.constant(0, type) : d.source(type);
  const Type factor_type{type.kind, static_cast<u8>(narrow ? 24 : type.bits)};
  d.emit([=](Warp& warp, Lanes lanes) {
    Integers left, right, addend;
    readIntegers(warp, a, factor_type, left);
    readIntegers(warp, factor, factor_type, right);
    readIntegers(warp, b, type, addend);
    const u64 mask = lowBits(type.bits);
    for (const int lane : EachLane{lanes}) {
      Wide x = valueOf(left[lane], type) * valueOf(right[lane], type) >> product_shift, y = valueOf(addend[lane], type);
      if (!saturates) x &= mask, y &= mask;
      y += carry_in && has(warp.carry, lane) ? 1 : 0;
      const Wide result = subtracts ? x - y : x + y;
      if (carry_out) warp.carry = (warp.carry & ~only(lane)) | (result >> type.bits != 0 ? only(lane) : 0);
      warp.set(to, lane, static_cast<u64>(saturates ? std::clamp<Wide>(result, INT32_MIN, INT32_MAX) : result));
    }
  });
}

void divide(Decoder& d, Type type, bool remainder) {
  const Reg to = d.target(type), a = d.source(type), b = d.source(type);
  d.emit([=](Warp& warp, Lanes lanes) {
    Integers left, right;
    readIntegers(warp, a, type, left);
    readIntegers(warp, b, type, right);
    u64 result = 0;
    int previous = -1;
    for (const int lane : EachLane{lanes}) {
      const u64 x = left[lane], y = right[lane];
      if (previous < 0 || x != left[previous] || y != right[previous]) {
        u64 quotient = 0;
        if (y != 0 && !type.isSigned()) quotient = x / y;
        if (y != 0 && type.isSigned()) quotient = y == ~u64{0} ? -x : static_cast<s64>(x) / static_cast<s64>(y);
        // The manual leaves division by zero unspecified.
        result = y == 0 ? kWidePoison : remainder ? x - quotient * y : quotient;
      }
      warp.set(to, lane, result);
      previous = lane;
    }
  });
}

void multiply(Decoder& d, Type type, bool adds) {
  enum { kLow, kHigh };
  const int half = d.needOneOf({"lo", "hi", "wide"});
  if (half == kLow) {
    return withWidth(type, [&](auto zero) {
      using T = decltype(zero);
      if (adds) return lanewise(d, [](T a, T b, T c) -> T { return a * b + c; });
      lanewise(d, [](T a, T b) -> T { return a * b; });
    });
  }
  withInteger(type, [&](auto zero) {
    using T = decltype(zero);
    using W = Twice<T>;
    if (half == kHigh && adds) return lanewise(d, [](T a, T b, T c) -> T { return (W{a} * b >> 8 * sizeof(T)) + c; });
    if (half == kHigh) return lanewise(d, [](T a, T b) -> T { return W{a} * b >> 8 * sizeof(T); });
    if constexpr (sizeof(T) < 8) {
      if (adds) return lanewise(d, [](T a, T b, W c) -> W { return W{a} * b + c; });
      return lanewise(d, [](T a, T b) -> W { return W{a} * b; });
    }
    Decoder::unsupported("a 128-bit product");
  });
}

void dotProduct(Decoder& d) {
  const bool a_signed = d.type().isSigned(), b_signed = d.type().isSigned();
  lanewise(d, [=](u32 a, u32 b, u32 sum) -> u32 {
    const auto byte = [](u32 word, int i, bool is_signed) {
      const auto value = static_cast<s32>(word >> 8 * i & 0xFF);
      return is_signed ? (value ^ 0x80) - 0x80 : value;
    };
    for (int i = 0; i < 4; ++i) sum += byte(a, i, a_signed) * byte(b, i, b_signed);
    return sum;
  });
}

void wrapping(Decoder& d, Type type) {
  withWidth(type, [&](auto zero) {
    using T = decltype(zero);
    using S = std::make_signed_t<T>;
    if (d.opcode() == "add") return lanewise(d, [](T a, T b) -> T { return a + b; });
    if (d.opcode() == "sub") return lanewise(d, [](T a, T b) -> T { return a - b; });
    if (d.opcode() == "neg") return lanewise(d, [](T a) -> T { return -a; });
    lanewise(d, [](S a) -> S { return a < 0 ? -a : a; });
  });
}

void extremum(Decoder& d, Type type, bool greatest) {
  const bool relu = d.take("relu");
  withInteger(type, [&](auto zero) {
    using T = decltype(zero);
    const T floor = relu ? 0 : std::numeric_limits<T>::min();
    lanewise(d, [=](T a, T b) -> T { return std::max<T>(floor, greatest ? std::max(a, b) : std::min(a, b)); });
  });
}

}  // namespace

bool decodeInteger(Decoder& d) {
  const std::string_view opcode = d.opcode();
  const bool additive = opcode == "add" || opcode == "sub";
  if (opcode == "addc" || opcode == "subc" || opcode == "madc" || opcode == "mul24" || opcode == "mad24" ||
      ((additive || opcode == "mad") && (d.has("cc") || d.has("sat")))) {
    extendedArithmetic(d, d.type());
  } else if (additive || opcode == "neg" || opcode == "abs") {
    wrapping(d, d.type());
  } else if (opcode == "mul" || opcode == "mad") {
    multiply(d, d.type(), opcode == "mad");
  } else if (opcode == "div" || opcode == "rem") {
    divide(d, d.type(), opcode == "rem");
  } else if (opcode == "min" || opcode == "max") {
    extremum(d, d.type(), opcode == "max");
  } else if (opcode == "dp4a") {
    dotProduct(d);
  } else {
    return false;
  }
  return true;
}

}  // namespace ptxsim

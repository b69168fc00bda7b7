// Floating-point arithmetic in every precision.
#include <cmath>

#include "instructions/lanewise.h"
#include "instructions/numbers.h"

namespace ptxsim {
namespace {

// Computes in doubles, one half of a packed type at a time, then rounds once. Missing operands are zero.
template <class Function>
void throughDoubles(Decoder& d, Type type, FloatMode mode, int inputs, const Function& function) {
  if (type.partBits() == 64 && mode.rounding != Rounding::kNearest) Decoder::unsupported("directed rounding of .f64");
  const Reg to = d.target(type);
  std::array<Reg, 3> from;
  for (int i = 0; i < inputs; ++i) from[i] = d.source(type);
  d.emit([=](Warp& warp, Lanes lanes) {
    Integers packed;
    std::array<Floats, 3> in = {};
    for (int part = 0; part < type.parts; ++part) {
      for (int i = 0; i < inputs; ++i) readFloats(warp, from[i], type, part, mode.flush, in[i]);
      for (int lane = 0; lane < kWarpSize; ++lane) in[0][lane] = function(in[0][lane], in[1][lane], in[2][lane]);
      packFloats(in[0], type, part, mode, packed);
    }
    writeIntegers(warp, to, type, packed, lanes);
  });
}

template <class T>
void nativeArithmetic(Decoder& d) {
  if (d.opcode() == "add") return lanewise(d, [](T a, T b) -> T { return a + b; });
  if (d.opcode() == "sub") return lanewise(d, [](T a, T b) -> T { return a - b; });
  if (d.opcode() == "mul") return lanewise(d, [](T a, T b) -> T { return a * b; });
  lanewise(d, [](T a, T b, T c) -> T { return std::fma(a, b, c); });
}

void arithmetic(Decoder& d, Type type) {
  const FloatMode mode = FloatMode::take(d);
  const bool plain = mode.rounding == Rounding::kNearest && !mode.flush && !mode.saturate && !mode.relu;
  if (plain && type.parts == 1 && type.bits == 32) return nativeArithmetic<float>(d);
  if (plain && type.parts == 1 && type.bits == 64) return nativeArithmetic<double>(d);

  // Products of narrower formats are exact as doubles. Rounding down, a sum that cancels is -0, hence the mirror.
  const double mirror = mode.rounding == Rounding::kDown ? -1 : 1;
  if (d.opcode() == "mul") return throughDoubles(d, type, mode, 2, [](double a, double b, double) { return a * b; });
  if (d.opcode() == "add" || d.opcode() == "sub") {
    const double sign = d.opcode() == "sub" ? -mirror : mirror;
    return throughDoubles(d, type, mode, 2,
                          [=](double a, double b, double) { return mirror * sumRoundedToOdd(mirror * a, sign * b); });
  }
  throughDoubles(d, type, mode, 3,
                 [=](double a, double b, double c) { return mirror * sumRoundedToOdd(mirror * a * b, mirror * c); });
}

void divide(Decoder& d, Type type) {
  const bool approximate = d.takeOneOf({"full", "approx"}) == 1;
  throughDoubles(d, type, FloatMode::take(d), 2, [=](double a, double b, double) {
    return approximate && std::fabs(b) > 0x1p126 ? a * std::copysign(0.0, b) : a / b;
  });
}

// tanh.approx promises only 11 bits, few enough to matter, so it gets no more.
double coarseTanh(double x) {
  int exponent = 0;
  const double fraction = std::frexp(std::tanh(x), &exponent);
  return std::fabs(x) < 0x1p-126 ? x : std::ldexp(std::nearbyint(std::ldexp(fraction, 11)), exponent - 11);
}

using Unary = double (*)(double);

Unary unaryNamed(std::string_view opcode) {
  if (opcode == "ex2") return [](double x) { return std::exp2(x); };
  if (opcode == "lg2") return [](double x) { return std::log2(x); };
  if (opcode == "rcp") return [](double x) { return 1 / x; };
  if (opcode == "sqrt") return [](double x) { return std::sqrt(x); };
  if (opcode == "rsqrt") return [](double x) { return 1 / std::sqrt(x); };
  if (opcode == "sin") return [](double x) { return std::sin(x); };
  if (opcode == "cos") return [](double x) { return std::cos(x); };
  if (opcode == "neg") return [](double x) { return -x; };
  if (opcode == "abs") return [](double x) { return std::fabs(x); };
  return opcode == "tanh" ? coarseTanh : nullptr;
}

// A NaN loses unless `spread_nan`, and -0 is below +0.
template <class T>
T extreme(T a, T b, bool greatest, bool spread_nan) {
  using Bits = std::conditional_t<sizeof(T) == 8, u64, u32>;
  const Bits x = bitCast<Bits>(a), y = bitCast<Bits>(b);
  const T tie = bitCast<T>(greatest ? x & y : x | y);
  const T ordered = a == b ? tie : (a > b) == greatest ? a : b;
  const T if_nan = std::isnan(a) == spread_nan ? a : b;
  return std::isunordered(a, b) ? if_nan : ordered;
}

void extremum(Decoder& d, Type type) {
  const bool greatest = d.opcode() == "max", spread_nan = d.take("NaN");
  const FloatMode mode = FloatMode::take(d);
  if (d.take("xorsign")) {
    d.need("abs");
    return throughDoubles(d, type, mode, 2, [=](double a, double b, double) {
      const double magnitude = extreme(std::fabs(a), std::fabs(b), greatest, spread_nan);
      return std::signbit(a) != std::signbit(b) ? -magnitude : magnitude;
    });
  }
  const int inputs = d.operandsLeft() == 4 ? 3 : 2;
  if (inputs == 2 && type.bits == 32 && type.parts == 1 && !mode.flush && greatest && !spread_nan) {
    return lanewise(d, [](float a, float b) -> float { return extreme(a, b, true, false); });
  }
  throughDoubles(d, type, mode, inputs, [=](double a, double b, double c) {
    const double first = extreme(a, b, greatest, spread_nan);
    return inputs == 3 ? extreme(first, c, greatest, spread_nan) : first;
  });
}

}  // namespace

bool decodeFloat(Decoder& d) {
  if (!d.hasType() || !d.peekType().isFloat()) return false;
  const std::string_view opcode = d.opcode();
  if (opcode == "add" || opcode == "sub" || opcode == "mul" || opcode == "fma" || opcode == "mad") {
    arithmetic(d, d.type());
  } else if (opcode == "div") {
    divide(d, d.type());
  } else if (opcode == "min" || opcode == "max") {
    extremum(d, d.type());
  } else if (opcode == "copysign") {
    if (d.type().bits == 32) {
      lanewise(d, [](float sign, float value) -> float { return std::copysign(value, sign); });
    } else {
      lanewise(d, [](double sign, double value) -> double { return std::copysign(value, sign); });
    }
  } else if (const Unary function = unaryNamed(opcode)) {
    d.take("approx");
    const Type type = d.type();
    throughDoubles(d, type, FloatMode::take(d), 1, [=](double a, double, double) { return function(a); });
  } else {
    return false;
  }
  return true;
}

}  // namespace ptxsim

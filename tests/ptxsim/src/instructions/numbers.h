// Moves whole registers to and from wide forms (doubles, 64-bit integers) in which any type can be worked on exactly.
#pragma once

#include "instructions/families.h"

namespace ptxsim {

using Floats = PerLane<double>;
using Integers = PerLane<u64>;

enum class Rounding : u8 { kNearest, kTowardZero, kDown, kUp };  // In the order .rn, .rz, .rm, .rp.

// What an instruction's modifiers say about its floating-point results.
struct FloatMode {
  Rounding rounding = Rounding::kNearest;
  bool flush = false;        // .ftz
  bool saturate = false;     // .sat
  bool relu = false;         // .relu
  bool keep_finite = false;  // .satfinite

  static FloatMode take(Decoder& d);
};

// Extended by the type's signedness.
void readIntegers(const Warp& warp, Reg reg, Type type, Integers& values);
// Cut to the type, then extended to the register's width.
void writeIntegers(const Warp& warp, Reg reg, Type type, Integers& values, Lanes lanes);

// `part` picks a half of a packed type.
void readFloats(const Warp& warp, Reg reg, Type type, int part, bool flush, Floats& values);
// Rounds `values` into that part of `packed`. Part 0 must come first.
void packFloats(Floats& values, Type type, int part, FloatMode mode, Integers& packed);

// A sum whose last bit is set if it is inexact, so that rounding it to a narrower format rounds only once.
inline double sumRoundedToOdd(double a, double b) {
  const double sum = a + b, from_b = sum - a;
  const double error = (a - (sum - from_b)) + (b - from_b);
  const u64 inexact = (error < 0) | (error > 0), bits = bitCast<u64>(sum);
  const u64 rounded_outward = inexact & (bits ^ bitCast<u64>(error)) >> 63;
  return bitCast<double>((bits - rounded_outward) | inexact);
}

}  // namespace ptxsim

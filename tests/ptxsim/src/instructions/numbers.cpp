#include "instructions/numbers.h"

#include <cmath>

namespace ptxsim {
namespace {

constexpr u64 kDoubleFraction = 52, kDoubleBias = 1023, kDoubleSign = u64{1} << 63;
constexpr u64 kDoubleInfinity = u64{0x7FF} << kDoubleFraction;

u64 biasOf(Format format) { return lowBits(format.exponent_bits - 1); }
u64 magnitudeMask(Format format) { return lowBits(format.exponent_bits + format.fraction_bits); }

// The first code that is not a finite number.
u64 endOfFinite(Format format) {
  if (!format.has_nan) return magnitudeMask(format) + 1;
  return format.has_infinity ? lowBits(format.exponent_bits) << format.fraction_bits : magnitudeMask(format);
}

double powerOfTwo(u64 biased_exponent) { return bitCast<double>(biased_exponent << kDoubleFraction); }

void extend(Integers& values, Type type) {
  const int spare = 64 - type.bits;
  if (type.isSigned()) {
    for (u64& value : values) value = static_cast<s64>(value << spare) >> spare;
  } else {
    for (u64& value : values) value = value << spare >> spare;
  }
}

void flushSubnormals(Floats& values, Format format) {
  const double least_normal = powerOfTwo(kDoubleBias + 1 - biasOf(format));
  for (double& value : values) value = std::fabs(value) < least_normal ? value * 0 : value;
}

void encode(const Floats& values, Format format, FloatMode mode, Integers& codes) {
  const u64 least_exponent = kDoubleBias + 1 - biasOf(format);
  const u64 past_range = (kDoubleBias + biasOf(format) + 2) << kDoubleFraction;
  const u64 end = endOfFinite(format), nan = magnitudeMask(format);
  const u64 fraction_bits = format.fraction_bits, sign_position = format.exponent_bits + fraction_bits;
  const u64 directed = mode.rounding != Rounding::kNearest ? 1 : 0, keep_finite = mode.keep_finite ? 1 : 0;
  const u64 up = mode.rounding == Rounding::kUp ? 1 : 0, down = mode.rounding == Rounding::kDown ? 1 : 0;
  for (int lane = 0; lane < kWarpSize; ++lane) {
    const u64 bits = bitCast<u64>(values[lane]), negative = bits >> 63, absolute = bits & ~kDoubleSign;
    const u64 magnitude = absolute < past_range ? absolute : past_range;
    const u64 own_exponent = magnitude >> kDoubleFraction;
    const u64 exponent = own_exponent > least_exponent ? own_exponent : least_exponent;
    // Adding a number whose last place is the format's rounds to nearest even, and leaves the significand at the end.
    const double anchor = powerOfTwo(exponent + kDoubleFraction - fraction_bits);
    const double sum = bitCast<double>(magnitude) + anchor;
    const u64 nearest = bitCast<u64>(sum - anchor);
    u64 code = ((exponent - least_exponent) << fraction_bits) + (bitCast<u64>(sum) - bitCast<u64>(anchor));

    const u64 outward = (negative & down) | (~negative & up), inward = directed & ~outward;
    code += (nearest < magnitude ? outward : 0) - (nearest > magnitude ? inward : 0);
    const u64 limit = end - (keep_finite | (absolute < kDoubleInfinity ? inward : 0));
    code = (code < limit ? code : limit) | negative << sign_position;
    codes[lane] = absolute > kDoubleInfinity ? nan : code;
  }
}

}  // namespace

FloatMode FloatMode::take(Decoder& d) {
  const int rounding = d.takeOneOf({"rn", "rz", "rm", "rp"});
  return {static_cast<Rounding>(rounding < 0 ? 0 : rounding), d.take("ftz"), d.take("sat"), d.take("relu"),
          d.take("satfinite")};
}

void readIntegers(const Warp& warp, Reg reg, Type type, Integers& values) {
  if (reg.bits > 32) {
    std::memcpy(values.data(), warp.row<u64>(reg), sizeof values);
  } else {
    const u32* words = warp.row<u32>(reg);
    u64* __restrict wide = values.data();
    for (int lane = 0; lane < kWarpSize; ++lane) wide[lane] = words[lane];
  }
  extend(values, type);
}

void writeIntegers(const Warp& warp, Reg reg, Type type, Integers& values, Lanes lanes) {
  if (reg.bits > type.bits) extend(values, type);
  if (reg.bits > 32) return warp.write(reg, values.data(), lanes);
  PerLane<u32> words;
  for (int lane = 0; lane < kWarpSize; ++lane) words[lane] = static_cast<u32>(values[lane]);
  warp.write(reg, words.data(), lanes);
}

void readFloats(const Warp& warp, Reg reg, Type type, int part, bool flush, Floats& values) {
  Integers codes;
  readIntegers(warp, reg, type, codes);
  const Format format = type.format;
  const u64 shift = part * type.partBits();
  if (type.partBits() == 64) {
    values = bitCast<Floats>(codes);
  } else if (type.partBits() == 32) {
    for (int lane = 0; lane < kWarpSize; ++lane) values[lane] = bitCast<float>(static_cast<u32>(codes[lane] >> shift));
  } else {
    const double rebias = powerOfTwo(2 * kDoubleBias - biasOf(format));
    const u64 mask = magnitudeMask(format), end = endOfFinite(format);
    const u64 widen = kDoubleFraction - format.fraction_bits, to_sign = 64 - type.partBits();
    for (int lane = 0; lane < kWarpSize; ++lane) {
      const u64 code = codes[lane] >> shift, magnitude = code & mask;
      const u64 finite = bitCast<u64>(bitCast<double>(magnitude << widen) * rebias);
      values[lane] =
          bitCast<double>(finite | (magnitude < end ? 0 : kDoubleInfinity) | (code << to_sign & kDoubleSign));
    }
  }
  if (flush) flushSubnormals(values, format);
}

void packFloats(Floats& values, Type type, int part, FloatMode mode, Integers& packed) {
  if (mode.saturate) {
    for (double& value : values) value = value > 1 ? 1 : value > 0 ? value : 0;
  }
  if (mode.relu) {
    for (double& value : values) value = value <= 0 ? 0 : value;
  }
  if (mode.flush) flushSubnormals(values, type.format);
  Integers codes;
  if (type.partBits() == 64) {
    codes = bitCast<Integers>(values);
  } else {
    encode(values, type.format, mode, codes);
  }
  const u64 shift = part * type.partBits();
  if (part == 0) packed = {};
  for (int lane = 0; lane < kWarpSize; ++lane) packed[lane] |= codes[lane] << shift;
}

}  // namespace ptxsim

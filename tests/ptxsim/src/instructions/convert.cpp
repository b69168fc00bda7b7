// mov and cvt, and conversion between address spaces.
#include <algorithm>
#include <cmath>

#include "instructions/lanewise.h"
#include "instructions/numbers.h"

namespace ptxsim {
namespace {

Type pieceOf(Type whole, const Operand& list) { return {Type::kBits, static_cast<u8>(whole.bits / list.items.size())}; }
bool isVector(const Operand& operand) { return operand.kind == Operand::kList && operand.items.size() > 1; }

void unpack(Decoder& d, Type type) {
  const Type piece = pieceOf(type, d.peek());
  const Regs to = d.targets(piece, type.bits / piece.bits);
  const Reg from = d.source(type);
  d.emit([=](Warp& warp, Lanes lanes) {
    Integers values;
    readIntegers(warp, from, type, values);
    for (const Reg reg : to) {
      writeIntegers(warp, reg, piece, values, lanes);
      for (u64& value : values) value >>= piece.bits;
    }
  });
}

void pack(Decoder& d, Type type, Reg to) {
  const Type piece = pieceOf(type, d.peek());
  const Regs from = d.sources(piece, type.bits / piece.bits);
  d.emit([=](Warp& warp, Lanes lanes) {
    Integers packed = {}, values;
    for (int i = 0; i < from.count; ++i) {
      readIntegers(warp, from[i], piece, values);
      for (int lane = 0; lane < kWarpSize; ++lane) packed[lane] |= values[lane] << i * piece.bits;
    }
    writeIntegers(warp, to, type, packed, lanes);
  });
}

void move(Decoder& d) {
  const Type type = d.type();
  if (isVector(d.peek())) return unpack(d, type);
  const Reg to = d.target(type);
  if (isVector(d.peek())) return pack(d, type, to);
  if (type.kind == Type::kPredicate) {
    d.emit([to, from = d.predicate()](Warp& warp, Lanes lanes) { warp.setPredicate(to, warp.test(from), lanes); });
    return;
  }
  d.emit([to, from = d.source(type)](Warp& warp, Lanes lanes) {
     if (to.word != from.word) warp.write(to, warp.row<u32>(from), lanes);
   }).role = Instruction::kMove;
}

u64 greatestOf(Type type) { return lowBits(type.bits - (type.isSigned() ? 1 : 0)); }
s64 leastOf(Type type) { return type.isSigned() ? static_cast<s64>(~greatestOf(type)) : 0; }

u64 saturate(u64 value, Type from, Type to) {
  if (from.isSigned() && static_cast<s64>(value) < 0) return std::max(static_cast<s64>(value), leastOf(to));
  return std::min(value, greatestOf(to));
}

void roundToIntegers(Floats& values, Rounding rounding) {
  for (double& value : values) {
    switch (rounding) {
      case Rounding::kNearest:
        value = std::nearbyint(value);
        break;
      case Rounding::kTowardZero:
        value = std::trunc(value);
        break;
      case Rounding::kDown:
        value = std::floor(value);
        break;
      case Rounding::kUp:
        value = std::ceil(value);
        break;
    }
  }
}

u64 toInteger(double whole, Type from, Type to) {
  if (std::isnan(whole)) return from.bits == 64 || to.bits == 64 ? u64{1} << (to.bits - 1) : 0;
  if (whole >= static_cast<double>(greatestOf(to))) return greatestOf(to);
  if (whole <= static_cast<double>(leastOf(to))) return leastOf(to);
  return whole < 0 ? static_cast<s64>(whole) : static_cast<u64>(whole);
}

double toDouble(u64 value, Type from, Type to) {
  const u64 upper = value >> 32;
  const double high =
      (from.isSigned() ? static_cast<double>(static_cast<s32>(upper)) : static_cast<u32>(upper)) * 0x1p32;
  const double low = static_cast<u32>(value);
  return to.bits == 64 ? high + low : sumRoundedToOdd(high, low);
}

void convertToInteger(Decoder& d, Type to_type, Type from_type) {
  const Reg to = d.target(to_type, Decoder::kOrWider), from = d.source(from_type, Decoder::kOrWider);
  const bool saturates = d.take("sat");
  if (!from_type.isFloat()) {
    d.emit([=](Warp& warp, Lanes lanes) {
      Integers values;
      readIntegers(warp, from, from_type, values);
      if (saturates) {
        for (u64& value : values) value = saturate(value, from_type, to_type);
      }
      writeIntegers(warp, to, to_type, values, lanes);
    });
    return;
  }
  const auto rounding = static_cast<Rounding>(d.needOneOf({"rni", "rzi", "rmi", "rpi"}));
  d.emit([=, flush = d.take("ftz")](Warp& warp, Lanes lanes) {
    Floats values;
    Integers results;
    readFloats(warp, from, from_type, 0, flush, values);
    roundToIntegers(values, rounding);
    for (int lane = 0; lane < kWarpSize; ++lane) results[lane] = toInteger(values[lane], from_type, to_type);
    writeIntegers(warp, to, to_type, results, lanes);
  });
}

void convertToFloat(Decoder& d, Type to_type, Type from_type) {
  const int integer_rounding = d.takeOneOf({"rni", "rzi", "rmi", "rpi"});
  FloatMode mode = FloatMode::take(d);
  if (to_type.partBits() == 64 && from_type.bits == 64 && mode.rounding != Rounding::kNearest) {
    Decoder::unsupported("directed rounding of .f64");
  }
  // .ftz concerns only .f32.
  const bool flush_input = mode.flush && from_type.partBits() == 32;
  mode.flush = mode.flush && to_type.partBits() == 32;
  const Reg to = d.target(to_type, Decoder::kOrWider);
  // Of two sources, the first goes to the upper half.
  const Reg upper = d.source(from_type, Decoder::kOrWider);
  const Reg lower = to_type.parts > from_type.parts ? d.source(from_type) : upper;
  d.emit([=](Warp& warp, Lanes lanes) {
    Floats values;
    Integers packed;
    for (int part = 0; part < to_type.parts; ++part) {
      if (from_type.isFloat()) {
        readFloats(warp, part == 0 ? lower : upper, from_type, part % from_type.parts, flush_input, values);
      } else {
        readIntegers(warp, upper, from_type, packed);
        for (int lane = 0; lane < kWarpSize; ++lane) values[lane] = toDouble(packed[lane], from_type, to_type);
      }
      if (integer_rounding >= 0) roundToIntegers(values, static_cast<Rounding>(integer_rounding));
      packFloats(values, to_type, part, mode, packed);
    }
    writeIntegers(warp, to, to_type, packed, lanes);
  });
}

void convertAddress(Decoder& d) {
  const bool from_generic = d.take("to");
  const Space space = d.space();
  d.need("u64");
  lanewise(d,
           [window = from_generic ? fromGeneric(space, 0) : toGeneric(space, 0)](u64 a) -> u64 { return a + window; });
}

void testSpace(Decoder& d) {
  const Space space = d.space();
  if (space == Space::kConst) Decoder::unsupported("telling constant from global addresses");
  const Reg to = d.target(kPred), address = d.source(kB64);
  d.emit([=](Warp& warp, Lanes lanes) {
    for (const int lane : EachLane{lanes}) {
      warp.setPredicate(to, spaceOfGeneric(warp.get(address, lane)) == space ? kAllLanes : 0, only(lane));
    }
  });
}

}  // namespace

bool decodeConvert(Decoder& d) {
  const std::string_view opcode = d.opcode();
  if (opcode == "mov") {
    move(d);
  } else if (opcode == "cvt") {
    const Type to = d.type(), from = d.type();
    (to.isFloat() ? convertToFloat : convertToInteger)(d, to, from);
  } else if (opcode == "cvta") {
    convertAddress(d);
  } else if (opcode == "isspacep") {
    testSpace(d);
  } else {
    return false;
  }
  return true;
}

}  // namespace ptxsim

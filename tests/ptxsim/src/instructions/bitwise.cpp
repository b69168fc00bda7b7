// Logic, shifts, bit fields and byte permutation.
#include <algorithm>

#include "instructions/lanewise.h"

namespace ptxsim {
namespace {

template <class Operation>
void logic(Decoder& d, const Operation& operation) {
  const Type type = d.type();
  if (type.kind != Type::kPredicate) {
    return withWidth(type, [&](auto zero) {
      using T = decltype(zero);
      lanewise(d, [=](T a, T b) -> T { return operation(a, b); });
    });
  }
  const Reg to = d.target(kPred);
  const Predicate a = d.predicate(), b = d.predicate();
  d.emit([=](Warp& warp, Lanes lanes) { warp.setPredicate(to, operation(warp.test(a), warp.test(b)), lanes); });
}

void invert(Decoder& d) {
  const Type type = d.type();
  if (type.kind != Type::kPredicate) {
    return withWidth(type, [&](auto zero) {
      using T = decltype(zero);
      if (d.opcode() == "cnot") return lanewise(d, [](T a) -> T { return a == 0; });
      lanewise(d, [](T a) -> T { return ~a; });
    });
  }
  const Reg to = d.target(kPred);
  const Predicate a = d.predicate();
  d.emit([=](Warp& warp, Lanes lanes) { warp.setPredicate(to, ~warp.test(a), lanes); });
}

[[gnu::always_inline]] inline u32 lookUp(u32 a, u32 b, u32 c, u32 table) {
  const auto pick = [](u32 which, u32 zero, u32 one) { return (which & one) | (~which & zero); };
  const auto byC = [&](int row) { return pick(c, -(table >> row & 1), -(table >> (row + 1) & 1)); };
  return pick(a, pick(b, byC(0), byC(2)), pick(b, byC(4), byC(6)));
}

void lookUpTable(Decoder& d) {
  d.need("b32");
  const int combiner = d.takeOneOf({"and", "or"});
  if (combiner < 0) return lanewise(d, [](u32 a, u32 b, u32 c, u32 table) -> u32 { return lookUp(a, b, c, table); });
  const std::pair<Reg, Reg> targets = d.targetAndPredicate(kB32);
  const Reg to = targets.first, combined = targets.second;
  const Reg a = d.source(kB32), b = d.source(kB32), c = d.source(kB32);
  const auto table = static_cast<u32>(d.immediate());
  d.emit([=, other = d.predicate()](Warp& warp, Lanes lanes) {
    for (const int lane : EachLane{lanes}) {
      warp.set(to, lane, lookUp(warp.get(a, lane), warp.get(b, lane), warp.get(c, lane), table));
    }
    const Lanes nonzero = ~lanesHolding(warp.row<u32>(to), 0U);
    warp.setPredicate(combined, combiner == 0 ? nonzero & warp.test(other) : nonzero | warp.test(other), lanes);
  });
}

// Amounts beyond the width are clamped to it.
void shift(Decoder& d) {
  const Type type = d.type();
  withWidth(type, [&](auto zero) {
    using T = decltype(zero);
    using S = std::make_signed_t<T>;
    constexpr u32 kLast = 8 * sizeof(T) - 1;
    if (d.opcode() == "shl") return lanewise(d, [](T a, u32 n) -> T { return (n > kLast ? 0 : a) << (n & kLast); });
    if (type.isSigned()) return lanewise(d, [](S a, u32 n) -> S { return a >> (n > kLast ? kLast : n); });
    lanewise(d, [](T a, u32 n) -> T { return (n > kLast ? 0 : a) >> (n & kLast); });
  });
}

bool takeClamp(Decoder& d) { return d.needOneOf({"wrap", "clamp"}) == 1; }
u32 amount(u32 n, bool clamp) { return clamp ? std::min(n, 32U) : n % 32; }

void funnelShift(Decoder& d) {
  const bool left = d.needOneOf({"r", "l"}) == 1, clamp = takeClamp(d);
  d.need("b32");
  lanewise(d, [=](u32 low, u32 high, u32 n) -> u32 {
    return (u64{high} << 32 | low) >> (left ? 32 - amount(n, clamp) : amount(n, clamp));
  });
}

[[gnu::always_inline]] inline u32 permuteBytes(u32 a, u32 b, u32 selectors) {
  const auto byte = [&](u32 position) {
    const u32 selector = selectors >> 4 * position;
    const u32 value = ((selector & 4) != 0 ? b : a) >> 8 * (selector & 3) & 0xFF;
    return ((selector & 8) != 0 ? (value >> 7) * 0xFF : value) << 8 * position;
  };
  return byte(0) | byte(1) | byte(2) | byte(3);
}

void permute(Decoder& d) {
  // Each mode's four selectors, for c[1:0] from 3 down to 0.
  static constexpr u64 kModes[] = {0x6543'5432'4321'3210, 0x0123'7012'6701'5670, 0x3333'2222'1111'0000,
                                   0x3333'3222'3211'3210, 0x3210'2210'1110'0000, 0x3232'1010'3232'1010};
  d.need("b32");
  const int mode = d.takeOneOf({"f4e", "b4e", "rc8", "ecl", "ecr", "rc16"});
  if (mode < 0) return lanewise(d, [](u32 a, u32 b, u32 c) -> u32 { return permuteBytes(a, b, c); });
  lanewise(d, [table = kModes[mode]](u32 a, u32 b, u32 c) -> u32 { return permuteBytes(a, b, table >> 16 * (c & 3)); });
}

u64 extractField(u64 a, u32 position, u32 length, Type type) {
  const u32 inside = position < type.bits ? std::min<u32>(length, type.bits - position) : 0;
  const bool negative =
      type.isSigned() && length != 0 && (a >> (std::min<u32>(position + length, type.bits) - 1) & 1) != 0;
  return (a >> position % 64 & lowBits(inside)) | (negative ? ~lowBits(inside) : 0);
}

// The manual leaves a base above 31 undefined.
u32 findNthSet(u32 mask, u32 base, s32 offset) {
  if (base > 31) return kPoison;
  if (offset == 0) return has(mask, static_cast<int>(base)) ? base : -1;
  const int step = offset > 0 ? 1 : -1;
  for (int bit = static_cast<int>(base); bit >= 0 && bit < 32; bit += step) {
    offset -= has(mask, bit) ? step : 0;
    if (offset == 0) return bit;
  }
  return -1;
}

int leadingZeros(u64 value, int bits) { return value == 0 ? bits : __builtin_clzll(value) - (64 - bits); }

template <class T>
void fieldInstruction(Decoder& d, Type type) {
  constexpr int kBits = 8 * sizeof(T);
  const std::string_view opcode = d.opcode();
  if (opcode == "popc") return lanewise(d, [](T a) -> u32 { return __builtin_popcountll(a); });
  if (opcode == "clz") return lanewise(d, [](T a) -> u32 { return leadingZeros(a, kBits); });
  if (opcode == "bfe") {
    return lanewise(d, [=](T a, u32 at, u32 length) -> T { return extractField(a, at & 0xFF, length & 0xFF, type); });
  }
  if (opcode == "bfi") {
    return lanewise(d, [](T field, T base, u32 at, u32 length) -> T {
      const u64 mask = (at & 0xFF) < kBits ? lowBits(length & 0xFF) << at % 64 : 0;
      return (base & ~mask) | (u64{field} << at % 64 & mask);
    });
  }
  if (opcode == "brev") {
    return lanewise(d, [](T a) -> T {
      T reversed = 0;
      for (int bit = 0; bit < kBits; ++bit) reversed |= (a >> bit & 1) << (kBits - 1 - bit);
      return reversed;
    });
  }
  lanewise(d, [=, as_shift = d.take("shiftamt")](T a) -> u32 {
    const int zeros = leadingZeros(type.isSigned() && a >> (kBits - 1) != 0 ? static_cast<T>(~a) : a, kBits);
    return zeros == kBits ? -1 : as_shift ? zeros : kBits - 1 - zeros;
  });
}

}  // namespace

bool decodeBitwise(Decoder& d) {
  const std::string_view opcode = d.opcode();
  if (opcode == "and") {
    logic(d, [](auto a, auto b) { return a & b; });
  } else if (opcode == "or") {
    logic(d, [](auto a, auto b) { return a | b; });
  } else if (opcode == "xor") {
    logic(d, [](auto a, auto b) { return a ^ b; });
  } else if (opcode == "not" || opcode == "cnot") {
    invert(d);
  } else if (opcode == "shl" || opcode == "shr") {
    shift(d);
  } else if (opcode == "lop3") {
    lookUpTable(d);
  } else if (opcode == "shf") {
    funnelShift(d);
  } else if (opcode == "prmt") {
    permute(d);
  } else if (opcode == "fns") {
    d.need("b32");
    lanewise(d, [](u32 mask, u32 base, s32 offset) -> u32 { return findNthSet(mask, base, offset); });
  } else if (opcode == "bmsk") {
    d.need("b32");
    lanewise(d,
             [clamp = takeClamp(d)](u32 at, u32 n) -> u32 { return lowBits(amount(n, clamp)) << amount(at, clamp); });
  } else if (opcode == "szext") {
    lanewise(d, [clamp = takeClamp(d), type = d.type()](u32 a, u32 n) -> u32 {
      return extractField(a, 0, amount(n, clamp), type);
    });
  } else if (opcode == "popc" || opcode == "clz" || opcode == "bfe" || opcode == "bfi" || opcode == "brev" ||
             opcode == "bfind") {
    const Type type = d.type();
    if (type.bits == 64) {
      fieldInstruction<u64>(d, type);
    } else {
      fieldInstruction<u32>(d, type);
    }
  } else {
    return false;
  }
  return true;
}

}  // namespace ptxsim

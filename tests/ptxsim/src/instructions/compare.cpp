// Comparison and selection.
#include <cmath>

#include "instructions/lanewise.h"
#include "instructions/numbers.h"

namespace ptxsim {
namespace {

enum Outcome : u32 { kLess = 1, kEqual = 2, kGreater = 4, kUnordered = 8 };

// The lanes whose values compare in one of the accepted ways.
template <class T>
Lanes lanesWhere(const T* a, const T* b, u32 accepted) {
  using Word = std::conditional_t<sizeof(T) == 8, u64, u32>;
  Word lanes = 0;
  for (Word lane = 0; lane < kWarpSize; ++lane) {
    const Word outcome =
        Word{a[lane] < b[lane]} * kLess | Word{a[lane] == b[lane]} * kEqual | Word{a[lane] > b[lane]} * kGreater;
    lanes |= Word{((outcome == 0 ? Word{kUnordered} : outcome) & accepted) != 0} << lane;
  }
  return static_cast<Lanes>(lanes);
}

// The part that set and setp share: a comparison, perhaps combined with another predicate.
class Comparison {
 public:
  Comparison(Decoder& d, Type type) : type_(type), flush_(d.take("ftz")) {
    // Each name's index, from 1, is the set of outcomes that it accepts.
    const int by_size = d.takeOneOf({"lo", "", "ls", "hi", "", "hs"});
    accepted_ = 1 + (by_size >= 0 ? by_size
                                  : d.needOneOf({"lt", "eq", "le", "gt", "ne", "ge", "num", "nan", "ltu", "equ", "leu",
                                                 "gtu", "neu", "geu"}));
    combiner_ = d.takeOneOf({"and", "or", "xor"});
    a_ = d.source(type);
    b_ = d.source(type);
    if (combiner_ >= 0) other_ = d.predicate();
  }

  Lanes compare(const Warp& warp, int part) const {
    if (type_.isFloat()) {
      Floats a, b;
      readFloats(warp, a_, type_, part, flush_, a);
      readFloats(warp, b_, type_, part, flush_, b);
      return lanesWhere(a.data(), b.data(), accepted_);
    }
    if (type_.bits == 32) return compareAs<s32>(warp.row<u32>(a_), warp.row<u32>(b_));
    Integers a, b;
    readIntegers(warp, a_, type_, a);
    readIntegers(warp, b_, type_, b);
    return compareAs<s64>(a.data(), b.data());
  }

  Lanes combine(const Warp& warp, Lanes lanes) const {
    const Lanes other = warp.test(other_);
    return combiner_ == 1 ? lanes | other : combiner_ == 2 ? lanes ^ other : lanes & other;
  }

 private:
  template <class Signed, class Unsigned>
  Lanes compareAs(const Unsigned* a, const Unsigned* b) const {
    if (!type_.isSigned()) return lanesWhere(a, b, accepted_);
    return lanesWhere(reinterpret_cast<const Signed*>(a), reinterpret_cast<const Signed*>(b), accepted_);
  }

  Type type_;
  bool flush_;
  u32 accepted_;
  int combiner_;
  Reg a_, b_;
  Predicate other_;
};

void setPredicates(Decoder& d) {
  const Type type = d.type();
  const auto [p, q] = d.targetAndPredicate(kPred);
  d.emit([p = p, q = q, type, comparison = Comparison(d, type)](Warp& warp, Lanes lanes) {
    const Lanes holds = comparison.compare(warp, 0);
    const Lanes second = comparison.combine(warp, type.parts == 2 ? comparison.compare(warp, 1) : ~holds);
    warp.setPredicate(p, comparison.combine(warp, holds), lanes);
    warp.setPredicate(q, second, lanes);
  });
}

void setValue(Decoder& d) {
  const Type result = d.type(), type = d.type();
  const int part_bits = result.bits / type.parts;
  const u64 truth =
      result.isFloat() ? lowBits(result.format.exponent_bits - 1) << result.format.fraction_bits : lowBits(part_bits);
  const Reg to = d.target(result);
  d.emit([=, comparison = Comparison(d, type)](Warp& warp, Lanes lanes) {
    Integers values = {};
    for (int part = 0; part < type.parts; ++part) {
      const Lanes holds = comparison.combine(warp, comparison.compare(warp, part));
      for (const int lane : EachLane{holds}) values[lane] |= truth << part * part_bits;
    }
    writeIntegers(warp, to, result, values, lanes);
  });
}

void select(Decoder& d) {
  const Type type = d.type();
  const Reg to = d.target(type), a = d.source(type), b = d.source(type);
  const Predicate choice = d.predicate();
  d.emit([=](Warp& warp, Lanes lanes) {
    const Lanes first = warp.test(choice);
    if (to.word != a.word) warp.write(to, warp.row<u32>(a), lanes & first);
    if (to.word != b.word) warp.write(to, warp.row<u32>(b), lanes & ~first);
  });
}

void testProperty(Decoder& d) {
  static constexpr u32 kFinite = 1 << FP_ZERO | 1 << FP_SUBNORMAL | 1 << FP_NORMAL;
  // The manual counts zero as normal.
  static constexpr u32 kClasses[] = {
      kFinite,          1 << FP_INFINITE, kFinite | 1 << FP_INFINITE, 1 << FP_NAN, 1 << FP_NORMAL | 1 << FP_ZERO,
      1 << FP_SUBNORMAL};
  const u32 accepted = kClasses[d.needOneOf({"finite", "infinite", "number", "notanumber", "normal", "subnormal"})];
  const Type type = d.type();
  const Reg to = d.target(kPred), a = d.source(type);
  d.emit([=](Warp& warp, Lanes lanes) {
    Lanes holds = 0;
    for (const int lane : EachLane{lanes}) {
      const int kind =
          type.bits == 32 ? std::fpclassify(warp.row<float>(a)[lane]) : std::fpclassify(warp.row<double>(a)[lane]);
      holds |= (accepted >> kind & 1) << lane;
    }
    warp.setPredicate(to, holds, lanes);
  });
}

}  // namespace

bool decodeCompare(Decoder& d) {
  const std::string_view opcode = d.opcode();
  if (opcode == "setp") {
    setPredicates(d);
  } else if (opcode == "set") {
    setValue(d);
  } else if (opcode == "selp") {
    select(d);
  } else if (opcode == "testp") {
    testProperty(d);
  } else {
    return false;
  }
  return true;
}

}  // namespace ptxsim

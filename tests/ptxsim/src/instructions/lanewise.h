// Turns a function of one lane's values into an instruction: lanewise(d, [](u32 a, u32 b) -> u32 { return a & b; }).
// The function's signature gives the operands' types. It is also run on inactive lanes, so it must not trap.
#pragma once

#include <utility>

#include "instructions/families.h"

namespace ptxsim {

template <class T>
constexpr Type typeOf() {
  if (std::is_floating_point_v<T>) return sizeof(T) == 4 ? kF32 : kF64;
  return {Type::kBits, sizeof(T) * 8};
}

template <class Function, class Result, class... Inputs, size_t... kIndices>
void emitLanewise(Decoder& d, const Function& function, Result (Function::*)(Inputs...) const,
                  std::index_sequence<kIndices...>) {
  const Reg to = d.target(typeOf<Result>());
  const std::array<Reg, sizeof...(Inputs)> from{d.source(typeOf<Inputs>())...};
  d.emit([=](Warp& warp, Lanes lanes) {
    alignas(64) PerLane<Slot<Result>> results;
    for (int lane = 0; lane < kWarpSize; ++lane) {
      results[lane] = function(static_cast<Inputs>(warp.row<Inputs>(from[kIndices])[lane])...);
    }
    warp.write(to, results.data(), lanes);
  });
}

template <class Function, class Result, class... Inputs>
constexpr auto inputIndices(Result (Function::*)(Inputs...) const) {
  return std::index_sequence_for<Inputs...>{};
}

template <class Function>
void lanewise(Decoder& d, const Function& function) {
  emitLanewise(d, function, &Function::operator(), inputIndices(&Function::operator()));
}

// Calls visit(T{}) with the unsigned type as wide as `type`.
template <class Visit>
void withWidth(Type type, const Visit& visit) {
  if (type.bits == 16) return visit(u16{});
  if (type.bits == 32) return visit(u32{});
  if (type.bits == 64) return visit(u64{});
  Decoder::unsupported("this width");
}

// Likewise, but signed if `type` is.
template <class Visit>
void withInteger(Type type, const Visit& visit) {
  withWidth(type, [&](auto zero) {
    if (type.isSigned()) return visit(std::make_signed_t<decltype(zero)>{});
    return visit(zero);
  });
}

}  // namespace ptxsim

// The instruction families. Each function emits the instruction and returns true if the opcode is one of its own.
#pragma once

#include "machine/machine.h"
#include "ptx/decoder.h"

namespace ptxsim {

bool decodeInteger(Decoder& d);
bool decodeBitwise(Decoder& d);
bool decodeFloat(Decoder& d);
bool decodeCompare(Decoder& d);
bool decodeConvert(Decoder& d);
bool decodeControl(Decoder& d);
bool decodeLoadStore(Decoder& d);
bool decodeWarpCollective(Decoder& d);
bool decodeBarrier(Decoder& d);
bool decodeCopy(Decoder& d);
bool decodeMma(Decoder& d);
bool decodeWgmma(Decoder& d);

template <class T>
Lanes lanesHolding(const T* values, T value) {
  T lanes = 0;
  for (T lane = 0; lane < kWarpSize; ++lane) lanes |= T{values[lane] == value} << lane;
  return static_cast<Lanes>(lanes);
}

// The lanes in which `reg` is as it is in `lane`.
inline Lanes lanesLike(const Warp& warp, Reg reg, int lane) {
  if (reg.bits > 32) return lanesHolding(warp.row<u64>(reg), warp.row<u64>(reg)[lane]);
  return lanesHolding(warp.row<u32>(reg), warp.row<u32>(reg)[lane]);
}

inline u64 addressOf(const Warp& warp, const Address& address, int lane) {
  const u64 sum = warp.get(address.base, lane) + address.offset;
  return address.space == Space::kShared ? static_cast<u32>(sum) : sum;
}

// For an operand that must point into shared memory, be it generic or not.
u32 sharedAddressOf(const Warp& warp, const Address& address, int lane);

Mbarrier& mbarrierAt(Warp& warp, u32 address, Lanes lanes);

// Takes .L2::cache_hint, if it is there, and its operand, which must be the next.
void skipCachePolicy(Decoder& d);

// For .sync.aligned instructions, which all 32 lanes execute together.
template <class Action>
Instruction& emitAligned(Decoder& d, const Action& action) {
  d.need("sync");
  d.need("aligned");
  Instruction& instruction = d.emit([action](Warp& warp, Lanes lanes) {
    if (warp.alive != kAllLanes) {
      fail(Result::kLaunchFailed, "partial collective: it needs the whole warp, and lanes 0x%08x have exited",
           ~warp.alive);
    }
    if (lanes != kAllLanes) return Step{Step::kStall, lanes};
    if constexpr (std::is_void_v<decltype(action(warp))>) {
      action(warp);
      return Step{};
    } else {
      return action(warp);
    }
  });
  instruction.role = Instruction::kCollective;
  return instruction;
}

}  // namespace ptxsim

// Control flow, and the choice of an instruction's family.
#include "instructions/families.h"

namespace ptxsim {
namespace {

void branch(Decoder& d, int label) {
  Instruction& instruction = d.emit([](Warp&, Lanes lanes) { return Step{Step::kBranch, lanes}; });
  instruction.target = label;
  instruction.falls_through = false;
}

// Becomes one conditional branch for each target.
void indexedBranch(Decoder& d) {
  d.need("idx");
  const Reg index = d.source(kB32);
  u32 position = 0;
  for (const Operand& label : d.branchTargets()) {
    d.emit([index, position](Warp& warp, Lanes lanes) {
       Lanes taken = 0;
       for (const int lane : EachLane{lanes}) taken |= warp.get(index, lane) == position ? only(lane) : 0;
       return Step{Step::kBranch, taken};
     }).target = d.label(label);
    ++position;
  }
  d.emit([](Warp&, Lanes) { fail(Result::kIllegalInstruction, "brx.idx has no such target"); }).falls_through = false;
}

void launchDependents(Warp& warp, Lanes lanes) {
  warp.block->grid->has_released_early |= warp.order.aheadOfGridDependency(lanes) != 0;
}

void waitForPrerequisites(Warp& warp, Lanes lanes) {
  Block& block = *warp.block;
  if (block.grid->launch.counts_traffic && warp.order.aheadOfGridDependency(lanes) != 0) {
    const u32 depth = warp.trips.waitForAll();
    block.first_dependency_wait = std::min(depth, block.first_dependency_wait.value_or(depth));
  }
  block.grid->has_waited = true;
  warp.order.meetGridDependency(lanes);
}

}  // namespace

bool decodeControl(Decoder& d) {
  const std::string_view opcode = d.opcode();
  if (opcode == "bra" || opcode == "brx" || opcode == "ret") d.take("uni");
  if (opcode == "bra") {
    branch(d, d.label(d.next()));
  } else if (opcode == "brx") {
    indexedBranch(d);
  } else if (opcode == "ret" && d.returnLabel() >= 0) {
    branch(d, d.returnLabel());
  } else if (opcode == "ret" || opcode == "exit") {
    d.emit([](Warp&, Lanes lanes) { return Step{Step::kExit, lanes}; }).falls_through = false;
  } else if (opcode == "trap") {
    d.emit([](Warp&, Lanes) { fail(Result::kLaunchFailed, "the kernel traps"); }).falls_through = false;
  } else if (opcode == "nanosleep") {
    d.need("u32");
    d.source(kB32);
    d.emit([](Warp&, Lanes lanes) { return Step{Step::kYield, lanes}; });
  } else if (opcode == "griddepcontrol") {
    if (d.needOneOf({"launch_dependents", "wait"}) == 0) {
      d.emit([](Warp& warp, Lanes lanes) { launchDependents(warp, lanes); });
    } else {
      d.emit([](Warp& warp, Lanes lanes) { waitForPrerequisites(warp, lanes); });
    }
  } else {
    return false;
  }
  return true;
}

void decode(Decoder& decoder) {
  // Floats come before integers, with which they share opcodes.
  for (const auto family : {decodeConvert, decodeFloat, decodeInteger, decodeBitwise, decodeCompare, decodeLoadStore,
                            decodeControl, decodeMma, decodeWarpCollective, decodeBarrier, decodeCopy, decodeWgmma}) {
    if (family(decoder)) return;
  }
  fail(Result::kInvalidPtx, "unknown instruction");
}

}  // namespace ptxsim

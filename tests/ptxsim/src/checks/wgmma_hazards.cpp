#include "checks/wgmma_hazards.h"

#include <algorithm>

namespace ptxsim {

void WgmmaHazards::reset(const Kernel& kernel) {
  // Groups are numbered on from the last block's, which spares clearing a state for every register.
  if (kernel.has_wgmma) registers_.resize(kernel.registers.size());
  finished_ = earlier_groups_ = open_group_++;
  first_issue_ = ++issued_;
  fenced_ = false;
}

void WgmmaHazards::wait(u32 groups_left) {
  if (open_group_ > groups_left + 1) finished_ = std::max(finished_, open_group_ - groups_left - 1);
}

void WgmmaHazards::check(const Kernel& kernel, const Instruction& instruction, u32 pc) {
  const Use* begin = kernel.uses.data() + instruction.first_use;
  const Use* end = kernel.uses.data() + instruction.end_use;

  // Compilers copy virtual registers freely, and the copies vanish in register allocation.
  if (instruction.role == Instruction::kMove && end - begin == 2 && begin->writes) {
    registers_[begin->id] = registers_[(begin + 1)->id];
    return;
  }

  const bool is_wgmma = instruction.role == Instruction::kWgmma;
  for (const Use* use = begin; use != end; ++use) {
    State& state = registers_[use->id];
    const bool is_fragment = is_wgmma && kernel.registers[use->id].bits == 32;
    if (is_fragment) {
      if (!fenced_ && (issued_ == first_issue_ || state.touched == issued_)) {
        fail(Result::kLaunchFailed, "missing wgmma.fence: wgmma uses registers that other instructions have written");
      }
      state = {open_group_, pc, use->writes, 0};
    } else if (state.group > finished_ && (state.is_accumulator || use->writes) &&
               instruction.role != Instruction::kMove) {
      throw Error{Result::kLaunchFailed, "missing wgmma.wait_group: a wgmma in flight still uses this register",
                  static_cast<int>(state.pc)};
    } else if (use->writes) {
      state = {0, 0, false, issued_};
    }
  }
  if (is_wgmma) {
    ++issued_;
    fenced_ = false;
  }
}

}  // namespace ptxsim

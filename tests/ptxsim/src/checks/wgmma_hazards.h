// Holds a warp to the rules for registers that wgmma uses: a fence before, and hands off until the wait.
#pragma once

#include "ptx/kernel.h"

namespace ptxsim {

class WgmmaHazards {
 public:
  void reset(const Kernel& kernel);

  // Call with every instruction that the warp has executed.
  void check(const Kernel& kernel, const Instruction& instruction, u32 pc);

  void fence() { fenced_ = true; }
  void commit() { ++open_group_; }
  void wait(u32 groups_left);

  u32 openGroup() const { return open_group_ - earlier_groups_; }  // The block's first is 1.
  u32 finishedGroups() const { return finished_ - earlier_groups_; }

 private:
  struct State {
    u32 group = 0;                // The last that uses the register...
    u32 pc = 0;                   // ...by this instruction...
    bool is_accumulator = false;  // ...and how.
    u32 touched = 0;              // The value of issued_ when another instruction last wrote it.
  };

  std::vector<State> registers_;
  u32 open_group_ = 1, finished_ = 0, earlier_groups_ = 0, issued_ = 0, first_issue_ = 0;
  bool fenced_ = false;
};

}  // namespace ptxsim

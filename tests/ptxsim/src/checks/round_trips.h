// Counts, for --report, the round trips to global memory that a warp makes one after another. docs/simulator.md states
// the model. A depth is a number of such trips.
#pragma once

#include <algorithm>

#include "ptx/kernel.h"

namespace ptxsim {

class RoundTrips {
 public:
  void reset(const Kernel& kernel);

  // Around each instruction. `begin` is repeated if the instruction stalls.
  void begin(const Kernel& kernel, const Instruction& instruction);
  void end(const Kernel& kernel, const Instruction& instruction, bool whole_warp);

  // What the current instruction does.
  void touchGlobal(bool writes);
  void touchSharedOrLocal(bool writes);
  // For a branch, barrier or wait: later instructions follow `depth` and everything consumed.
  void waitFor(u32 depth) { floor_ = consumed_ = std::max(consumed_, depth); }
  // For a warp's first griddepcontrol.wait, which its loads so far do not outlast. Returns the depth.
  u32 waitForAll() {
    waitFor(issued_);
    return consumed_;
  }

  u32 start() const { return start_; }        // What the current instruction waits for.
  u32 consumed() const { return consumed_; }  // The deepest that any instruction so far has waited for.

 private:
  std::vector<u32> registers_;  // As Kernel::registers.
  u32 floor_ = 0;               // What every later instruction waits for.
  u32 stored_ = 0;              // The deepest value put in shared or local memory.
  u32 issued_ = 0;              // The deepest value asked for.
  u32 start_ = 0, result_ = 0, consumed_ = 0;
};

}  // namespace ptxsim

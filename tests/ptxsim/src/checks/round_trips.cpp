#include "checks/round_trips.h"

namespace ptxsim {

void RoundTrips::reset(const Kernel& kernel) {
  registers_.assign(kernel.registers.size(), 0);
  floor_ = stored_ = issued_ = start_ = result_ = consumed_ = 0;
}

void RoundTrips::begin(const Kernel& kernel, const Instruction& instruction) {
  start_ = floor_;
  for (u32 i = instruction.first_use; i < instruction.end_use; ++i) {
    if (!kernel.uses[i].writes) start_ = std::max(start_, registers_[kernel.uses[i].id]);
  }
  result_ = start_;
  // The assembler makes most moves vanish, so they wait for nothing.
  if (instruction.role != Instruction::kMove) consumed_ = std::max(consumed_, start_);
}

void RoundTrips::end(const Kernel& kernel, const Instruction& instruction, bool whole_warp) {
  for (u32 i = instruction.first_use; i < instruction.end_use; ++i) {
    u32& depth = registers_[kernel.uses[i].id];
    if (kernel.uses[i].writes) depth = std::max(result_, whole_warp ? 0 : depth);
  }
}

void RoundTrips::touchGlobal(bool writes) {
  result_ = std::max(result_, start_ + 1);
  if (!writes) issued_ = std::max(issued_, result_);
  if (writes) floor_ = std::max(floor_, start_);
}

void RoundTrips::touchSharedOrLocal(bool writes) {
  result_ = std::max(result_, stored_);
  if (writes) stored_ = std::max(stored_, start_);
}

}  // namespace ptxsim

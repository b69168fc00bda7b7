// Counts, for --report, the reads that an L2 cache would miss. docs/simulator.md states the model.
#pragma once

#include "base.h"

namespace ptxsim {

constexpr u64 kSectorBytes = 32;

// Blocks run one after another here, so their accesses are kept, and are then played side by side.
class L2Model {
 public:
  // `sectors` are those of one instruction, in order.
  void note(u32 block, const std::vector<u64>& sectors, bool writes);
  u64 missedBytes(u64 cache_bytes) const;

 private:
  struct Visit {
    u64 line : 59;
    u64 sectors : 4;  // A bit for each.
    u64 writes : 1;
  };

  std::vector<std::vector<Visit>> of_block_;
};

}  // namespace ptxsim

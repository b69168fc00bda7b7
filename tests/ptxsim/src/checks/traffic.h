// Counts a launch's memory traffic for --report.
#pragma once

#include "base.h"

namespace ptxsim {

struct Counts {
  u64 warp_instructions = 0;
  u64 global_read_bytes = 0;
  u64 global_write_bytes = 0;
  u64 shared_bank_conflicts = 0;
  std::vector<u64> block_read_bytes;
};

// Gathers the accesses of one warp instruction, since sectors and banks are shared between its lanes.
class Traffic {
 public:
  void noteGlobal(u64 address, u64 bytes, bool writes);
  void noteShared(int lane, u32 address, u32 bytes);
  void settle(Counts& counts, u32 block);

 private:
  std::vector<u64> read_sectors_, written_sectors_;
  std::vector<u64> shared_words_;  // Each below the number of the pass that serves it.
};

}  // namespace ptxsim

// What --report counts, and the part of it that is memory traffic.
#pragma once

#include <optional>
#include <tuple>

#include "checks/l2.h"

namespace ptxsim {

// How far a warp has come.
struct Progress {
  u32 round_trips = 0;
  u64 instructions = 0;

  bool operator<(const Progress& other) const {
    return std::tie(round_trips, instructions) < std::tie(other.round_trips, other.instructions);
  }
};

struct Counts {
  u64 warp_instructions = 0;
  u64 global_read_bytes = 0;
  u64 global_write_bytes = 0;
  u64 l2_missed_bytes = 0;
  u64 shared_bank_conflicts = 0;
  std::vector<u64> block_read_bytes, block_copied_bytes, block_warp_instructions;
  std::vector<u64> opcodes;  // As Kernel::mnemonics.
  u32 round_trips = 0;
  std::optional<u32> round_trips_after_dependency;
  std::optional<Progress> before_first_copy;
};

// Gathers the accesses of one warp instruction, since sectors and banks are shared between its lanes.
class Traffic {
 public:
  void noteGlobal(u64 address, u64 bytes, bool writes);
  void noteShared(int lane, u32 address, u32 bytes);
  void settle(Counts& counts, u32 block);
  const L2Model& l2() const { return l2_; }

 private:
  u64 drain(std::vector<u64>& sectors, u32 block, bool writes);

  L2Model l2_;
  std::vector<u64> read_sectors_, written_sectors_;
  std::vector<u64> shared_words_;  // Each below the number of the pass that serves it.
};

}  // namespace ptxsim

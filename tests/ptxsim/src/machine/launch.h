// The machine as the driver sees it.
#pragma once

#include <functional>

#include "checks/traffic.h"
#include "machine/memory.h"
#include "ptx/kernel.h"

namespace ptxsim {

struct Launch {
  const Kernel* kernel = nullptr;
  Dim3 grid = {}, block = {};
  u32 dynamic_shared_bytes = 0;
  std::vector<u8> parameters;
  std::vector<Range> memory;
  u32 multiprocessors = 0;
  u32 l2_bytes = 0;
  u32 registers_per_thread = 0;    // 0 if unknown.
  bool overlaps_previous = false;  // Programmatic dependent launch.
  bool follows_alone = false;      // The previous launch had the same memory, and `outlasts_earlier_work`.
  bool counts_traffic = false;
  u64 seed = 0;
  std::function<std::string(int ptx_line)> describe_line;
};

struct Outcome {
  Counts counts;
  bool outlasts_earlier_work;  // No dependent launch could begin until all work before this one had finished.
};

// Runs the blocks one after another, in an order that the seed picks. Throws an Error at the first fault.
Outcome run(const Launch& launch);

}  // namespace ptxsim

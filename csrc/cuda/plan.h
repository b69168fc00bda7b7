// From a problem to its launches, without touching the driver.
#pragma once

#include <array>
#include <cstddef>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "cuda/kernel_choice.h"
#include "kernels/params.h"

namespace xqa::detail {

struct Launch {
  KernelSpec spec;
  std::array<unsigned, 2> grid;
  unsigned threads;
  unsigned sharedBytes;  // dynamic; the same for every launch of one spec
  size_t pass;
};

// The tokens that an attention launch reads.
enum class Span { kAll, kSharedPrefix, kAfterSharedPrefix };

// An attention launch and its merge. A call has more than one for a shared prefix, a mixed batch, or waves.
struct Pass {
  Span span;
  Schedule schedule;  // less its addresses, which lie in the workspace
  size_t splitsOffset, partialsOffset;
};

struct Plan {
  std::vector<Launch> launches;  // in order; none for an empty call
  std::vector<Pass> passes;
  std::optional<size_t> qOffset, qvOffset;  // where the append kernel copies them to, if it must
  size_t prefixResultsOffset = 0, runningScoresOffset = 0, lostTokensOffset = 0, workspaceBytes = 0;
  std::vector<TensorMapShape> tensorMaps;
  std::string note;  // why the Hopper kernel was passed over
};

// Throws UnsupportedError, saying why, if no CUDA kernel can serve the problem.
Plan makePlan(const Problem& problem, const PlanTarget& target);

// Calls `launch` for each of the plan's launches, with the address of the kernel's one argument.
// `maps` are the plan's `tensorMaps`, as the driver encoded them, and `dropped` goes to the append kernel.
void forEachLaunch(const Problem& problem, const Plan& plan, void* workspace, const std::vector<TensorMap>& maps,
                   int* dropped, const std::function<void(const Launch& launch, void* argument)>& launch);

}  // namespace xqa::detail

// How an attention launch and its merge spread over a GPU. All of it follows from shapes, never from lengths.
#pragma once

#include "cuda/kernel_choice.h"
#include "kernels/params.h"

namespace xqa::detail {

struct Grid {
  Schedule schedule;  // less its addresses
  int blocks;
  int waves = 1;                    // each is a launch and its merge, for the next `schedule.requests`
  Int64 slots;                      // for partial results
  Int64 mergeColumns, mergeHeight;  // none if no unit can be cut
};

// For the requests with `fewestQueries` to `mostQueries` new tokens.
Grid gridFor(const Problem& problem, const PlanTarget& target, const KernelSpec& spec, int fewestQueries,
             int mostQueries);

}  // namespace xqa::detail

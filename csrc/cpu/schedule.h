// Cuts a call into jobs of similar cost. The cuts depend only on the arguments, never on which thread runs what.
#pragma once

#include <vector>

#include "cpu/kernel.h"

namespace xqa::detail::cpu {

// A task whose tokens are cut into equal parts. Their results are always merged in order.
struct CutTask : Task {
  int parts;
  int firstPartial;  // where its parts' results wait for each other; -1 if one job does them all

  int partBegin(int part) const;
};

struct Job {
  int task;
  int part;  // unused if the job does the whole task
  double cost;
};

struct Schedule {
  std::vector<CutTask> tasks;
  std::vector<Job> jobs;  // dearest first
  int threads = 1;        // 1 if the call is too small to share
  int partials = 0;       // bounded by the number of threads, whatever the lengths
  int maxRows = 0;        // of any task, over its heads and with padding
};

Schedule makeSchedule(const Problem& problem, int threads);

}  // namespace xqa::detail::cpu

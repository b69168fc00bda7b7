#pragma once

#include <atomic>
#include <cstddef>
#include <vector>

#include "cpu/schedule.h"

namespace xqa::detail::cpu {

// One call's attention: loads the queries, runs the kernel, merges the parts and writes the results.
class Attention {
 public:
  // Takes all the memory that `run` needs, and touches neither the cache nor the outputs.
  Attention(const Problem& problem, const Kernels& kernels, int threads);

  void run();

 private:
  void runPiece(int worker, const Piece& piece);
  void loadQueries(const Task& task, Scratch& scratch) const;
  void merge(const Task& task, const Partial& part, const Partial& total) const;
  void writeResults(const Task& task, const Partial& total) const;
  void writePaddingTokens() const;
  Partial partial(size_t index) const;

  const Problem& problem_;
  const Kernels& kernels_;
  const Schedule schedule_;
  const int threads_;
  const int outStride_;
  std::vector<std::atomic<int>> finishedPartials_;  // at each cut task's firstPartial
  size_t partialFloats_;
  Scratch* scratch_;  // one for each worker
  float* partials_;   // the schedule's, then two for each worker
};

}  // namespace xqa::detail::cpu

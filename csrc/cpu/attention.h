#pragma once

#include <atomic>
#include <cstddef>
#include <vector>

#include "cpu/isa.h"
#include "cpu/schedule.h"

namespace xqa::detail::cpu {

// One call's attention: loads the queries, runs the kernel, merges the parts and writes the results.
class Attention {
 public:
  // Takes all the memory that `run` needs, and touches neither the cache nor the outputs.
  Attention(const Problem& problem, const Isa& isa, int threads);

  void run();

 private:
  void runSchedule(const Schedule& schedule);
  void runPiece(int worker, const Schedule& schedule, const Piece& piece);
  void score(const DivisibleTask& task, const Piece& piece, Scratch& scratch) const;
  void clearScores(char* scores, int begin, int end) const;
  void listRows(const Schedule& schedule, const DivisibleTask& task, Row* rows) const;
  void loadQueries(const Task& task, Scratch& scratch) const;
  void clear(const Task& task, const Partial& total) const;
  void mergeRow(const Partial& part, Int64 from, const Partial& total, int into) const;
  void merge(const Task& task, const Partial& part, const Partial& total) const;
  void finish(const Schedule& schedule, const DivisibleTask& task, const Row* rows, const Partial& total) const;
  void writeRow(const Row& row, int kvHead, const Partial& total, int index) const;
  void writePaddingTokens() const;
  Partial partial(size_t index) const;

  const Problem& problem_;
  const Kernels& kernels_;
  const IntegerKeys* const integerKeys_;
  const Schedules schedules_;
  const int threads_;
  const int outStride_;
  const int maxRows_, cutPartials_;                 // the larger of both schedules'
  std::vector<std::atomic<int>> finishedPartials_;  // at each cut task's firstPartial
  size_t partialFloats_;
  Scratch* scratch_;  // one for each worker
  float* partials_;   // those of cut tasks, then two for each worker
  Partial prefix_;    // [shared rows, KV heads]
};

}  // namespace xqa::detail::cpu

// Lays a call's tasks on one line and cuts it into shares for the threads.
// The cuts depend only on the arguments, never on which thread takes what, so results repeat exactly.
#pragma once

#include <cstddef>
#include <vector>

#include "cpu/kernel.h"

namespace xqa::detail::cpu {

constexpr Int64 kNotShared = -1;

// A task with the places where it may be cut. Between two of them lies a part.
struct DivisibleTask : Task {
  // Of its request, whose row `r` is query token `r / group` and member `r % group`; or of SharedPrefix::rows.
  Int64 firstRow;
  Int64 firstSharedRow;  // where the first is among SharedPrefix::rows, or kNotShared
  int parts;
  // Where the results of a task that was cut wait for each other, to be merged in order.
  int firstPartial, partials;

  int partBegin(int part) const;
  void listOwnRows(const Problem& problem, Row* list) const;  // not for the shared prefix
};

// Neighbouring parts of one task. In a batch-invariant call each gives a result of its own, and otherwise all one.
struct Piece {
  int task;
  int firstPart, endPart;
  int partial;  // where its results go; -1 if it is the whole task
};

struct Schedule {
  std::vector<DivisibleTask> tasks;
  std::vector<Piece> pieces;
  std::vector<size_t> shareEnds;  // in `pieces`. Shares shrink, so that threads of unequal speed finish together.
  int partials = 0;               // bounded by the number of threads, whatever the lengths
  int maxRows = 0;                // of any task, over its heads and with padding
};

// The rows that read a shared prefix together, before each request reads the rest of its tokens.
struct SharedPrefix {
  std::vector<Row> rows;
  Schedule schedule;
};

struct Schedules {
  SharedPrefix prefix;
  Schedule requests;
};

Schedules makeSchedules(const Problem& problem, int threads);

}  // namespace xqa::detail::cpu

// The rows of `Problem::mask` that a task has.
#pragma once

#include "cpu/kernel.h"

namespace xqa::detail::cpu {

// What a mask does to some tokens, over all of a task's rows.
struct Cover {
  bool shows, alters;  // any of them; to alter is to hide or to bias

  XQA_INLINE bool isMixed() const { return shows && alters; }
};

class MaskRows {
 public:
  XQA_INLINE MaskRows(const Problem& problem, const Task& task, const Row* rows)
      : mask_(problem.mask), hidingBias_(task.hidingBias) {
    if (mask_.isPresent()) listRows(problem, task, rows);
  }

  // For any row below task.paddedRows().
  XQA_INLINE const char* of(int head, int row) const {
    return rows_[lesser(row, rowCount_ - 1)] + head * kvHeadStride_;
  }
  XQA_INLINE bool differsByHead() const { return heads_ > 1; }

  // Adds the tokens [first, first + count).
  void cover(int first, int count, Cover& cover) const;
  // Whether each row of the first head shows one of the tokens [begin, end).
  bool eachShows(int begin, int end) const;
  // Without the tokens at either end that the mask hides. Not for lists.
  TokenSet trim(const TokenSet& set) const;

 private:
  void listRows(const Problem& problem, const Task& task, const Row* rows);
  void coverRow(const char* row, int first, int count, Cover& cover) const;
  bool shows(int first, int count) const;

  const Mask& mask_;
  const float hidingBias_;
  const char* rows_[kMaxRowsPerHead];  // at the first head
  Int64 kvHeadStride_ = 0;
  int rowCount_ = 0, heads_ = 0;
};

}  // namespace xqa::detail::cpu

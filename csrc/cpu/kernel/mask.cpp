#include "cpu/kernel/mask.h"

#include "cpu/elements.h"

namespace xqa::detail::cpu {
namespace {

// Compares bits: those from `firstHiding` to `lastHiding` hide a token, and `plain` leave it as it is.
template <typename Unit>
void coverBits(const char* entries, Int64 stride, int count, Unit firstHiding, Unit lastHiding, Unit plain,
               Cover& cover) {
  Unit shows = 0, alters = 0;
  const auto scan = [&](Int64 step) {
    for (int index = 0; index < count; ++index) {
      const auto entry = load<Unit>(entries + index * step);
      shows |= static_cast<Unit>(entry - firstHiding) > static_cast<Unit>(lastHiding - firstHiding);
      alters |= entry ^ plain;
    }
  };
  stride == sizeof(Unit) ? scan(sizeof(Unit)) : scan(stride);  // the first vectorises
  cover = {cover.shows || shows != 0, cover.alters || alters != 0};
}

}  // namespace

void MaskRows::listRows(const Problem& problem, const Task& task, const Row* rows) {
  kvHeadStride_ = mask_.rows.headStride * problem.group;
  heads_ = kvHeadStride_ == 0 ? 1 : task.heads;
  for (; rowCount_ < task.rows; ++rowCount_) {
    const Row& row = rows[rowCount_];
    rows_[rowCount_] = row.in(mask_.rows, task.firstHead * problem.group + row.member);
  }
}

void MaskRows::coverRow(const char* row, int first, int count, Cover& cover) const {
  const Int64 stride = mask_.rows.channelStride;
  row += first * stride;
  if (mask_.kind == Mask::Kind::kBool) return coverBits<uint8_t>(row, stride, count, 0, 0, 1, cover);
  withFormat(mask_.biasType, [&](auto format) {
    using Unit = typename decltype(format)::Unit;
    coverBits<Unit>(row, stride, count, format.narrow(hidingBias_), format.narrow(-__builtin_inff()), 0, cover);
  });
}

bool MaskRows::eachShows(int begin, int end) const {
  for (int row = 0; row < rowCount_; ++row) {
    Cover found{row > 0 && rows_[row] == rows_[row - 1], false};
    for (int first = begin; first < end && !found.shows; first += kTileTokens) {
      coverRow(rows_[row], first, lesser(kTileTokens, end - first), found);
    }
    if (!found.shows) return false;
  }
  return true;
}

void MaskRows::cover(int first, int count, Cover& cover) const {
  for (int head = 0; head < heads_; ++head) {
    for (int row = 0; row < rowCount_; ++row) {
      if (cover.isMixed()) return;
      if (row == 0 || rows_[row] != rows_[row - 1]) coverRow(of(head, row), first, count, cover);
    }
  }
}

bool MaskRows::shows(int first, int count) const {
  Cover found{false, true};
  cover(first, count, found);
  return found.shows;
}

TokenSet MaskRows::trim(const TokenSet& set) const {
  int first = set.sinkEnd > set.sinkBegin ? set.sinkBegin : set.begin, last = set.end;
  for (int step = 8 * kTileTokens; step >= kBlockTokens; step /= 8) {
    while (last - first > step && !shows(first, step)) first += step;
    while (last - first > step && !shows(last - step, step)) last -= step;
  }
  return set.within(first, last);
}

}  // namespace xqa::detail::cpu

#include "cpu/kernel/mask.h"

#include <initializer_list>

#include "cpu/elements.h"

namespace xqa::detail::cpu {
namespace {

// Compares bits, with those that hide a token and those that leave it as it is.
template <typename Unit>
void coverRow(const char* entries, Int64 stride, int count, Unit hidden, Unit plain, Cover& cover) {
  Unit shows = 0, alters = 0;
  const auto scan = [&](Int64 step) {
    for (int index = 0; index < count; ++index) {
      const auto entry = load<Unit>(entries + index * step);
      shows |= entry ^ hidden;
      alters |= entry ^ plain;
    }
  };
  stride == sizeof(Unit) ? scan(sizeof(Unit)) : scan(stride);  // the first vectorises
  cover = {cover.shows || shows != 0, cover.alters || alters != 0};
}

template <Element kType>
void coverBias(const char* entries, Int64 stride, int count, Cover& cover) {
  coverRow<typename Format<kType>::Unit>(entries, stride, count, Format<kType>::narrow(-__builtin_inff()), 0, cover);
}

void coverBools(const char* entries, Int64 stride, int count, Cover& cover) {
  coverRow<uint8_t>(entries, stride, count, 0, 1, cover);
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

void MaskRows::cover(int first, int count, Cover& cover) const {
  const auto scan = mask_.kind == Mask::Kind::kBool        ? coverBools
                    : mask_.biasType == Element::kFloat32  ? coverBias<Element::kFloat32>
                    : mask_.biasType == Element::kBFloat16 ? coverBias<Element::kBFloat16>
                                                           : coverBias<Element::kFloat16>;
  const Int64 stride = mask_.rows.channelStride;
  for (int head = 0; head < heads_; ++head) {
    for (int row = 0; row < rowCount_; ++row) {
      if (cover.isMixed()) return;
      if (row == 0 || rows_[row] != rows_[row - 1]) scan(of(head, row) + first * stride, stride, count, cover);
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
  for (const int step : {8 * kTileTokens, kTileTokens, kBlockTokens}) {
    while (last - first > step && !shows(first, step)) first += step;
    while (last - first > step && !shows(last - step, step)) last -= step;
  }
  return set.within(first, last);
}

}  // namespace xqa::detail::cpu

#include "call/memory.h"

#include <algorithm>
#include <array>

#include "call/call.h"

namespace xqa::detail {
namespace {

// The offsets sum(index[i] * stride[i]) for 0 <= index[i] <= last[i].
class Lattice {
 public:
  void addAxesOf(const TensorView& tensor) {
    add(1, bytesOf(tensor.dtype) - 1);
    for (int axis = 0; axis < tensor.rank; ++axis) add(byteStride(tensor, axis), tensor.shape[axis] - 1);
  }

  // Nested layouts leave one or two candidates per axis. A search that runs long answers yes, the safe side.
  bool contains(int64_t offset) {
    std::sort(axes_.begin(), axes_.end(), [](const Axis& a, const Axis& b) { return a.stride > b.stride; });
    return search(0, offset, span_);
  }

 private:
  struct Axis {
    int64_t stride, last;
  };

  void add(int64_t stride, int64_t last) {
    if (stride == 0) return;
    int index = 0;
    while (index < count_ && axes_[index].stride != stride) ++index;
    count_ = std::max(count_, index + 1);
    axes_[index] = {stride, axes_[index].last + last};
    span_ += stride * last;
  }

  bool search(int depth, int64_t offset, int64_t span) {
    if (depth == count_) return offset == 0;
    const auto [stride, last] = axes_[depth];
    const int64_t finer = span - stride * last;
    for (int64_t index = std::min(last, offset / stride); index >= 0 && offset - index * stride <= finer; --index) {
      if (--budget_ < 0 || search(depth + 1, offset - index * stride, finer)) return true;
    }
    return false;
  }

  std::array<Axis, 2 * TensorView::kMaxRank + 1> axes_{};
  int count_ = 0;
  int64_t span_ = 0;
  int budget_ = 1 << 20;
};

}  // namespace

MemoryRange rangeOf(const TensorView& tensor, bool written) {
  if (isEmpty(tensor)) return {tensor.data, 0, written};
  int64_t elements = 1;
  for (int axis = 0; axis < tensor.rank; ++axis) elements += (tensor.shape[axis] - 1) * tensor.strides[axis];
  return {tensor.data, static_cast<size_t>(elements * bytesOf(tensor.dtype)), written};
}

bool shareMemory(const TensorView& a, const TensorView& b) {
  const size_t bytesA = rangeOf(a).bytes, bytesB = rangeOf(b).bytes;
  const auto beginA = reinterpret_cast<uintptr_t>(a.data), beginB = reinterpret_cast<uintptr_t>(b.data);
  if (bytesA == 0 || bytesB == 0 || beginA + bytesA <= beginB || beginB + bytesB <= beginA) return false;

  // Counting b's bytes back from its last one turns `beginA + i == beginB + j` into a single sum.
  Lattice sums;
  sums.addAxesOf(a);
  sums.addAxesOf(b);
  return sums.contains(static_cast<int64_t>(beginB + bytesB - 1 - beginA));
}

bool hasDistinctElements(const TensorView& tensor) {
  if (isEmpty(tensor)) return true;
  for (int axis = 0; axis < tensor.rank; ++axis) {
    if (tensor.shape[axis] == 1) continue;
    int64_t finer = 0;
    for (int other = 0; other < tensor.rank; ++other) {
      if (other != axis && tensor.strides[other] <= tensor.strides[axis]) {
        finer += (tensor.shape[other] - 1) * tensor.strides[other];
      }
    }
    if (tensor.strides[axis] <= finer) return false;
  }
  return true;
}

}  // namespace xqa::detail

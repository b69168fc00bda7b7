#include "xqa/tensor.h"

#include <algorithm>

#include "xqa/errors.h"

namespace xqa {

TensorView TensorView::contiguous(const void* data, DataType dtype, std::initializer_list<int64_t> shape) {
  if (shape.size() > kMaxRank) throw ArgumentError("a TensorView has at most 4 dimensions");
  TensorView view;
  view.data = const_cast<void*>(data);
  view.dtype = dtype;
  view.rank = static_cast<int>(shape.size());
  std::copy(shape.begin(), shape.end(), view.shape.begin());
  int64_t stride = 1;
  for (int axis = view.rank - 1; axis >= 0; --axis) {
    view.strides[axis] = stride;
    if (__builtin_mul_overflow(stride, view.shape[axis], &stride)) throw ArgumentError("the shape is too large");
  }
  return view;
}

}  // namespace xqa

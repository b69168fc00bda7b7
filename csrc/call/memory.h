// Which bytes a strided view covers.
#pragma once

#include <algorithm>
#include <cstdint>

#include "call/data_types.h"
#include "common/problem.h"

namespace xqa::detail {

// Absent, or without elements.
inline bool isEmpty(const TensorView& tensor) {
  for (int axis = 0; axis < tensor.rank; ++axis) {
    if (tensor.shape[axis] == 0) return true;
  }
  return !tensor;
}

// 0 along an axis that is never stepped, whose stride may be anything.
inline int64_t byteStride(const TensorView& tensor, int axis) {
  return tensor.shape[axis] > 1 && !isEmpty(tensor) ? tensor.strides[axis] * bytesOf(tensor.dtype) : 0;
}

// Of a cached vector, however many a byte holds.
inline int64_t channelsOf(const TensorView& cache) {
  return std::min<int64_t>(cache.shape[3], kMaxTokens) * (cache.dtype == DataType::kFloat4E2M1x2 ? 2 : 1);
}

// Interleaved views of one buffer, such as the K and V halves of a pool, share no byte.
bool shareMemory(const TensorView& a, const TensorView& b);

// False unless each axis steps over everything that the finer ones cover.
bool hasDistinctElements(const TensorView& tensor);

}  // namespace xqa::detail

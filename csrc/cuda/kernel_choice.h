// Which attention kernel serves a problem.
#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <string>

#include "cuda/kernel_spec.h"

namespace xqa::detail {

struct PlanTarget {
  int arch;  // what the cubins are built for
  int smCount;
  int sharedBytesPerSM;
  std::optional<XQAKernelType> kernelType;  // the one to prefer
  Tuning tuning;
};

// A four-dimensional tiled tensor map of kMapElementBytes, with unit strides, no interleave and zero fill.
struct TensorMapShape {
  void* data;
  std::array<uint64_t, 4> sizes;
  std::array<uint64_t, 3> strides;  // in bytes
  std::array<uint32_t, 4> box;
  int swizzleBytes;  // 64 or 128
};

// For units of up to `queries` new tokens.
AttentionShape shapeOf(const Problem& problem, int queries);

// Sets `note` to why the Hopper type was passed over, if it was.
KernelSpec chooseKernel(const Problem& problem, const AttentionShape& shape, const PlanTarget& target,
                        std::string& note);

// Those of the keys and of the values.
std::array<TensorMapShape, 2> tensorMapsFor(const Problem& problem, const Geometry& geometry);

}  // namespace xqa::detail

// From a problem to its launches, without touching the driver.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "cuda/kernel_spec.h"
#include "kernels/params.h"

namespace xqa::detail {

struct PlanTarget {
  int arch;  // what the cubins are built for
  int smCount;
  int sharedBytesPerSM;
  std::optional<XQAKernelType> kernelType;  // the one to prefer
  Tuning tuning;
};

struct Launch {
  KernelSpec spec;
  std::array<unsigned, 2> grid;
  unsigned threads;
  unsigned sharedBytes;   // dynamic; the same for every launch of one spec
  bool overlapsPrevious;  // may use programmatic stream serialisation
};

// A four-dimensional tiled tensor map with unit element strides, no interleave and zero fill.
struct TensorMapShape {
  void* data;
  int elementBytes;  // 1 or 2; the elements are unsigned integers
  std::array<uint64_t, 4> sizes;
  std::array<uint64_t, 3> strides;  // in bytes
  std::array<uint32_t, 4> box;
  int swizzleBytes;  // 64 or 128
};

struct Plan {
  std::vector<Launch> launches;  // in order; none for an empty call
  Schedule schedule{};           // less its addresses, which lie in the workspace
  size_t partialsOffset = 0, rotatedQOffset = 0, workspaceBytes = 0;
  std::vector<TensorMapShape> tensorMaps;
  std::string note;  // why the Hopper kernel was passed over
};

// Throws UnsupportedError, saying why, if no CUDA kernel can serve the problem.
Plan makePlan(const Problem& problem, const PlanTarget& target);

// Calls `launch` for each of the plan's launches, with the address of the kernel's one argument.
// `maps` are the plan's `tensorMaps`, as the driver encoded them.
void forEachLaunch(const Problem& problem, const Plan& plan, void* workspace, const std::vector<TensorMap>& maps,
                   const std::function<void(const Launch& launch, void* argument)>& launch);

}  // namespace xqa::detail

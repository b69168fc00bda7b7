#pragma once

#include "cuda/cubin_file.h"
#include "cuda/kernel_spec.h"

namespace xqa::detail {

// For `cudaMajor` where no driver is in view, as in a warm-up.
constexpr int kAnyCudaMajor = 1000;

// Where cubins come from: all that the precompiled and JIT implementations differ in. `cudaMajor` is the newest CUDA
// that the driver runs. Each method throws UnsupportedError, saying what to install, if there is no cubin to be had.
class CubinSource {
 public:
  virtual ~CubinSource() = default;

  // The architecture of the cubins that serve a device.
  virtual int archFor(int deviceArch) const = 0;
  // Compiles nothing.
  virtual void require(const KernelSpec& spec, int cudaMajor) const = 0;
  virtual Cubin fetch(const KernelSpec& spec, int cudaMajor) const = 0;
};

}  // namespace xqa::detail

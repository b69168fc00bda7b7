#pragma once

#include <atomic>
#include <map>
#include <mutex>
#include <shared_mutex>
#include <string>

#include "cuda/cubin_source.h"
#include "cuda/driver.h"
#include "cuda/plan.h"

namespace xqa::detail {

// One GPU and the kernels loaded on it. Every runner shares it, and it lasts as long as the process: a kernel is
// loaded once and never unloaded, because a captured graph may launch it at any time.
class CudaDevice {
 public:
  // Throws UnsupportedError if there is no such device, or no driver.
  static CudaDevice& get(int index);

  std::string name;
  int arch = 0;  // 10 x major + minor
  int smCount = 0;
  int sharedBytesPerSM = 0, sharedBytesPerBlock = 0;

  // Makes the device's primary context current for a while, and then restores the thread's own, or none.
  class Scope {
   public:
    explicit Scope(CudaDevice& device);
    Scope(const Scope&) = delete;
    Scope& operator=(const Scope&) = delete;
    ~Scope();

   private:
    const Driver& driver_;
    bool pushed_;
  };

  // A refusal is kept too: a model whose shape is not precompiled asks again at every call.
  struct Kernel {
    cu::Function function = nullptr;
    std::string obstacle;  // why there is none to be had
  };

  // Null if the kernel has yet to be loaded, and nothing is known to stand in its way. Compiles and loads nothing.
  const Kernel* lookUp(const CubinSource& source, const Launch& launch);
  const Kernel& load(const CubinSource& source, const Launch& launch);

  // A call that only appends has no result to make NaN. Its kernel sets this flag, in host memory, if it drops a token,
  // and the first call to find it set throws. Both need a Scope.
  int* droppedTokenFlag();
  void reportDroppedTokens();

 private:
  explicit CudaDevice(int index);
  cu::Context context();
  const Kernel& refuse(const CubinSource& source, const KernelSpec& spec, const std::string& obstacle);

  int handle_ = 0;
  std::once_flag contextRetained_;
  cu::Context context_ = nullptr;
  std::once_flag flagAllocated_;
  std::atomic<int*> droppedToken_ = nullptr;
  std::shared_mutex mutex_;
  std::map<const CubinSource*, std::map<KernelSpec, Kernel>> kernels_;
};

}  // namespace xqa::detail

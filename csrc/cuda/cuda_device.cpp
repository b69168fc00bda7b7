#include "cuda/cuda_device.h"

#include <array>
#include <new>
#include <vector>

#include "xqa/errors.h"

namespace xqa::detail {
namespace {

// Loading a module or allocating enqueues nothing, so it is safe while this thread or another captures a graph. Without
// this, the driver may count it among the calls that invalidate the capture.
class RelaxedCapture {
 public:
  RelaxedCapture() { driver_.exchangeCaptureMode(&mode_); }
  RelaxedCapture(const RelaxedCapture&) = delete;
  RelaxedCapture& operator=(const RelaxedCapture&) = delete;
  ~RelaxedCapture() { driver_.exchangeCaptureMode.status(&mode_); }

 private:
  const Driver& driver_ = driver();
  cu::CaptureMode mode_ = cu::CaptureMode::kRelaxed;
};

cu::Function loadKernel(const std::string& image, const Launch& launch) {
  constexpr int kInvalidImage = 200, kNoBinaryForGpu = 209, kInvalidSource = 300;
  const RelaxedCapture relaxed;

  cu::Module module = nullptr;
  const int result = driver().loadModule.status(&module, image.data());
  if (result == kInvalidImage || result == kNoBinaryForGpu || result == kInvalidSource) {
    throw UnsupportedError("the driver rejects the cubin (" + describeDriverError("cuModuleLoadData", result) +
                           "): install a newer NVIDIA driver");
  }
  if (result != 0) throwDriverError("cuModuleLoadData", result);

  cu::Function function = nullptr;
  driver().getFunction(&function, module, launch.spec.name().c_str());
  driver().setFunctionAttribute(function, cu::FunctionAttribute::kMaxDynamicSharedBytes,
                                static_cast<int>(launch.sharedBytes));
  return function;
}

}  // namespace

CudaDevice& CudaDevice::get(int index) {
  struct Slot {
    std::once_flag created;
    CudaDevice* device = nullptr;
  };
  const int count = driver().deviceCount;
  static auto& slots = *new std::vector<Slot>(count);  // outlives threads that still launch at exit
  if (index < 0 || index >= count) {
    throw UnsupportedError("there is no CUDA device " + std::to_string(index) + " among " + std::to_string(count));
  }
  Slot& slot = slots[index];
  std::call_once(slot.created, [&] { slot.device = new CudaDevice(index); });
  return *slot.device;
}

CudaDevice::CudaDevice(int index) {
  driver().getDevice(&handle_, index);
  std::array<char, 256> text{};
  driver().getDeviceName(text.data(), text.size() - 1, handle_);
  name = text.data();

  const auto attribute = [&](cu::DeviceAttribute which) {
    int value = 0;
    driver().getDeviceAttribute(&value, which, handle_);
    return value;
  };
  arch = 10 * attribute(cu::DeviceAttribute::kCapabilityMajor) + attribute(cu::DeviceAttribute::kCapabilityMinor);
  smCount = attribute(cu::DeviceAttribute::kMultiprocessorCount);
  sharedBytesPerSM = attribute(cu::DeviceAttribute::kSharedBytesPerMultiprocessor);
  sharedBytesPerBlock = attribute(cu::DeviceAttribute::kSharedBytesPerBlockOptIn);
}

cu::Context CudaDevice::context() {
  std::call_once(contextRetained_, [&] { driver().retainPrimaryContext(&context_, handle_); });
  return context_;
}

CudaDevice::Scope::Scope(CudaDevice& device) : driver_(driver()) {
  cu::Context current = nullptr;
  driver_.getCurrentContext(&current);
  pushed_ = current != device.context();
  if (pushed_) driver_.pushContext(device.context());
}

CudaDevice::Scope::~Scope() {
  cu::Context popped = nullptr;
  if (pushed_) driver_.popContext.status(&popped);
}

int* CudaDevice::droppedTokenFlag() {
  std::call_once(flagAllocated_, [&] {
    constexpr unsigned kMappedOnDevice = 2;  // with unified addressing, at the same address
    const RelaxedCapture relaxed;
    void* memory = nullptr;
    driver().allocateOnHost(&memory, sizeof(int), kMappedOnDevice);
    droppedToken_ = new (memory) int(0);
  });
  return droppedToken_;
}

void CudaDevice::reportDroppedTokens() {
  int* flag = droppedToken_;
  if (flag == nullptr || __atomic_load_n(flag, __ATOMIC_RELAXED) == 0) return;
  __atomic_store_n(flag, 0, __ATOMIC_RELAXED);
  throw ArgumentError(
      "an earlier append_kv on this GPU dropped a token whose length, slot, block or RoPE position was out of range; "
      "check=True there names it. This call has done nothing");
}

const CudaDevice::Kernel* CudaDevice::lookUp(const CubinSource& source, const Launch& launch) {
  if (const std::shared_lock lock(mutex_); kernels_.count(&source) != 0) {
    const auto& kernels = kernels_.at(&source);
    if (const auto found = kernels.find(launch.spec); found != kernels.end()) return &found->second;
  }
  if (launch.sharedBytes > static_cast<unsigned>(sharedBytesPerBlock)) {
    return &refuse(source, launch.spec,
                   launch.spec.name() + " needs " + std::to_string(launch.sharedBytes) +
                       " bytes of shared memory, and " + name + " has " + std::to_string(sharedBytesPerBlock));
  }
  try {
    source.require(launch.spec, driver().cudaMajor());
    return nullptr;
  } catch (const UnsupportedError& error) {
    return &refuse(source, launch.spec, error.what());
  }
}

const CudaDevice::Kernel& CudaDevice::load(const CubinSource& source, const Launch& launch) {
  try {
    // No lock is held while compiling, so other threads go on launching what is loaded.
    const Cubin cubin = source.fetch(launch.spec, driver().cudaMajor());

    const Scope scope(*this);
    const std::unique_lock lock(mutex_);
    auto& kernels = kernels_[&source];
    if (kernels.count(launch.spec) == 0) kernels.emplace(launch.spec, Kernel{loadKernel(cubin.image, launch), ""});
    return kernels.at(launch.spec);
  } catch (const UnsupportedError& error) {
    return refuse(source, launch.spec, error.what());
  }
}

const CudaDevice::Kernel& CudaDevice::refuse(const CubinSource& source, const KernelSpec& spec,
                                             const std::string& obstacle) {
  const std::unique_lock lock(mutex_);
  return kernels_[&source].emplace(spec, Kernel{nullptr, obstacle}).first->second;
}

}  // namespace xqa::detail

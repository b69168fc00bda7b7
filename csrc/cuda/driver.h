// The part of the CUDA driver API that xqa uses, declared from NVIDIA's documentation so that it builds with no
// toolkit.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <string>

#include "cuda/shared_library.h"
#include "xqa/tensor.h"

namespace xqa::detail {

namespace cu {

using Context = struct ContextTag*;
using Module = struct ModuleTag*;
using Function = struct FunctionTag*;
using DevicePointer = uint64_t;

enum class DeviceAttribute : int {
  kMultiprocessorCount = 16,
  kCapabilityMajor = 75,
  kCapabilityMinor = 76,
  kSharedBytesPerMultiprocessor = 81,
  kSharedBytesPerBlockOptIn = 97,
};
enum class FunctionAttribute : int { kMaxDynamicSharedBytes = 8 };
enum class CaptureMode : int { kGlobal, kThreadLocal, kRelaxed };
enum class CaptureStatus : int { kNone, kActive, kInvalidated };
enum class LaunchAttributeId : int { kProgrammaticStreamSerialization = 6 };

enum class MapDataType : int { kUint8, kUint16 };
enum class MapInterleave : int { kNone };
enum class MapSwizzle : int { kNone, k32Bytes, k64Bytes, k128Bytes };
enum class MapL2Promotion : int { kNone, k64Bytes, k128Bytes, k256Bytes };
enum class MapFill : int { kZero };

struct LaunchAttribute {
  LaunchAttributeId id;
  alignas(8) std::array<int, 16> value;  // a union of 64 bytes
};
static_assert(sizeof(LaunchAttribute) == 72);

struct LaunchConfig {
  std::array<unsigned, 3> grid, block;
  unsigned sharedBytes;
  Stream stream;
  LaunchAttribute* attributes;
  unsigned attributeCount;
};
static_assert(sizeof(LaunchConfig) == 56);

}  // namespace cu

// libcuda.so.1, opened but not initialised.
const SharedLibrary& driverLibrary();

std::string describeDriverError(const char* function, int result);
[[noreturn]] void throwDriverError(const char* function, int result);

template <typename... Arguments>
class DriverFunction {
 public:
  explicit DriverFunction(const char* symbol)
      : symbol_(symbol), function_(driverLibrary().find<int(Arguments...)>(symbol)) {}

  int status(Arguments... arguments) const noexcept {
    constexpr int kSymbolNotFound = 500;
    return function_ != nullptr ? function_(arguments...) : kSymbolNotFound;
  }

  void operator()(Arguments... arguments) const {
    if (const int result = status(arguments...)) throwDriverError(symbol_, result);
  }

 private:
  const char* symbol_;
  int (*function_)(Arguments...);
};

// Where a function has several versions, the bare symbol is the oldest: each name here is the one that is declared.
struct Driver {
  int version = 0;  // 1000 x major + 10 x minor of the newest CUDA that it runs
  int deviceCount = 0;

  DriverFunction<unsigned> init{"cuInit"};
  DriverFunction<int*> getVersion{"cuDriverGetVersion"};
  DriverFunction<int*> getDeviceCount{"cuDeviceGetCount"};
  DriverFunction<int*, int> getDevice{"cuDeviceGet"};
  DriverFunction<char*, int, int> getDeviceName{"cuDeviceGetName"};
  DriverFunction<int*, cu::DeviceAttribute, int> getDeviceAttribute{"cuDeviceGetAttribute"};

  DriverFunction<cu::Context*, int> retainPrimaryContext{"cuDevicePrimaryCtxRetain"};
  DriverFunction<cu::Context*> getCurrentContext{"cuCtxGetCurrent"};
  DriverFunction<cu::Context> pushContext{"cuCtxPushCurrent_v2"};
  DriverFunction<cu::Context*> popContext{"cuCtxPopCurrent_v2"};

  DriverFunction<cu::Module*, const void*> loadModule{"cuModuleLoadData"};
  DriverFunction<cu::Function*, cu::Module, const char*> getFunction{"cuModuleGetFunction"};
  DriverFunction<cu::Function, cu::FunctionAttribute, int> setFunctionAttribute{"cuFuncSetAttribute"};
  DriverFunction<const cu::LaunchConfig*, cu::Function, void**, void**> launchKernel{"cuLaunchKernelEx"};
  DriverFunction<void*, cu::MapDataType, uint32_t, void*, const uint64_t*, const uint64_t*, const uint32_t*,
                 const uint32_t*, cu::MapInterleave, cu::MapSwizzle, cu::MapL2Promotion, cu::MapFill>
      encodeTensorMap{"cuTensorMapEncodeTiled"};

  DriverFunction<cu::DevicePointer*, size_t, Stream> allocateAsync{"cuMemAllocAsync"};
  DriverFunction<cu::DevicePointer, Stream> freeAsync{"cuMemFreeAsync"};
  DriverFunction<void**, size_t, unsigned> allocateOnHost{"cuMemHostAlloc"};
  DriverFunction<void*, cu::DevicePointer, size_t, Stream> copyToHostAsync{"cuMemcpyDtoHAsync_v2"};
  DriverFunction<Stream> synchronize{"cuStreamSynchronize"};
  DriverFunction<Stream, cu::CaptureStatus*> getCaptureStatus{"cuStreamIsCapturing"};
  DriverFunction<cu::CaptureMode*> exchangeCaptureMode{"cuThreadExchangeStreamCaptureMode"};

  int cudaMajor() const { return version / 1000; }
  std::string cudaVersion() const { return std::to_string(cudaMajor()) + "." + std::to_string(version % 1000 / 10); }
};

// Initialises the driver on first use. Throws UnsupportedError, saying what to install, if there is none to use.
const Driver& driver();

// False on a machine with no driver or no device. A driver that is there and fails is for `driver` to report.
bool hasGpu();

// The driver release that a major version of CUDA needs, as in "an NVIDIA driver from 580 on".
std::string driverFor(int cudaMajor);

}  // namespace xqa::detail

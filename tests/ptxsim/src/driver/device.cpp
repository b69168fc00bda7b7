// Initialisation, errors, devices, contexts, and the controls that tests use.
#include <cstdio>
#include <cstdlib>

#include "driver/driver.h"

namespace ptxsim {
namespace {

constexpr u32 kKiB = 1024, kMiB = kKiB * kKiB;

constexpr Architecture kArchitectures[] = {
    {75, "T4", 40, 64 * kKiB, 64 * kKiB, 1024, 16, 4 * kMiB},
    {80, "A100", 108, 163 * kKiB, 164 * kKiB, 2048, 32, 40 * kMiB},
    {86, "A40", 84, 99 * kKiB, 100 * kKiB, 1536, 16, 6 * kMiB},
    {89, "L40S", 142, 99 * kKiB, 100 * kKiB, 1536, 24, 96 * kMiB},
    {90, "H100", 132, 227 * kKiB, 228 * kKiB, 2048, 32, 50 * kMiB},
    {100, "B200", 148, 227 * kKiB, 228 * kKiB, 2048, 32, 126 * kMiB},
    {120, "RTX 5090", 170, 99 * kKiB, 100 * kKiB, 1536, 24, 96 * kMiB},
};

std::string setting(const char* name, const char* otherwise) {
  const char* value = std::getenv(name);
  return value != nullptr ? value : otherwise;
}

u64 numericSetting(const char* name, const char* otherwise) {
  return std::strtoull(setting(name, otherwise).c_str(), nullptr, 10);
}

Architecture architectureNamed(const std::string& name) {
  for (const Architecture& architecture : kArchitectures) {
    if (name == format("sm_%d", architecture.number)) return architecture;
  }
  fail(Result::kInvalidDevice, "PTXSIM_ARCH names no known architecture: %s", name.c_str());
}

// CUdevice_attribute.
u32 attributeOf(const Architecture& architecture, int attribute) {
  switch (attribute) {
    case 1:
      return kThreadsPerBlock;
    case 2:
    case 3:
    case 4:
      return kLargestBlock[attribute - 2];
    case 5:
    case 6:
    case 7:
      return kLargestGrid[attribute - 5];
    case 8:
      return kSharedWithoutOptIn;
    case 10:
      return kWarpSize;
    case 12:
    case 82:
      return kRegistersPerBlock;
    case 16:
      return architecture.multiprocessors;
    case 38:
      return architecture.l2_bytes;
    case 39:
      return architecture.threads_per_multiprocessor;
    case 75:
      return architecture.number / 10;
    case 76:
      return architecture.number % 10;
    case 81:
      return architecture.shared_per_multiprocessor;
    case 97:
      return architecture.shared_per_block;
    case 106:
      return architecture.blocks_per_multiprocessor;
    case 111:
      return architecture.reservedShared();
    case 115:
      return 1;  // Memory pools.
    default:
      fail(Result::kInvalidValue, "device attribute %d is not simulated", attribute);
  }
}

const char* nameOf(Result result) {
  switch (result) {
    case Result::kSuccess:
      return "CUDA_SUCCESS";
    case Result::kInvalidValue:
      return "CUDA_ERROR_INVALID_VALUE";
    case Result::kOutOfMemory:
      return "CUDA_ERROR_OUT_OF_MEMORY";
    case Result::kNotInitialized:
      return "CUDA_ERROR_NOT_INITIALIZED";
    case Result::kInvalidDevice:
      return "CUDA_ERROR_INVALID_DEVICE";
    case Result::kInvalidImage:
      return "CUDA_ERROR_INVALID_IMAGE";
    case Result::kInvalidContext:
      return "CUDA_ERROR_INVALID_CONTEXT";
    case Result::kNoBinaryForGpu:
      return "CUDA_ERROR_NO_BINARY_FOR_GPU";
    case Result::kInvalidPtx:
      return "CUDA_ERROR_INVALID_PTX";
    case Result::kUnsupportedPtxVersion:
      return "CUDA_ERROR_UNSUPPORTED_PTX_VERSION";
    case Result::kInvalidHandle:
      return "CUDA_ERROR_INVALID_HANDLE";
    case Result::kIllegalState:
      return "CUDA_ERROR_ILLEGAL_STATE";
    case Result::kNotFound:
      return "CUDA_ERROR_NOT_FOUND";
    case Result::kIllegalAddress:
      return "CUDA_ERROR_ILLEGAL_ADDRESS";
    case Result::kLaunchOutOfResources:
      return "CUDA_ERROR_LAUNCH_OUT_OF_RESOURCES";
    case Result::kLaunchTimeout:
      return "CUDA_ERROR_LAUNCH_TIMEOUT";
    case Result::kIllegalInstruction:
      return "CUDA_ERROR_ILLEGAL_INSTRUCTION";
    case Result::kMisalignedAddress:
      return "CUDA_ERROR_MISALIGNED_ADDRESS";
    case Result::kLaunchFailed:
      return "CUDA_ERROR_LAUNCH_FAILED";
    case Result::kNotSupported:
      return "CUDA_ERROR_NOT_SUPPORTED";
    case Result::kCaptureUnsupported:
      return "CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED";
    case Result::kCaptureInvalidated:
      return "CUDA_ERROR_STREAM_CAPTURE_INVALIDATED";
    case Result::kCaptureImplicit:
      return "CUDA_ERROR_STREAM_CAPTURE_IMPLICIT";
    case Result::kCaptureWrongThread:
      return "CUDA_ERROR_STREAM_CAPTURE_WRONG_THREAD";
  }
  return nullptr;
}

Context* checked(Context* context) {
  for (const Context& known : driver().contexts) {
    if (&known == context) return context;
  }
  fail(Result::kInvalidContext, "there is no such context");
}

}  // namespace

Driver::Driver()
    : architecture(architectureNamed(setting("PTXSIM_ARCH", "sm_80"))),
      version(static_cast<int>(numericSetting("PTXSIM_DRIVER_VERSION", "13000"))),
      seed(numericSetting("PTXSIM_SEED", "0")),
      report_path(setting("PTXSIM_REPORT", "")),
      refuses_tensor_maps(numericSetting("PTXSIM_REFUSE_TENSOR_MAPS", "0") != 0),
      contexts(numericSetting("PTXSIM_DEVICES", "1")) {
  if (const auto sms = numericSetting("PTXSIM_SMS", "0")) {
    architecture.l2_bytes = std::min<u64>(architecture.l2_bytes * sms / architecture.multiprocessors, UINT32_MAX);
    architecture.multiprocessors = sms;
  }
  for (size_t device = 0; device < contexts.size(); ++device) contexts[device].device = static_cast<int>(device);
}

// Never destroyed, since callers' own destructors may still use it at exit.
Driver& driver() {
  static Driver& instance = *new Driver;
  return instance;
}

ThreadState& thisThread() {
  thread_local ThreadState state;
  return state;
}

Context& contextOfDevice(int device) {
  if (device < 0 || device >= static_cast<int>(driver().contexts.size())) {
    fail(Result::kInvalidDevice, "there is no device %d", device);
  }
  return driver().contexts[device];
}

Context& currentContext() {
  const std::vector<Context*>& stack = thisThread().context_stack;
  if (stack.empty()) fail(Result::kInvalidContext, "no context is current on this thread");
  if (stack.back()->references == 0) fail(Result::kInvalidContext, "the current context has been released");
  return *stack.back();
}

Result recordError(const char* call, Error error) {
  error.text = "ptxsim: " + std::string(call) + ": " + error.text;
  std::fprintf(stderr, "%s\n", error.text.c_str());
  thisThread().last_error = std::move(error);
  return thisThread().last_error.result;
}

PTXSIM_EXPORT Result cuInit(unsigned flags) {
  const auto initialise = [&] {
    require(flags == 0, "the flags must be 0");
    driver().initialised = true;
  };
  return entryPoint(__func__, initialise, false);
}

PTXSIM_EXPORT Result cuDriverGetVersion(int* version) {
  return entryPoint(__func__, [&] { *version = driver().version; }, false);
}

// NVRTC asks for private interfaces, and manages without them.
PTXSIM_EXPORT Result cuGetExportTable(const void**, const void*) { return Result::kNotSupported; }

PTXSIM_EXPORT Result cuGetErrorName(Result result, const char** name) {
  *name = nameOf(result);
  return *name != nullptr ? Result::kSuccess : Result::kInvalidValue;
}

// For this thread's latest error, the whole report. It lasts until the next error.
PTXSIM_EXPORT Result cuGetErrorString(Result result, const char** text) {
  const Error& last = thisThread().last_error;
  if (result == Result::kSuccess || result != last.result) return cuGetErrorName(result, text);
  *text = last.text.c_str();
  return Result::kSuccess;
}

PTXSIM_EXPORT Result cuDeviceGetCount(int* count) {
  return entryPoint(__func__, [&] { *count = static_cast<int>(driver().contexts.size()); });
}

PTXSIM_EXPORT Result cuDeviceGet(int* device, int ordinal) {
  return entryPoint(__func__, [&] { *device = contextOfDevice(ordinal).device; });
}

PTXSIM_EXPORT Result cuDeviceGetName(char* name, int length, int device) {
  return entryPoint(__func__, [&] {
    contextOfDevice(device);
    require(length > 0, "the name needs room");
    std::snprintf(name, length, "Simulated %s", driver().architecture.product);
  });
}

PTXSIM_EXPORT Result cuDeviceGetAttribute(int* value, int attribute, int device) {
  return entryPoint(__func__, [&] {
    contextOfDevice(device);
    *value = static_cast<int>(attributeOf(driver().architecture, attribute));
  });
}

PTXSIM_EXPORT Result cuDevicePrimaryCtxRetain(Context** context, int device) {
  return entryPoint(__func__, [&] {
    *context = &contextOfDevice(device);
    ++(*context)->references;
  });
}

PTXSIM_EXPORT Result cuDevicePrimaryCtxRelease_v2(int device) {
  return entryPoint(__func__, [&] {
    Context& context = contextOfDevice(device);
    if (context.references == 0) fail(Result::kInvalidContext, "the context has not been retained");
    --context.references;
  });
}

PTXSIM_EXPORT Result cuCtxGetCurrent(Context** context) {
  return entryPoint(__func__, [&] {
    const std::vector<Context*>& stack = thisThread().context_stack;
    *context = stack.empty() ? nullptr : stack.back();
  });
}

PTXSIM_EXPORT Result cuCtxSetCurrent(Context* context) {
  return entryPoint(__func__, [&] {
    std::vector<Context*>& stack = thisThread().context_stack;
    if (context != nullptr) checked(context);
    if (!stack.empty()) stack.pop_back();
    if (context != nullptr) stack.push_back(context);
  });
}

PTXSIM_EXPORT Result cuCtxPushCurrent_v2(Context* context) {
  return entryPoint(__func__, [&] { thisThread().context_stack.push_back(checked(context)); });
}

PTXSIM_EXPORT Result cuCtxPopCurrent_v2(Context** context) {
  return entryPoint(__func__, [&] {
    std::vector<Context*>& stack = thisThread().context_stack;
    if (stack.empty()) fail(Result::kInvalidContext, "no context is current on this thread");
    if (context != nullptr) *context = stack.back();
    stack.pop_back();
  });
}

PTXSIM_EXPORT Result cuCtxGetDevice(int* device) {
  return entryPoint(__func__, [&] { *device = currentContext().device; });
}

struct PtxsimRange {
  const void* begin;
  size_t bytes;
  int writable;
};

// Replaces the host memory that this thread's launches may touch, and says where to launch.
PTXSIM_EXPORT Result ptxsimAdoptHostMemory(const PtxsimRange* ranges, size_t count, int* device, void** stream) {
  ThreadState& thread = thisThread();
  thread.host_memory.clear();
  thread.latest_launch.reset();
  for (size_t i = 0; i < count; ++i) {
    const auto begin = reinterpret_cast<u64>(ranges[i].begin);
    thread.host_memory.push_back({begin, begin + ranges[i].bytes, ranges[i].writable != 0});
  }
  *device = thread.device;
  *stream = thread.stream;
  return Result::kSuccess;
}

PTXSIM_EXPORT void ptxsimSetPlacement(int device, void* stream) {
  thisThread().device = device;
  thisThread().stream = stream;
}

PTXSIM_EXPORT void ptxsimSetSeed(u64 seed) {
  entryPoint(__func__, [&] { driver().seed = seed; }, false);
}

PTXSIM_EXPORT void ptxsimSetReport(const char* path) {
  entryPoint(__func__, [&] { driver().report_path = path != nullptr ? path : ""; }, false);
}

PTXSIM_EXPORT void ptxsimRefuseTensorMaps(int refuses) {
  entryPoint(__func__, [&] { driver().refuses_tensor_maps = refuses != 0; }, false);
}

PTXSIM_EXPORT int ptxsimLoadedModules() {
  int count = 0;
  entryPoint(__func__, [&] { count = static_cast<int>(driver().modules.all().size()); }, false);
  return count;
}

}  // namespace ptxsim

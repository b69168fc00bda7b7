#include "cuda/driver.h"

#include <stdexcept>

#include "xqa/errors.h"

namespace xqa::detail {
namespace {

constexpr int kOldestCudaMajor = 12;

struct InitialisedDriver {
  Driver driver;
  std::string failure;

  InitialisedDriver() {
    if (!driverLibrary()) {
      failure = "no CUDA driver (" + driverLibrary().error() + "): install " + driverFor(13);
    } else if (driver.getVersion.status(&driver.version) == 0 && driver.cudaMajor() < kOldestCudaMajor) {
      failure = "the driver supports only CUDA " + driver.cudaVersion() + ": install " + driverFor(13);
    } else if (const int result = driver.init.status(0)) {
      failure = describeDriverError("cuInit", result);
    } else {
      driver.getDeviceCount(&driver.deviceCount);
    }
  }
};

}  // namespace

const SharedLibrary& driverLibrary() {
  static const SharedLibrary library("libcuda.so.1");
  return library;
}

std::string describeDriverError(const char* function, int result) {
  std::string message = std::string(function) + " failed with CUDA error " + std::to_string(result);
  for (const char* getter : {"cuGetErrorName", "cuGetErrorString"}) {
    const char* text = nullptr;
    if (DriverFunction<int, const char**>(getter).status(result, &text) == 0 && text != nullptr) {
      message.append(": ").append(text);
    }
  }
  return message;
}

void throwDriverError(const char* function, int result) {
  throw std::runtime_error(describeDriverError(function, result));
}

const Driver& driver() {
  static const InitialisedDriver state;
  if (!state.failure.empty()) throw UnsupportedError(state.failure);
  return state.driver;
}

bool hasGpu() {
  constexpr int kStubLibrary = 34, kNoDevice = 100;
  if (!driverLibrary()) return false;
  const int result = Driver().init.status(0);
  return result != kStubLibrary && result != kNoDevice;
}

std::string driverFor(int cudaMajor) {
  if (cudaMajor == 12) return "an NVIDIA driver from 525 on";
  if (cudaMajor == 13) return "an NVIDIA driver from 580 on";
  return "an NVIDIA driver for CUDA " + std::to_string(cudaMajor);
}

}  // namespace xqa::detail

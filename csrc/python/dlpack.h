// The few parts of DLPack's C ABI (major version 1) that reading a tensor needs.
#pragma once

#include <cstdint>

namespace xqa::dlpack {

constexpr uint32_t kMajorVersion = 1;
constexpr const char* kExchangeCapsule = "dlpack_exchange_api";

enum DeviceType : int32_t { kCPU = 1, kCUDA = 2 };
enum TypeCode : uint8_t {
  kInt = 0,
  kUInt = 1,
  kFloat = 2,
  kBFloat = 4,
  kBool = 6,
  kFloat8E4M3FN = 10,
  kFloat8E5M2 = 12,
  kFloat8E8M0FNU = 14,
  kFloat4E2M1FN = 17,
};

struct Tensor {
  void* data;
  int32_t deviceType, deviceIndex;
  int32_t rank;
  uint8_t typeCode, typeBits;
  uint16_t typeLanes;
  const int64_t* shape;
  const int64_t* strides;
  uint64_t byteOffset;
};

// A library's table of C functions for its own tensor type.
struct ExchangeApi {
  uint32_t major, minor;
  const ExchangeApi* previous;
  void* allocate;
  void* exportOwned;
  void* importOwned;
  int (*borrow)(void* object, Tensor* view);  // may be null; sets a Python error unless it returns 0
};

}  // namespace xqa::dlpack

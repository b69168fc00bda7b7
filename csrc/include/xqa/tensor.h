// Views of the caller's memory. The core never owns or copies a tensor.
#pragma once

#include <array>
#include <cstdint>
#include <initializer_list>

namespace xqa {

enum class DataType {
  kFloat32,
  kFloat16,
  kBFloat16,
  kFloat8E4M3,
  kInt8,
  kInt32,
  kInt64,
  kBool,
  kFloat8E5M2,
  kFloat4E2M1x2,  // an element is a byte that holds two channels, the even one in its low bits
  kFloat8E8M0,
};

struct TensorView {
  static constexpr int kMaxRank = 4;

  void* data = nullptr;
  DataType dtype = DataType::kFloat32;
  int rank = -1;  // -1: this optional argument is absent
  std::array<int64_t, kMaxRank> shape{};
  std::array<int64_t, kMaxRank> strides{};  // in elements

  static TensorView contiguous(const void* data, DataType dtype, std::initializer_list<int64_t> shape);

  explicit operator bool() const { return rank >= 0; }
};

struct Device {
  enum class Kind { kCPU, kCUDA };

  Kind kind = Kind::kCPU;
  int index = 0;
};

// A CUstream or cudaStream_t. The CPU implementation ignores it.
using Stream = void*;

}  // namespace xqa

// What validation knows of each DataType.
#pragma once

#include <cstdint>
#include <optional>

#include "common/format.h"
#include "xqa/tensor.h"

namespace xqa::detail {

struct DataTypeTraits {
  const char* name;  // torch's
  int64_t bytes;
  std::optional<Element> format;  // none for indices and masks
};

constexpr DataTypeTraits traitsOf(DataType dtype) {
  switch (dtype) {
    case DataType::kFloat32:
      return {"float32", 4, Element::kFloat32};
    case DataType::kFloat16:
      return {"float16", 2, Element::kFloat16};
    case DataType::kBFloat16:
      return {"bfloat16", 2, Element::kBFloat16};
    case DataType::kFloat8E4M3:
      return {"float8_e4m3fn", 1, Element::kFloat8E4M3};
    case DataType::kFloat8E5M2:
      return {"float8_e5m2", 1, Element::kFloat8E5M2};
    case DataType::kFloat8E8M0:
      return {"float8_e8m0fnu", 1, Element::kFloat8E8M0};
    case DataType::kFloat4E2M1x2:
      return {"float4_e2m1fn_x2", 1, Element::kFloat4E2M1};
    case DataType::kInt8:
      return {"int8", 1, Element::kInt8};
    case DataType::kInt32:
      return {"int32", 4, {}};
    case DataType::kInt64:
      return {"int64", 8, {}};
    case DataType::kBool:
      return {"bool", 1, {}};
  }
  return {"an unknown type", 1, {}};
}

constexpr const char* nameOf(DataType dtype) { return traitsOf(dtype).name; }
constexpr int64_t bytesOf(DataType dtype) { return traitsOf(dtype).bytes; }

}  // namespace xqa::detail

// A call's tensors by their Python names, and the checks that any of them may need.
#pragma once

#include <array>
#include <initializer_list>
#include <sstream>
#include <string>

#include "call/call.h"
#include "call/data_types.h"
#include "xqa/errors.h"

namespace xqa::detail {

template <typename Error = ArgumentError, typename... Parts>
[[noreturn]] __attribute__((cold, noinline)) void refuse(const Parts&... parts) {
  std::ostringstream message;
  (message << ... << parts);
  throw Error(message.str());
}

struct Argument {
  const char* name;
  const TensorView& tensor;
  bool written = false;
};

// Absent ones included.
using Arguments = std::array<Argument, 28>;
Arguments argumentsOf(const Call& call, const char* tableName);

std::string shapeOf(const TensorView& tensor);

void requirePresent(const Argument& argument);
void requireType(const Argument& argument, std::initializer_list<DataType> allowed);
void requireSameType(const Argument& argument, const Argument& model);
// `axes` names them for the message, as in "[batch, blocks]".
void requireRank(const Argument& argument, int rank, const char* axes);
void requireShape(const Argument& argument, std::initializer_list<int64_t> shape, const char* axes);
void requireShapeOf(const Argument& argument, const TensorView& expected, const char* axes);

// Each view is well formed, so that arithmetic on its offsets cannot overflow.
void requireAddressable(const Arguments& arguments);
// Nothing that the call writes overlaps itself or another argument, but for values that are stored inside the keys.
void requireSeparateWrites(const Arguments& arguments, const Call& call);

}  // namespace xqa::detail

#include "call/arguments.h"

#include <algorithm>

#include "call/memory.h"

namespace xqa::detail {
namespace {

void requireAddressable(const Argument& argument) {
  constexpr int64_t kMaxElements = int64_t{1} << 56;
  const TensorView& tensor = argument.tensor;
  if (tensor.rank > TensorView::kMaxRank) refuse(argument.name, " has ", tensor.rank, " dimensions; 4 is the most");
  for (int axis = 0; axis < tensor.rank; ++axis) {
    if (tensor.shape[axis] < 0) refuse(argument.name, " has a negative size: ", shapeOf(tensor));
  }
  if (isEmpty(tensor)) return;

  for (int axis = 0; axis < tensor.rank; ++axis) {
    int64_t span = 0;
    if (__builtin_mul_overflow(tensor.shape[axis] - 1, tensor.strides[axis], &span) || span > kMaxElements) {
      refuse(argument.name, " spans more memory than can be addressed");
    }
    if (span < 0) refuse(argument.name, " has a negative stride");
  }
  if (tensor.data == nullptr) refuse(argument.name, " has no memory");
  if ((reinterpret_cast<uintptr_t>(tensor.data) & (bytesOf(tensor.dtype) - 1)) != 0) {
    refuse(argument.name, " must start at a multiple of its element size, ", bytesOf(tensor.dtype), " bytes");
  }
}

}  // namespace

Arguments argumentsOf(const Call& call, const char* tableName) {
  const XQAParams& params = call.params;
  const bool appends = static_cast<bool>(params.k);
  return {{{"q", params.q},
           {"out", params.out, true},
           {"lse", params.lse, !params.scores},
           {"scores", params.scores, true},
           {"head_weights", params.headWeights},
           {"mask", params.mask},
           {"kv.k", call.kv.k, appends},
           {"kv.v", call.kv.v, appends},
           {"k_token_scales", call.kv.kTokenScales, appends},
           {"v_token_scales", call.kv.vTokenScales, appends},
           {tableName, call.table},
           {"k_scale", call.kv.kScale.tensor},
           {"v_scale", call.kv.vScale.tensor},
           {"seq_lens", params.seqLens},
           {"seq_starts", params.seqStarts},
           {"cu_seqlens_q", params.cuSeqlensQ},
           {"draft_mask", params.draftMask},
           {"sinks", params.sinks},
           {"alibi_slopes", params.alibiSlopes},
           {"k", params.k},
           {"v", params.v},
           {"slots", params.slots},
           {"rope.cos", params.ropeCos},
           {"rope.sin", params.ropeSin},
           {"rope_positions", params.ropePositions},
           {"qv", params.qv},
           {"token_indices", params.tokenIndices},
           {"out_scale", params.outScale.tensor}}};
}

std::vector<MemoryRange> rangesOf(const Call& call) {
  std::vector<MemoryRange> ranges;
  ranges.reserve(std::tuple_size_v<Arguments>);
  for (const Argument& argument : argumentsOf(call, "table")) {
    if (argument.tensor && !isEmpty(argument.tensor)) ranges.push_back(rangeOf(argument.tensor, argument.written));
  }
  return ranges;
}

std::string shapeOf(const TensorView& tensor) {
  std::string text = "[";
  for (int axis = 0; axis < tensor.rank; ++axis) text += (axis > 0 ? ", " : "") + std::to_string(tensor.shape[axis]);
  return text + "]";
}

void requirePresent(const Argument& argument) {
  if (!argument.tensor) refuse(argument.name, " is required");
}

void requireType(const Argument& argument, std::initializer_list<DataType> allowed) {
  if (std::find(allowed.begin(), allowed.end(), argument.tensor.dtype) != allowed.end()) return;
  std::string names;
  for (const DataType& dtype : allowed) {
    if (!names.empty()) names += &dtype + 1 == allowed.end() ? " or " : ", ";
    names += nameOf(dtype);
  }
  refuse<ArgumentTypeError>(argument.name, " must have dtype ", names, ", not ", nameOf(argument.tensor.dtype));
}

void requireSameType(const Argument& argument, const Argument& model) {
  if (argument.tensor.dtype == model.tensor.dtype) return;
  refuse<ArgumentTypeError>(argument.name, " must have the dtype of ", model.name, ", ", nameOf(model.tensor.dtype),
                            ", not ", nameOf(argument.tensor.dtype));
}

void requireRank(const Argument& argument, int rank, const char* axes) {
  if (argument.tensor.rank != rank) refuse(argument.name, " must be ", axes, ", not ", shapeOf(argument.tensor));
}

void requireShape(const Argument& argument, std::initializer_list<int64_t> shape, const char* axes) {
  TensorView expected;
  expected.rank = static_cast<int>(shape.size());
  std::copy(shape.begin(), shape.end(), expected.shape.begin());
  requireShapeOf(argument, expected, axes);
}

void requireShapeOf(const Argument& argument, const TensorView& expected, const char* axes) {
  const TensorView& tensor = argument.tensor;
  if (tensor.rank == expected.rank &&
      std::equal(tensor.shape.begin(), tensor.shape.begin() + tensor.rank, expected.shape.begin())) {
    return;
  }
  refuse(argument.name, " must be ", axes, " = ", shapeOf(expected), ", not ", shapeOf(tensor));
}

void requireAddressable(const Arguments& arguments) {
  for (const Argument& argument : arguments) {
    if (argument.tensor) requireAddressable(argument);
  }
}

void requireSeparateWrites(const Arguments& arguments, const Call& call) {
  const auto counts = [&](const TensorView& tensor) {
    return tensor && !(call.problem.cache.valuesInKeys && (&tensor == &call.kv.v || &tensor == &call.kv.vTokenScales));
  };
  for (const Argument& target : arguments) {
    if (!target.written || !counts(target.tensor)) continue;
    if (!hasDistinctElements(target.tensor)) {
      refuse(target.name, " is written, so its elements must not overlap, as those of a broadcast view do");
    }
    for (const Argument& other : arguments) {
      if (counts(other.tensor) && &other != &target && shareMemory(target.tensor, other.tensor)) {
        refuse(target.name, " is written, so it must not overlap ", other.name);
      }
    }
  }
}

}  // namespace xqa::detail

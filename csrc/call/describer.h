// Every check that needs no tensor's contents, made while filling in the Problem.
#pragma once

#include <algorithm>
#include <initializer_list>

#include "call/arguments.h"
#include "call/call.h"
#include "call/memory.h"

namespace xqa::detail {

class Describer {
 public:
  Describer(const XQAParams& params, const AnyKVCache& kv) : call_{{}, params, kv.tensors, kv.table}, kv_(kv) {}

  const Call& run(Out out);

 private:
  // describe.cpp: the form of the batch
  void describeBatch();
  void describePacking();
  void describeLengths();
  TensorView perToken(std::initializer_list<int64_t> inner) const;  // the shape that has `inner` for each new token
  TokenTensor tokenTensor(const Argument& argument, std::initializer_list<int64_t> inner, const char* axes) const;
  IndexArray perTokenIndices(const Argument& argument) const;  // one for each new token
  void requireRowForEachRequest(const Argument& argument, int rank, const char* axes) const;

  // describe_cache.cpp
  void describeCache();
  CacheTensor cacheTensor(const Argument& argument) const;
  Scale cacheFactor(const char* name, const KVScale& scale, int dim) const;
  TokenScales tokenScales(const Argument& argument, const Argument& cache, int dim) const;
  bool areValuesInKeys() const;
  void describeBlockTable();
  void describeLinearBuffer();

  // describe_append.cpp
  void describeSlots();
  void describeNewTokens();
  void describeRope();

  // describe_attention.cpp
  void describeQueries();
  void describeOutputs(Out need);
  void describeScores();
  void describeLogits();
  void describeVisibility();
  void describeTokenLists();
  void describeMask();
  void describeDraftMask();
  void refuseAttentionOptions();

  // The tensor whose form the call's other per-token tensors follow.
  Argument leader() const { return problem_.attends ? Argument{"q", params_.q} : Argument{"k", params_.k}; }
  bool isPacked() const { return static_cast<bool>(params_.cuSeqlensQ); }
  int tokenAxes() const { return leader().tensor.rank - 2; }
  int headAxis() const { return call_.kv.layout == KVLayout::kHND ? 1 : 2; }
  int slotAxis() const { return 3 - headAxis(); }

  static constexpr int64_t kMaxHeads = 65535;

  Call call_;
  const XQAParams& params_ = call_.params;
  Problem& problem_ = call_.problem;
  const AnyKVCache& kv_;
  Argument table_{kv_.isPaged ? "block_table" : "cache_indirection", kv_.table};
};

inline char* bytes(const TensorView& tensor) { return static_cast<char*>(tensor.data); }

inline int capped(int64_t tokens) { return static_cast<int>(std::min<int64_t>(tokens, kMaxTokens)); }

inline int atMost(int64_t limit, int64_t value, const char* name, const char* what) {
  if (value > limit) refuse(name, " has ", value, " ", what, "; the limit is ", limit);
  return static_cast<int>(value);
}

float positiveFloat(const char* name, double value);
Element formatOf(const Argument& argument, std::initializer_list<DataType> allowed);
Element floatFormatOf(const Argument& argument);  // float32, float16 or bfloat16

// These two take a tensor of one or two dimensions.
IndexArray indexArray(const Argument& argument);
FloatArray floatArray(const Argument& argument);

// The number, or the tensor's first value: the caller checks its shape and sets the strides.
Scale scaleOf(const char* name, const KVScale& scale);

// Whether `part` views the first channels of `whole`. Their other sizes are already known to agree.
bool isLeadingChannels(const TensorView& part, const TensorView& whole);

}  // namespace xqa::detail

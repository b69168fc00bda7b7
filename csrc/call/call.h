// From the public arguments to a validated call.
#pragma once

#include <cstddef>
#include <vector>

#include "common/problem.h"
#include "xqa/kv_cache.h"
#include "xqa/params.h"

namespace xqa::detail {

struct Call {
  Problem problem;
  const XQAParams& params;
  const KVCache& kv;
  const TensorView& table;  // the block table or cache indirection; may be absent
};

// Checks everything that needs no tensor's contents, and throws ArgumentError. An optional `out` need not exist yet.
enum class Out { kRequired, kOptional };
Call describe(const XQAParams& params, const AnyKVCache& kv, Out out = Out::kRequired);
// Those of the checks that need no tensor at all.
void checkScalars(const XQAParams& params);

// Throws ArgumentError for any request with a Fault, and for a table entry or slot that the call would use and that
// is out of range. Reads the index arrays and the draft mask, which must be in host memory.
void checkIndices(const Problem& problem);

// From a tensor's first byte to just past its last.
struct MemoryRange {
  const void* begin;
  size_t bytes;
  int written;  // as the simulator takes it
};

MemoryRange rangeOf(const TensorView& tensor, bool written = false);
std::vector<MemoryRange> rangesOf(const Call& call);

}  // namespace xqa::detail

// Rotates, quantises and appends the new tokens, and rotates the queries into scratch. A warp takes one vector.
// It is a launch of its own because one request may read what another appends.
#pragma once

#include "common/tokens.h"
#include "kernels/numbers.cuh"
#include "kernels/params.h"
#include "kernels/ptx.cuh"

namespace xqa::detail {

XQA_INLINE int requestOfToken(const Problem& problem, int token) {
  if (problem.cuSeqlensQ.data == nullptr) return token / problem.maxQLen;
  int low = 0, high = problem.batch;
  while (high - low > 1) {
    const int middle = low + (high - low) / 2;
    (queryBoundary(problem, middle) <= token ? low : high) = middle;
  }
  return low;
}

// One vector on its way from the caller's tensor to the cache or to scratch.
struct Transfer {
  const char* from;
  Int64 fromStride;
  char* to;
  Element toType;
  int channels;
  int position;  // for RoPE; negative for none
  float scale;

  XQA_INLINE float read(const Problem& problem, int channel) const {
    const Rope& rope = problem.rope;
    const float own = loadFloat(problem.type, from + channel * fromStride);
    if (position < 0 || channel >= 2 * rope.pairs) return own;

    const bool isFirst = rope.interleaved ? channel % 2 == 0 : channel < rope.pairs;
    const int pair = rope.interleaved ? channel / 2 : isFirst ? channel : channel - rope.pairs;
    const int partner = channel + (isFirst ? 1 : -1) * (rope.interleaved ? 1 : rope.pairs);
    const float turned = loadFloat(problem.type, from + partner * fromStride) * loadFloat(rope.sin, position, pair);
    return __fmul_rn(own, loadFloat(rope.cos, position, pair)) + (isFirst ? -turned : turned);
  }

  XQA_INLINE void run(const Problem& problem) const {
    constexpr int kBatch = 4;  // reads in flight
    for (int first = laneIndex(); first < channels; first += kBatch * kWarpSize) {
      float elements[kBatch];
#pragma unroll
      for (int i = 0; i < kBatch; ++i) elements[i] = read(problem, lesser(first + i * kWarpSize, channels - 1));
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        const int channel = first + i * kWarpSize;
        if (channel < channels) storeFloat(toType, to + channel * bytesOf(toType), elements[i] / scale);
      }
    }
  }
};

// A token's vectors are its keys, then its values, then its queries.
XQA_INLINE void moveVector(const AppendParams& params, int flatToken, int vector) {
  const Problem& problem = params.problem;
  const Request request = loadRequest(problem, requestOfToken(problem, flatToken));
  const int token = problem.cuSeqlensQ.data != nullptr ? flatToken : flatToken % problem.maxQLen;
  const int query = token - request.firstQuery;
  const bool valid = request.fault == Fault::kNone && query >= 0 && query < request.qLen;
  const int position = valid && problem.rope.pairs > 0 ? positionOf(problem, request, request.prefix() + query) : -1;

  const int queryHead = vector - cachedVectors(problem);
  Transfer transfer;
  if (queryHead >= 0) {
    transfer = {problem.q.address(request.index, token, queryHead),
                problem.q.channelStride,
                params.rotatedQ.address(request.index, token, queryHead),
                problem.type,
                problem.dim,
                position,
                valid ? 1 : notANumber()};
  } else {
    if (!valid) return;
    const Location location = locateNew(problem, request, query);
    if (!location.isInside(problem.cache)) return;
    const bool isKey = vector < problem.kvHeads;
    const int head = isKey ? vector : vector - problem.kvHeads;
    const TokenTensor from = isKey ? problem.newK : problem.newV;
    const CacheTensor to = isKey ? problem.cache.k : problem.cache.v;
    transfer = {from.address(request.index, token, head),
                from.channelStride,
                to.address(location.row, head, location.slot),
                problem.cache.type,
                isKey ? problem.dim : problem.valueDim,
                isKey ? position : -1,
                to.scaleOf(head)};
  }
  transfer.run(problem);
}

XQA_INLINE void runKernel(const AppendParams& params) {
  waitForPreviousKernel();
  const int vectors = appendedVectors(params.problem);
  for (int vector = blockIdx.y * kHelperWarps + warpIndex(); vector < vectors; vector += gridDim.y * kHelperWarps) {
    moveVector(params, blockIdx.x, vector);
  }
}

}  // namespace xqa::detail

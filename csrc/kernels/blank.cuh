// Fills whole rows of `scores`: all of them before the tokens are scored, and afterwards those of the requests that
// turned out to have a table entry out of range. A column of blocks takes a request, and the last the padding tokens.
#pragma once

#include "kernels/ptx.cuh"
#include "kernels/work.h"

namespace xqa::detail {

XQA_INLINE void fillRows(const Problem& problem, int request, int firstToken, int tokens, float value) {
  const int slots = problem.cache.capacity, chunks = ceilDiv(slots, kBlankSlots);
  const Int64 stride = problem.scores.channelStride;
#pragma unroll 1
  for (Int64 item = blockIdx.y; item < Int64{tokens} * problem.kvHeads * chunks; item += gridDim.y) {
    const int row = item / chunks, first = (item - Int64{row} * chunks) * kBlankSlots + threadIdx.x;
    char* to =
        problem.scores.address(request, firstToken + row / problem.kvHeads, row % problem.kvHeads) + first * stride;
#pragma unroll 8
    for (int left = lesser<int>(kBlankSlots - threadIdx.x, slots - first); left > 0; left -= kBlankThreads) {
      *reinterpret_cast<float*>(to) = value;
      to += kBlankThreads * stride;
    }
  }
}

XQA_INLINE void runKernel(const BlankParams& params) {
  waitForPreviousKernel();
  const Problem& problem = params.problem;
  const float unseen = problem.scoring == Scoring::kIndex ? -infinity() : 0;
  const int index = blockIdx.x;
  if (index == problem.batch) {
    const int first = firstPaddingToken(problem);
    return fillRows(problem, 0, first, problem.tokens - first, unseen);
  }
  if (params.isAfterwards && params.lostTokens[index] == 0) return;
  if (!params.isAfterwards && blockIdx.y == 0 && threadIdx.x == 0) params.lostTokens[index] = 0;
  const Request request = loadRequest(problem, index);
  const bool faulty = params.isAfterwards || request.fault != Fault::kNone;
  fillRows(problem, index, request.firstQuery, request.qLen, faulty ? notANumber() : unseen);
}

}  // namespace xqa::detail

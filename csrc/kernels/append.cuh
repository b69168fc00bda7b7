// Rotates, quantises and appends the new tokens, and copies to scratch the queries that need rotating or aligning.
// It is a launch of its own because one request may read what another appends. A block takes vectors of one token, and
// waits on memory three times: for the request of a packed token, for its lengths, and for its block and RoPE rows.
#pragma once

#include "common/tokens.h"
#include "kernels/params.h"
#include "kernels/ptx.cuh"

namespace xqa::detail {

constexpr int kThreadChannels = kAppendWarpChannels / kWarpSize;
constexpr int kCellChannels = 16;  // every group of channels is whole cells, but for the end of the vector
constexpr int kCellThreads = kCellChannels / kThreadChannels;

// A warp's search, of 256 boundaries at a time.
XQA_INLINE int requestOfPackedToken(const Problem& problem, int token) {
  constexpr int kProbes = 8;
  int low = 0;
#pragma unroll 1
  for (int count = problem.batch; count > 1;) {
    const int step = ceilDiv<unsigned>(count, kProbes * kWarpSize), end = low + count;
    unsigned passed = 0;
#pragma unroll
    for (int probe = 0; probe < kProbes; ++probe) {
      const int index = low + (probe * kWarpSize + laneIndex()) * step;
      if (queryBoundary(problem, lesser(index, end - 1)) <= token && index < end) passed = index;
    }
    low = greater<int>(low, largestOfLanes(passed));
    count = lesser(step, end - low);
  }
  return low;
}

struct NewToken {
  Request request;
  int index;  // in a TokenTensor
  Location location;
  Int64 ropeRow;
  bool isPastRope;

  XQA_INLINE static NewToken at(const Problem& problem, int flat) {
    const bool packed = problem.cuSeqlensQ.data != nullptr;
    const int request = packed ? requestOfPackedToken(problem, flat) : flat / problem.maxQLen;
    NewToken token{loadRequest(problem, request), packed ? flat : flat % problem.maxQLen, {-1, 0}, -1, false};
    const int query = token.index - token.request.firstQuery;
    if (!problem.appends || token.request.fault != Fault::kNone || query < 0 || query >= token.request.qLen)
      return token;

    if (problem.rope.pairs > 0) token.ropeRow = ropeRowOf(problem, token.request, query);
    token.location = locateNew(problem, token.request, query);
    if (problem.ropePositions.data != nullptr && (token.ropeRow < 0 || token.ropeRow >= problem.rope.positions)) {
      token.ropeRow = -1;
      token.isPastRope = problem.slots.data != nullptr || token.request.prefix() + query >= 0;
    }
    return token;
  }
};

// A thread's channels of one vector. Those past its end are zeros.
class Channels {
 public:
  XQA_INLINE Channels(const Problem& problem, const Move& move, const NewToken& token, int head, int first)
      : move_(move), head_(head), first_(first) {
    const Rope& rope = problem.rope;
    const char* from = move.from.address(token.request.index, token.index, head);
    const int turning = move.turns && token.ropeRow >= 0 ? 2 * rope.pairs : 0;
    const auto isFirst = [&](int channel) { return rope.interleaved ? channel % 2 == 0 : channel < rope.pairs; };

    unsigned own[kThreadChannels], partners[kThreadChannels] = {}, cos[kThreadChannels] = {}, sin[kThreadChannels] = {};
#pragma unroll
    for (int i = 0; i < kThreadChannels; ++i) {
      const int channel = lesser(first + i, move.channels - 1);
      own[i] = loadFloatCode(problem.type, from + channel * move.from.channelStride);
      if (channel >= turning) continue;
      const int partner = channel + (isFirst(channel) ? 1 : -1) * (rope.interleaved ? 1 : rope.pairs);
      const int pair = rope.interleaved ? channel / 2 : lesser(channel, partner);
      partners[i] = loadFloatCode(problem.type, from + partner * move.from.channelStride);
      cos[i] = loadFloatCode(rope.cos.type, rope.cos.address(token.ropeRow, pair));
      sin[i] = loadFloatCode(rope.sin.type, rope.sin.address(token.ropeRow, pair));
    }
    float factors[kThreadChannels];
#pragma unroll
    for (int i = 0; i < kThreadChannels; ++i)
      factors[i] = move.cache.factor.of(head, lesser(first + i, move.channels - 1));
#pragma unroll
    for (int i = 0; i < kThreadChannels; ++i) {
      float value = widenFloat(problem.type, own[i]);
      if (first + i < turning) {
        const float turned = __fmul_rn(widenFloat(problem.type, partners[i]), widenFloat(rope.sin.type, sin[i]));
        value = __fmul_rn(value, widenFloat(rope.cos.type, cos[i])) + (isFirst(first + i) ? -turned : turned);
      }
      values_[i] = first + i >= move.channels ? 0 : token.isPastRope ? notANumber() : value / factors[i];
    }
  }

  // Every thread of the block must call this. It chooses each group's scale, stores it, and divides by it.
  XQA_INLINE void takeOutScales(const Location& location, bool stores) {
    __shared__ float cells[kAppendWarps * kWarpSize / kCellThreads];
    float largest = 0;
#pragma unroll
    for (const float value : values_) largest = GroupScale::largerOf(largest, value);
#pragma unroll
    for (int lanes = 1; lanes < kCellThreads; lanes *= 2)
      largest = GroupScale::largerOf(largest, shuffleXor(largest, lanes));
    if (threadIdx.x % kCellThreads == 0) cells[threadIdx.x / kCellThreads] = largest;
    __syncthreads();

    const TokenScales& scales = move_.cache.tokenScales;
    if (scales.group > 0 && stores) {
      const int inGroup = first_ % scales.group;
      const float* cell = &cells[threadIdx.x / kCellThreads - inGroup / kCellChannels];
#pragma unroll 1
      for (int channel = 0; channel < scales.group; channel += kCellChannels)
        largest = GroupScale::largerOf(largest, *cell++);
      const GroupScale scale(scales.type, move_.cache.type, largest);
      char* to = scales.address(location.row, head_, location.slot) + first_ / scales.group * scales.groupStride;
      if (inGroup == 0) storeCode(traitsOf(scales.type).bits, to, scale.code());
#pragma unroll
      for (float& value : values_) value = scale.scaled(value);
    }
    __syncthreads();
  }

  XQA_INLINE void store(Element type, char* vector) const {
    withFormat(type, [&](auto format) {
      constexpr int kBits = decltype(format)::kTraits.bits, kInUnit = kBits < 8 ? 2 : 1;
#pragma unroll
      for (int i = 0; i < kThreadChannels; i += kInUnit) {
        const unsigned code = format.narrow(values_[i]) | (kInUnit == 2 ? format.narrow(values_[i | 1]) << 4 : 0);
        if (first_ + i < move_.channels) storeCode(kBits, vector + (first_ + i) * kBits / 8, code);
      }
    });
  }

 private:
  XQA_INLINE static void storeCode(int bits, char* to, unsigned code) {
    if (bits == 32) *reinterpret_cast<unsigned*>(to) = code;
    if (bits == 16) *reinterpret_cast<unsigned short*>(to) = code;
    if (bits <= 8) *to = static_cast<char>(code);
  }

  const Move& move_;
  int head_, first_;
  float values_[kThreadChannels];
};

XQA_INLINE void moveVector(const AppendParams& params, const NewToken& token, int vector, int firstChannel) {
  const Problem& problem = params.problem;
  const Move* move = params.moves;
  int head = lesser(vector, params.vectors - 1);
  while (head >= move->vectors) head -= move++->vectors;
  Channels channels(problem, *move, token, head, firstChannel);

  const Location& location = token.location;
  const bool toScratch = move->scratch.data != nullptr;
  const bool stores = vector < params.vectors && firstChannel < move->channels &&
                      (toScratch || (location.isInside(problem.cache) && !token.isPastRope));
  if (problem.cache.k.tokenScales.group > 0 || problem.cache.v.tokenScales.group > 0)
    channels.takeOutScales(location, stores);
  if (!stores) return;
  channels.store(move->cache.type, toScratch ? move->scratch.address(token.request.index, token.index, head)
                                             : move->cache.address(location.row, head, location.slot));
}

XQA_INLINE void runKernel(const AppendParams& params) {
  waitForPreviousKernel();
  const NewToken token = NewToken::at(params.problem, blockIdx.x);
  const int threads = params.warpsPerVector * kWarpSize, blockVectors = blockDim.x / threads;
#pragma unroll 1
  for (int first = blockIdx.y * blockVectors; first < params.vectors; first += gridDim.y * blockVectors) {
    moveVector(params, token, first + threadIdx.x / threads, threadIdx.x % threads * kThreadChannels);
  }
}

}  // namespace xqa::detail

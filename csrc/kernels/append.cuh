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
    const auto indexAt = [&](int probe) { return lesser(low + (probe * kWarpSize + laneIndex()) * step, end - 1); };
    StoredIndex entries[kProbes], earlier[kProbes];
#pragma unroll
    for (int probe = 0; probe < kProbes; ++probe) {
      entries[probe] = problem.cuSeqlensQ.load(indexAt(probe));
      earlier[probe] = problem.cuSeqlensQ.load(greater(indexAt(probe) - 1, 0));
    }
    unsigned passed = 0;
#pragma unroll
    for (int probe = 0; probe < kProbes; ++probe) {
      const int index = indexAt(probe);
      if (queryBoundary(problem, index, entries[probe].saturated(), earlier[probe].saturated()) <= token)
        passed = index;
    }
    low = greater<int>(low, largestOfLanes(passed));
    count = lesser(step, end - low);
  }
  return low;
}

struct NewToken {
  Request request;
  int index;      // in a TokenTensor
  int query;      // -1 if it is not to be stored
  Int64 ropeRow;  // -1 if it is not to be turned
  bool isPastRope;

  XQA_INLINE static NewToken at(const Problem& problem, int flat) {
    const bool packed = problem.cuSeqlensQ.data != nullptr;
    const Request request = loadRequest(problem, packed ? requestOfPackedToken(problem, flat) : flat / problem.maxQLen);
    const int index = packed ? flat : flat % problem.maxQLen, query = index - request.firstQuery;
    if (!problem.appends || request.fault != Fault::kNone || query < 0 || query >= request.qLen)
      return {request, index, -1, -1, false};

    const Int64 ropeRow = problem.rope.pairs > 0 ? ropeRowOf(problem, request, query) : -1;
    if (problem.ropePositions.data == nullptr || (ropeRow >= 0 && ropeRow < problem.rope.positions))
      return {request, index, query, ropeRow, false};
    return {request, index, -1, -1, !isSkipped(problem, request, query)};
  }

  XQA_INLINE bool isDropped(const Problem& problem, const Location& location) const {
    if (request.fault != Fault::kNone || isPastRope) return true;
    return query >= 0 && !location.isInside(problem.cache) && !isSkipped(problem, request, query);
  }
};

// A thread's channels of one vector. Those past its end are zeros.
class Channels {
 public:
  // Only starts the loads.
  XQA_INLINE Channels(const Problem& problem, const Move& move, const NewToken& token, int head, int first)
      : problem_(problem),
        move_(move),
        head_(head),
        first_(first),
        turning_(move.turns && token.ropeRow >= 0 ? 2 * problem.rope.pairs : 0) {
    const Rope& rope = problem.rope;
    const char* from = move.from.address(token.request.index, token.index, head);
#pragma unroll
    for (int i = 0; i < kThreadChannels; ++i) {
      const int channel = lesser(first + i, move.channels - 1);
      loads_[i] = {loadFloatCode(problem.type, from + channel * move.from.channelStride),
                   move.cache.factor.of(head, channel)};
      if (channel >= turning_) continue;
      const int partner = channel + (leadsPair(channel) ? 1 : -1) * (rope.interleaved ? 1 : rope.pairs);
      const int pair = rope.interleaved ? channel / 2 : lesser(channel, partner);
      loads_[i].partner = loadFloatCode(problem.type, from + partner * move.from.channelStride);
      loads_[i].cos = loadFloatCode(rope.cos.type, rope.cos.address(token.ropeRow, pair));
      loads_[i].sin = loadFloatCode(rope.sin.type, rope.sin.address(token.ropeRow, pair));
    }
  }

  XQA_INLINE void turnAndScale(bool faulty) {
    const Rope& rope = problem_.rope;
#pragma unroll
    for (int i = 0; i < kThreadChannels; ++i) {
      const Loads& loads = loads_[i];
      float value = widenFloat(problem_.type, loads.own);
      if (first_ + i < turning_) {
        const float turned = __fmul_rn(widenFloat(problem_.type, loads.partner), widenFloat(rope.sin.type, loads.sin));
        value = __fmul_rn(value, widenFloat(rope.cos.type, loads.cos)) + (leadsPair(first_ + i) ? -turned : turned);
      }
      values_[i] = first_ + i >= move_.channels ? 0 : faulty ? notANumber() : overScale(value, loads.factor);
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

  XQA_INLINE bool leadsPair(int channel) const {
    return problem_.rope.interleaved ? channel % 2 == 0 : channel < problem_.rope.pairs;
  }

  struct Loads {
    unsigned own;
    float factor;
    unsigned partner = 0, cos = 0, sin = 0;
  };

  const Problem& problem_;
  const Move& move_;
  int head_, first_, turning_;
  Loads loads_[kThreadChannels];
  float values_[kThreadChannels];
};

XQA_INLINE void moveVector(const AppendParams& params, const NewToken& token, int vector, int firstChannel) {
  const Problem& problem = params.problem;
  const Move* move = params.moves;
  int head = lesser(vector, params.vectors - 1);
  while (head >= move->vectors) head -= move++->vectors;
  Channels channels(problem, *move, token, head, firstChannel);
  const Location location = token.query < 0 ? Location{-1, 0} : locateNew(problem, token.request, token.query);
  channels.turnAndScale(token.isPastRope);
  if (params.dropped != nullptr && vector == 0 && firstChannel == 0 && token.isDropped(problem, location))
    *params.dropped = 1;

  const bool toScratch = move->scratch.data != nullptr;
  const bool stores =
      vector < params.vectors && firstChannel < move->channels && (toScratch || location.isInside(problem.cache));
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

// A warp's slice of its rows' queries, held in registers as tensor-core operands for as long as it works on a piece.
// Those that meet the values are `qv`. The host sees to it that they are contiguous and 16-byte aligned.
#pragma once

#include "kernels/operands.cuh"
#include "kernels/work.h"

namespace xqa::detail {

constexpr int kRowBlocks = kWarpRows / 8;

template <typename Side>
class Queries {
  using Order = Operands<Side, false>;
  static constexpr int kPairs = Order::kPairs, kWords = 2 * Order::kSteps;

 public:
  static constexpr bool kScalesRows = has(kChannelScales) || Side::kMathType != kQueryType;

  // A lane has row `lane / 4` of each block of eight rows. Query x k_scale, or x v_scale = operand x scale.
  float scales[kRowBlocks];

  // Every computing warp must call this. Rows past the unit's own are zeros.
  XQA_INLINE Queries(const Problem& problem, const Unit& unit, const TokenTensor& tensor) {
    const Scale& factor = Side::in(problem.cache).factor;
    const float ofHead = hasChannels(factor) ? 1 : factor.of(unit.kvHead);
    const auto rowAt = [&](int row) { return addressOf(tensor, unit, rowOf(problem, unit, row)); };
    if constexpr (kTeams > 1) stage(unit, rowAt);
#pragma unroll
    for (int block = 0; block < kRowBlocks; ++block) {
      const int row = firstRowOfWarp() + 8 * block + laneIndex() / 4;
      load(kTeams > 1 ? staged(row) : rowAt(row), row < unit.rows, pairs_[block]);
    }
#pragma unroll
    for (int block = 0; block < kRowBlocks; ++block) {
      scales[block] = ofHead;
      if constexpr (kScalesRows) scales[block] *= convert(factor, unit.kvHead, pairs_[block]);
#pragma unroll
      for (int step = kHeldSteps; step < Order::kSteps; ++step) parked(block, step) = held(block, step);
    }
  }

  XQA_INLINE uint2 operand(int block, int step) const {
    return step < kHeldSteps ? held(block, step) : parked(block, step);
  }

 private:
  static constexpr int kParkedSteps = Side::kOfValues ? 0 : kGeometry.parkedSteps();
  static constexpr int kHeldSteps = Order::kSteps - kParkedSteps;

  // The option says that K's or V's has. A factor that has none stays out of the operand, which would round it.
  XQA_INLINE static bool hasChannels(const Scale& factor) { return has(kChannelScales) && factor.hasChannels(); }

  XQA_INLINE uint2 held(int block, int step) const { return {pairs_[block][2 * step], pairs_[block][2 * step + 1]}; }
  XQA_INLINE static uint2& parked(int block, int step) {
    constexpr int kOffset = kGeometry.parkedOffset();
    return (&sharedAt<uint2>(kOffset))[(block * kParkedSteps + step - kHeldSteps) * kComputeThreads + threadIdx.x];
  }

  struct alignas(4 * kPairs) Word {
    unsigned pairs[kPairs];
  };

  XQA_INLINE static char* staged(int row) {
    constexpr int kFirst = kQueryOffset + (Side::kOfValues ? kRowTile * kGeometry.queryPitch(Keys::own()) : 0);
    constexpr int kPitch = kGeometry.queryPitch(Side::own());
    return &sharedAt<char>(kFirst + row * kPitch);
  }

  // Teams have the same queries, which the block therefore reads once, into shared memory.
  template <typename RowAt>
  XQA_INLINE static void stage(const Unit& unit, RowAt rowAt) {
    constexpr int kChunks = Side::kDim / 8, kTurns = ceilDiv(kRowTile * kChunks, kComputeThreads);
    const auto forEachChunk = [&](auto visit) {
#pragma unroll
      for (int turn = 0; turn < kTurns; ++turn) {
        const unsigned index = turn * kComputeThreads + threadIdx.x;
        if (index < unit.rows * kChunks) visit(turn, index / kChunks, index % kChunks);
      }
    };
    uint4 chunks[kTurns] = {};
    forEachChunk(
        [&](int turn, int row, int chunk) { chunks[turn] = reinterpret_cast<const uint4*>(rowAt(row))[chunk]; });
    forEachChunk([&](int turn, int row, int chunk) { reinterpret_cast<uint4*>(staged(row))[chunk] = chunks[turn]; });
    syncComputeWarps();
  }

  XQA_INLINE static void load(const char* row, bool exists, unsigned (&pairs)[kWords]) {
#pragma unroll
    for (int word = 0; word < 2 * Side::kLoads; ++word) {
      const unsigned channel = Order::channelOf(word / 2, word % 2);
      const Word loaded = exists && channel < Side::kDim ? *reinterpret_cast<const Word*>(row + 2 * channel) : Word{};
#pragma unroll
      for (int pair = 0; pair < kPairs; ++pair) {
        const int low = Order::Widened::channelOf(pair, 0), high = Order::Widened::channelOf(pair, 1);
        const unsigned a = loaded.pairs[low / 2], b = loaded.pairs[high / 2];
        pairs[word * kPairs + pair] = high == low + 1 ? a : __byte_perm(a, b, low % 2 == 0 ? 0x5410 : 0x7632);
      }
    }
  }

  // Folds in the channels' scales, and takes out a power of two that brings the row's largest element near 2^14.
  // Every bfloat16 element within 2^-31 of that one is then exact in float16.
  XQA_INLINE static float convert(const Scale& factor, int head, unsigned (&row)[kWords]) {
    const auto element = [&](int index, int half) {
      const float value = widenFloat(kQueryType, row[index] >> 16 * half);
      if (!hasChannels(factor)) return value;
      const int word = index / kPairs;
      const int channel = Order::channelOf(word / 2, word % 2) + Order::Widened::channelOf(index % kPairs, half);
      return value * factor.of(head, lesser(channel, Side::kDim - 1));
    };
    float largest = 0;
#pragma unroll
    for (int i = 0; i < kWords; ++i) largest = fmaxf(largest, fmaxf(fabsf(element(i, 0)), fabsf(element(i, 1))));
    largest = fmaxf(largest, shuffleXor(largest, 1));
    largest = fmaxf(largest, shuffleXor(largest, 2));
    const int exponent = clamped<int>(__float_as_uint(largest) >> 23, 15, 254) - 127 - 14;

    const float lift = powerOfTwo(-exponent);
#pragma unroll
    for (int i = 0; i < kWords; ++i) row[i] = packPair(Side::kMathType, element(i, 0) * lift, element(i, 1) * lift);
    return powerOfTwo(exponent);
  }

  unsigned pairs_[kRowBlocks][kWords];
};

}  // namespace xqa::detail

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

  // Of row `lane / 4` of each block of eight rows.
  unsigned pairs[kRowBlocks][kWords];
  float scales[kRowBlocks];  // query x k_scale, or x v_scale = pair x scale

  // Every computing warp must call this. Rows past the unit's own are zeros.
  XQA_INLINE Queries(const Problem& problem, const Unit& unit, const TokenTensor& tensor) {
    const Scale& factor = Side::in(problem.cache).factor;
    if (teamIndex() == 0) {
#pragma unroll
      for (int block = 0; block < kRowBlocks; ++block) load(problem, unit, tensor, block);
    }
    if constexpr (kTeams > 1) takeFromFirstTeam();
#pragma unroll
    for (int block = 0; block < kRowBlocks; ++block) {
      scales[block] = has(kChannelScales) ? 1 : factor.of(unit.kvHead);
      if constexpr (kScalesRows) scales[block] *= convert(factor, unit.kvHead, pairs[block]);
    }
  }

 private:
  struct alignas(4 * kPairs) Word {
    unsigned pairs[kPairs];
  };

  XQA_INLINE void load(const Problem& problem, const Unit& unit, const TokenTensor& tensor, int block) {
    const int row = firstRowOfWarp() + 8 * block + laneIndex() / 4;
    const char* from = addressOf(tensor, unit, rowOf(problem, unit, row));
#pragma unroll
    for (int word = 0; word < 2 * Side::kLoads; ++word) {
      const unsigned channel = Order::channelOf(word / 2, word % 2);
      const bool present = row < unit.rows && channel < Side::kDim;
      const Word loaded = present ? *reinterpret_cast<const Word*>(from + 2 * channel) : Word{};
#pragma unroll
      for (int pair = 0; pair < kPairs; ++pair) {
        const int low = Order::Widened::channelOf(pair, 0), high = Order::Widened::channelOf(pair, 1);
        const unsigned a = loaded.pairs[low / 2], b = loaded.pairs[high / 2];
        pairs[block][word * kPairs + pair] = high == low + 1 ? a : __byte_perm(a, b, low % 2 == 0 ? 0x5410 : 0x7632);
      }
    }
  }

  XQA_INLINE void takeFromFirstTeam() {
    constexpr int kFirst =
        kQueryOffset + (Side::kOfValues ? 2 * kRowTile * kSlices * Keys::kLoads * Keys::kLoadChannels : 0);
    uint2* shared = &sharedAt<uint2>(kFirst) + rankInTeam() * kRowBlocks * kWords / 2 * kWarpSize + laneIndex();
    const auto forEachStep = [&](auto visit) {
#pragma unroll
      for (int step = 0; step < kRowBlocks * kWords / 2; ++step) {
        unsigned* own = &pairs[2 * step / kWords][2 * step % kWords];
        visit(own[0], own[1], shared[step * kWarpSize]);
      }
    };
    if (teamIndex() == 0) forEachStep([](unsigned low, unsigned high, uint2& both) { both = {low, high}; });
    syncComputeWarps();
    forEachStep([](unsigned& low, unsigned& high, uint2 both) { low = both.x, high = both.y; });
  }

  // Folds in the channels' scales, and takes out a power of two that brings the row's largest element near 2^14.
  // Every bfloat16 element within 2^-31 of that one is then exact in float16.
  XQA_INLINE static float convert(const Scale& factor, int head, unsigned (&row)[kWords]) {
    const auto element = [&](int index, int half) {
      const float value = widenFloat(kQueryType, row[index] >> 16 * half);
      if constexpr (!has(kChannelScales)) return value;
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
};

}  // namespace xqa::detail

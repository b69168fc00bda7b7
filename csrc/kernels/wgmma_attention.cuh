// A warpgroup's attention for 64 rows over four tiles, on wgmma. The tensor cores read keys and values straight from
// shared memory, once for all four warps, and the weights never leave the registers.
#pragma once

#include "kernels/logits.cuh"
#include "kernels/ptx_hopper.cuh"
#include "kernels/softmax.cuh"
#include "kernels/tile.cuh"

namespace xqa::detail {

struct WgmmaLayout {
  static constexpr int kRows = 2;
  static constexpr int kTokens = 4;
  static constexpr int kChannels = kValueDim / 4;
  static constexpr bool kChannelsInPairs = true;
  static constexpr int kRowLanes = 4, kRowLaneStride = 1;  // the lanes that share a row

  XQA_INLINE static int row(int i) { return laneIndex() / 4 + 8 * i; }
  XQA_INLINE static int token(int j) { return j / 2 * 8 + laneIndex() % 4 * 2 + j % 2; }
  XQA_INLINE static int channel(int j) { return token(j); }
};

class WgmmaAttention {
 public:
  static constexpr int kTiles = 4;

  OnlineSoftmax<WgmmaLayout> softmax;

  XQA_INLINE WgmmaAttention(const Problem& problem, const Piece& piece)
      : queries_(problem, piece.unit, kRowTile), logits_(problem, piece, queries_) {}

  XQA_INLINE void attend(const Stage<kTiles>& stage, const int (&firstTokens)[kTiles]) {
    Scores scores = {};
    multiplyKeys(stage.keys, scores);
#pragma unroll
    for (int tile = 0; tile < kTiles; ++tile) logits_.convert(scores, tile, firstTokens[tile]);
    softmax.weigh(scores);
    multiplyValues(stage.values, scores);
  }

 private:
  using Scores = float[2][kTiles * WgmmaLayout::kTokens];

  XQA_INLINE void multiplyKeys(const Stage<kTiles>::Keys& keys, Scores& scores) const {
    const auto& pairs = queries_.pairs;
    pinRegisters(scores);
    wgmmaFence();
#pragma unroll
    for (int step = 0; step < Queries::kSteps; ++step) {
      wgmma<kMathType, false>(scores[0], scores[1],
                              {pairs[0][step][0], pairs[1][step][0], pairs[0][step][1], pairs[1][step][1]},
                              panelDescriptor(sharedAddress(keys.panelOffset(step / 4) + step % 4 * kStepBytes)));
    }
    wgmmaCommitAndWait();
    pinRegisters(scores);
  }

  XQA_INLINE void multiplyValues(const Stage<kTiles>::Values& values, const Scores& weights) {
    unsigned operands[kTiles][4];
#pragma unroll
    for (int tile = 0; tile < kTiles; ++tile) {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const float* pair = &weights[i % 2][4 * tile + i / 2 * 2];
        operands[tile][i] = kept(packPair(kMathType, pair[0], pair[1]));  // made before the fence
      }
    }
    auto& sums = softmax.values;
    pinRegisters(sums);
    wgmmaFence();
#pragma unroll
    for (int tile = 0; tile < kTiles; ++tile) {
#pragma unroll
      for (int panel = 0; panel < kValueDim / 64; ++panel) {
        wgmma<kMathType, true>(sums[0] + 16 * panel, sums[1] + 16 * panel, operands[tile],
                               panelDescriptor(sharedAddress(values.fromTile(tile).panelOffset(panel))));
      }
    }
    wgmmaCommitAndWait();
    pinRegisters(sums);
  }

  Queries queries_;
  Logits<WgmmaLayout> logits_;
};

}  // namespace xqa::detail

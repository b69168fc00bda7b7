// One warp's attention over one tile, on mma.sync. It computes K Q' and V' P', so that tokens and channels fill the
// instruction's 16 rows and the query rows, of which there are few, take the side that comes in steps of 8.
#pragma once

#include "kernels/logits.cuh"
#include "kernels/softmax.cuh"
#include "kernels/tile.cuh"

namespace xqa::detail {

// What a lane holds of the transposed products.
struct MmaLayout {
  static constexpr int kRows = kWarpRows / 4;
  static constexpr int kTokens = 2;
  static constexpr int kChannels = roundUp(kValueDim, kWidens ? 32 : 16) / 8;
  static constexpr bool kChannelsInPairs = kWidens;
  static constexpr int kRowLanes = 8, kRowLaneStride = 4;  // the lanes that share a row

  XQA_INLINE static int row(int i) { return i / 2 * 8 + laneIndex() % 4 * 2 + i % 2; }
  XQA_INLINE static int token(int j) { return laneIndex() / 4 + 8 * j; }
  XQA_INLINE static int channel(int j) {
    return kWidens ? j / 2 * 16 + laneIndex() / 4 * 2 + j % 2 : laneIndex() / 4 + 8 * j;
  }
};

class MmaAttention {
 public:
  static constexpr int kTiles = 1;

  OnlineSoftmax<MmaLayout> softmax;

  // Every computing warp must call this.
  XQA_INLINE MmaAttention(const Problem& problem, const Piece& piece)
      : queries_(problem, piece.unit, roundUp<unsigned>(piece.unit.rows, kWarpRows)),
        logits_(problem, piece, queries_),
        hasRows_(kTeamWarps == 1 || firstRowOfWarp() < piece.unit.rows),
        keyOrigin_(originIn<Stage<1>::Keys>(false)),
        valueOrigin_(originIn<Stage<1>::Values>(!kWidens)) {}

  template <typename Stage>
  XQA_INLINE void attend(const Stage& stage, const int (&firstTokens)[kTiles]) {
    if (!hasRows_) return;
    float scores[MmaLayout::kRows][2] = {};
    multiplyKeys(stage.keys, scores);
    logits_.convert(scores, 0, firstTokens[0]);
    softmax.weigh(scores);
    multiplyValues(stage.values, scores);
  }

 private:
  // The row that this lane names to ldmatrix. The order of the four matrices puts each in the register where the
  // operand wants it.
  template <typename Panels>
  XQA_INLINE static unsigned originIn(bool channelsFirst) {
    const int matrix = laneIndex() / 8;
    const int tokenHalf = channelsFirst ? matrix / 2 : matrix % 2, byteHalf = channelsFirst ? matrix % 2 : matrix / 2;
    return Panels::origin(laneIndex() % 8 + 8 * tokenHalf, 16 * byteHalf);
  }

  // Calls `visit(step, operand)` for each 16 channels: tokens by channels, or transposed. An 8-bit cache's channels
  // come in another order, which Queries and MmaLayout::channel follow.
  template <int kSteps, bool kTransposed, typename Panels, typename Visit>
  XQA_INLINE static void forEachStep(const Panels& panels, unsigned origin, Visit visit) {
#pragma unroll
    for (int load = 0; load < (kWidens ? kSteps / 2 : kSteps); ++load) {
      const int panel = load * kStepBytes / Panels::kWidth, byte = load * kStepBytes % Panels::kWidth;
      unsigned words[4];
      loadMatrices<kTransposed>(words, panels.address(origin, 0, panel, byte));
      if constexpr (kWidens) {
#pragma unroll
        for (int half = 0; half < 2; ++half) {
          const Widened early = widen<kTransposed>(words[2 * half]), late = widen<kTransposed>(words[2 * half + 1]);
          visit(2 * load + half, {early.first, kTransposed ? early.second : late.first,
                                  kTransposed ? late.first : early.second, late.second});
        }
      } else {
        visit(load, words);
      }
    }
  }

  // ldmatrix transposes 16-bit elements, so a transposed word holds two channels of one token, then of the next.
  template <bool kTransposed>
  XQA_INLINE static Widened widen(unsigned bytes) {
    return kCacheType == Element::kInt8 ? widenInt8<kTransposed>(bytes) : widenFloat8E4M3<kTransposed>(bytes);
  }

  template <typename Panels>
  XQA_INLINE void multiplyKeys(const Panels& keys, float (&scores)[MmaLayout::kRows][2]) const {
    forEachStep<Queries::kSteps, false>(keys, keyOrigin_, [&](int step, const unsigned (&k)[4]) {
#pragma unroll
      for (int i = 0; i < MmaLayout::kRows; i += 2) {
        mma<kMathType>(scores[i][0], scores[i + 1][0], scores[i][1], scores[i + 1][1], k, queries_.pairs[i / 2][step]);
      }
    });
  }

  template <typename Panels>
  XQA_INLINE void multiplyValues(const Panels& values, const float (&weights)[MmaLayout::kRows][2]) {
    unsigned operands[Queries::kBlocks][2];
#pragma unroll
    for (int i = 0; i < MmaLayout::kRows; i += 2) {
#pragma unroll
      for (int j = 0; j < 2; ++j) {
        operands[i / 2][j] = transposeMatrix(packPair(kMathType, weights[i][j], weights[i + 1][j]));
      }
    }
    auto& sums = softmax.values;
    forEachStep<MmaLayout::kChannels / 2, true>(values, valueOrigin_, [&](int step, const unsigned (&v)[4]) {
      const int j = 2 * step;
#pragma unroll
      for (int i = 0; i < MmaLayout::kRows; i += 2) {
        mma<kMathType>(sums[i][j], sums[i + 1][j], sums[i][j + 1], sums[i + 1][j + 1], v, operands[i / 2]);
      }
    });
  }

  Queries queries_;
  Logits<MmaLayout> logits_;
  bool hasRows_;
  unsigned keyOrigin_, valueOrigin_;
};

}  // namespace xqa::detail

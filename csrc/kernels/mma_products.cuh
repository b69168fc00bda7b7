// One warp's two products over one tile, on mma.sync. They are K Q' and V' P', so that tokens and channels fill the
// instruction's 16 rows and the query rows, of which there are few, take the side that comes in steps of 8.
#pragma once

#include "kernels/logits.cuh"
#include "kernels/output.cuh"
#include "kernels/queries.cuh"

namespace xqa::detail {

// What a lane holds of the transposed products: two rows of each block of eight, and two tokens.
struct MmaLayout {
  static constexpr int kRows = 2 * kRowBlocks;
  static constexpr int kTokens = 2;
  static constexpr int kRowLanes = 8, kRowLaneStride = 4;  // the lanes that share a row

  XQA_INLINE static int row(int i) { return firstRowOfWarp() + i / 2 * 8 + laneIndex() % 4 * 2 + i % 2; }
  XQA_INLINE static int token(int j) { return laneIndex() / 4 + 8 * j; }
};

using Scores = float[MmaLayout::kRows][MmaLayout::kTokens];

// A block of eight rows' weights as an operand.
struct Weights {
  unsigned pairs[2];

  XQA_INLINE static Weights of(const float (&even)[2], const float (&odd)[2]) {
    return {transposeMatrix(packPair(Values::kMathType, even[0], odd[0])),
            transposeMatrix(packPair(Values::kMathType, even[1], odd[1]))};
  }
};

template <typename Side>
class DotProducts {
 public:
  // Every computing warp must call this.
  XQA_INLINE DotProducts(const Problem& problem, const Unit& unit)
      : queries_(problem, unit, Side::kOfValues ? problem.qv : problem.q) {
#pragma unroll
    for (int i = 0; i < MmaLayout::kRows; ++i) {
      float scale = queries_.scales[i / 2];
      if constexpr (Queries<Side>::kScalesRows) scale = shuffle(scale, MmaLayout::row(i) % 8 * 4);
      scales_[i] = scale * (logitScale(problem) * Widening<Side::kType>::kFactor);
    }
  }

  // The keys' products begin the scores, and the values' add to them.
  template <int kTiles>
  XQA_INLINE void score(const Stage<kTiles>& stage, Scores& scores) const {
    using Scales = TileScales<Side>;
    int exponent = 0;
    if constexpr (Scales::kOfOperands) exponent = Scales(stage).exponent();
    Scores chains[kChains] = {};
    const unsigned flags = operands_.forEachStep(stage, exponent, [&](int step, const unsigned (&k)[4]) {
      Scores& products = chains[step % kChains];
#pragma unroll
      for (int i = 0; i < MmaLayout::kRows; i += 2) {
        const uint2 q = queries_.operand(i / 2, step);
        mma<Side::kMathType>(products[i][0], products[i + 1][0], products[i][1], products[i + 1][1], k, {q.x, q.y});
      }
    });
    const float common = anyFlaggedNaN<Scales::kFlagged>(flags) ? notANumber() : powerOfTwo(exponent);

#pragma unroll
    for (int j = 0; j < MmaLayout::kTokens; ++j) {
      float ofToken = common;
      if constexpr (Scales::kOfTokens) ofToken *= Scales(stage).at(MmaLayout::token(j));
#pragma unroll
      for (int i = 0; i < MmaLayout::kRows; ++i) {
        const float sum = kChains == 1 ? chains[0][i][j] : chains[0][i][j] + chains[kChains - 1][i][j];
        // It may fuse with a bias, which then stands between it and the softmax.
        const float product = has(kBias) ? sum * ofToken * scales_[i] : __fmul_rn(sum * ofToken, scales_[i]);
        scores[i][j] = Side::kOfValues ? scores[i][j] + product : product;
      }
    }
  }

 private:
  // Each block of rows is a chain of its own already.
  static constexpr int kChains = kRowBlocks == 1 ? Widening<Side::kType>::kChains : 1;

  Queries<Side> queries_;
  Operands<Side, false> operands_;
  float scales_[MmaLayout::kRows];
};

// What stands for the values' DotProducts without qv.
struct NoProducts {
  XQA_INLINE NoProducts(const Problem&, const Unit&) {}
  template <int kTiles>
  XQA_INLINE void score(const Stage<kTiles>&, Scores&) const {}
};

class WeightedValues {
  using Order = Operands<Values, true>;
  using Scales = TileScales<Values>;
  static constexpr int kChannels = 2 * Order::kSteps;

 public:
  XQA_INLINE void rescale(int row, float factor) {
#pragma unroll
    for (float& sum : sums_[row]) sum *= factor;
  }

  // Makes room for the tile's token scales, and folds those of whole tokens into the weights.
  template <int kTiles, int kRows>
  XQA_INLINE void admit(const Stage<kTiles>& stage, float (&weights)[kRows][2]) {
    if constexpr (Scales::kOfTokens) {
      const Scales scales(stage);
      const float early = scales.at(MmaLayout::token(0)), late = scales.at(MmaLayout::token(1));
      if (anyLane(fmaxf(fabsf(early), fabsf(late)) * inverse_ >= 1)) {
        followScales(stage);
        inverse_ = powerOfTwo(-exponent_);
      }
#pragma unroll
      for (auto& row : weights) row[0] *= early * inverse_, row[1] *= late * inverse_;
    }
  }

  template <int kTiles>
  XQA_INLINE void add(const Stage<kTiles>& stage, const Weights (&weights)[kRowBlocks]) {
    if constexpr (Scales::kOfOperands) followScales(stage);
    flags_ |= operands_.forEachStep(stage, exponent_, [&](int step, const unsigned (&v)[4]) {
      const int j = 2 * step;
#pragma unroll
      for (int i = 0; i < MmaLayout::kRows; i += 2) {
        mma<Values::kMathType>(sums_[i][j], sums_[i + 1][j], sums_[i][j + 1], sums_[i + 1][j + 1], v,
                               weights[i / 2].pairs);
      }
    });
  }

  // Gives the sums their real size, short of v_scale. Once, after the last tile.
  XQA_INLINE void finish() {
    float factor = Values::kScaleCount > 0 ? powerOfTwo(exponent_) : 1;
    if (anyFlaggedNaN<Scales::kFlagged>(flags_)) factor = notANumber();
#pragma unroll
    for (int i = 0; i < MmaLayout::kRows; ++i) rescale(i, factor);
  }

  template <typename Results>
  XQA_INLINE void store(const Results& results) const {
    results.template storeSums<MmaLayout, lesser(Order::kPairs, 2)>(sums_, [](int j) -> int {
      const int word = j / Order::kPairs;
      return Order::channelOf(word / 2, word % 2) + j % Order::kPairs;
    });
  }

 private:
  template <int kTiles>
  XQA_INLINE void followScales(const Stage<kTiles>& stage) {
    const int exponent = Scales(stage).exponent();
    if (!Scales::kHasFixedExponent && exponent > exponent_) {
#pragma unroll
      for (int i = 0; i < MmaLayout::kRows; ++i) rescale(i, fastExp2(exponent_ - exponent));
    }
    exponent_ = Scales::kHasFixedExponent ? exponent : greater(exponent_, exponent);
  }

  Order operands_;
  float sums_[MmaLayout::kRows][kChannels] = {};
  int exponent_ = Scales::kLowestExponent;  // that the token scales so far were divided by
  float inverse_ = powerOfTwo(-Scales::kLowestExponent);
  unsigned flags_ = 0;
};

}  // namespace xqa::detail

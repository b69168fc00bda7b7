// A warp's running softmax, in float32.
#pragma once

#include "kernels/output.cuh"
#include "kernels/tile.cuh"

namespace xqa::detail {

template <typename Layout>
class OnlineSoftmax {
 public:
  XQA_INLINE OnlineSoftmax() {
#pragma unroll
    for (float& reference : references_) reference = kNoReference;
  }

  // Turns logits into weights, in place. Where earlier weights must shrink to match, it calls `rescale(row, factor)`.
  template <int kTokens, typename Rescale>
  XQA_INLINE void weigh(float (&logits)[Layout::kRows][kTokens], Rescale rescale) {
    float largest[Layout::kRows];
    bool overflows = false;
#pragma unroll
    for (int i = 0; i < Layout::kRows; ++i) {
      largest[i] = logits[i][0];
#pragma unroll
      for (int j = 1; j < kTokens; ++j) largest[i] = fmaxf(largest[i], logits[i][j]);
      overflows |= largest[i] - references_[i] > kLift + kSlack;
    }
    if (anyLane(overflows)) {
#pragma unroll
      for (int i = 0; i < Layout::kRows; ++i) rescale(i, moveReference(i, largest[i]));
    }

#pragma unroll
    for (int i = 0; i < Layout::kRows; ++i) {
#pragma unroll
      for (float& logit : logits[i]) {
        logit = weightOf(logit - references_[i]);
        sums_[i] += logit;
      }
    }
  }

  // A faulty warp's rows come out as NaN.
  template <typename Results>
  XQA_INLINE void store(const Results& results, bool faulty) const {
#pragma unroll
    for (int i = 0; i < Layout::kRows; ++i) {
      const float sum = acrossRow(sums_[i], [](float a, float b) { return a + b; });
      const float reference = has(kBias) ? biasedToBase2(references_[i]) : references_[i];
      if (Layout::token(0) == 0) results.storeTail(Layout::row(i), reference, faulty ? notANumber() : sum);
    }
  }

 private:
  // A reference may lag the largest logit by kSlack, so nearly every tile skips the shuffles and the rescaling.
  // Float16 weights are lifted towards the top of their range as well, which keeps small ones from vanishing.
  static constexpr float kDoubling = kLogitUnit / kLog2E, kSlack = 8 * kDoubling;
  static constexpr float kLift = Values::kMathType == Element::kFloat16 ? 7 * kDoubling : 0;

  template <typename Combine>
  XQA_INLINE static float acrossRow(float x, Combine combine) {
#pragma unroll
    for (int distance = Layout::kRowLaneStride; distance < Layout::kRowLaneStride * Layout::kRowLanes; distance *= 2) {
      x = combine(x, shuffleXor(x, distance));
    }
    return x;
  }

  XQA_INLINE float moveReference(int i, float largest) {
    const float reference =
        fmaxf(references_[i], acrossRow(largest, [](float a, float b) { return fmaxf(a, b); }) - kLift);
    const float factor = weightOf(references_[i] - reference);
    references_[i] = reference;
    sums_[i] *= factor;
    return factor;
  }

  float references_[Layout::kRows];
  float sums_[Layout::kRows] = {};  // over this lane's tokens
};

}  // namespace xqa::detail

// A warp's running softmax and the weighted values that go with it, in float32.
#pragma once

#include "kernels/config.cuh"
#include "kernels/partial.cuh"

namespace xqa::detail {

template <typename Layout>
class OnlineSoftmax {
 public:
  float values[Layout::kRows][Layout::kChannels] = {};

  XQA_INLINE OnlineSoftmax() {
#pragma unroll
    for (float& reference : references_) reference = kNoReference;
  }

  // Turns logits into weights, in place.
  template <int kTokens>
  XQA_INLINE void weigh(float (&logits)[Layout::kRows][kTokens]) {
    float largest[Layout::kRows];
    bool overflows = false;
#pragma unroll
    for (int i = 0; i < Layout::kRows; ++i) {
      largest[i] = logits[i][0];
#pragma unroll
      for (int j = 1; j < kTokens; ++j) largest[i] = fmaxf(largest[i], logits[i][j]);
      overflows |= largest[i] - references_[i] > kLift + kSlack;
    }
    if (anyLane(overflows)) moveReferences(largest);

#pragma unroll
    for (int i = 0; i < Layout::kRows; ++i) {
#pragma unroll
      for (float& logit : logits[i]) {
        logit = fastExp2(logit - references_[i]);
        sums_[i] += logit;
      }
    }
  }

  // Writes the warp's rows to shared memory, in the form that Partial::load reads. A faulty warp's come out as NaN.
  XQA_INLINE void store(int firstRowOffset, int pitch, bool faulty) const {
#pragma unroll
    for (int i = 0; i < Layout::kRows; ++i) {
      float* row = &sharedAt<float>(firstRowOffset + Layout::row(i) * pitch);
      const float sum = acrossRow(sums_[i], [](float a, float b) { return a + b; });
      if (Layout::token(0) == 0) {
        *reinterpret_cast<float2*>(row + kValueDim) = {references_[i], faulty ? notANumber() : sum};
      }
#pragma unroll
      for (int j = 0; j < Layout::kChannels; j += Layout::kChannelsInPairs ? 2 : 1) {
        const int channel = Layout::channel(j);
        if (8 * Layout::kChannels > kValueDim && channel >= kValueDim) continue;
        if constexpr (Layout::kChannelsInPairs) {
          *reinterpret_cast<float2*>(row + channel) = {values[i][j], values[i][j + 1]};
        } else {
          row[channel] = values[i][j];
        }
      }
    }
  }

 private:
  // A reference may lag the largest logit by kSlack, so nearly every tile skips the shuffles and the rescaling.
  // Float16 weights are lifted towards the top of their range as well, which keeps small ones from vanishing.
  static constexpr float kSlack = 8;
  static constexpr float kLift = kMathType == Element::kFloat16 ? 7 : 0;

  template <typename Combine>
  XQA_INLINE static float acrossRow(float x, Combine combine) {
#pragma unroll
    for (int distance = Layout::kRowLaneStride; distance < Layout::kRowLaneStride * Layout::kRowLanes; distance *= 2) {
      x = combine(x, shuffleXor(x, distance));
    }
    return x;
  }

  XQA_INLINE void moveReferences(const float (&largest)[Layout::kRows]) {
#pragma unroll
    for (int i = 0; i < Layout::kRows; ++i) {
      const float rowLargest = acrossRow(largest[i], [](float a, float b) { return fmaxf(a, b); });
      const float reference = fmaxf(references_[i], rowLargest - kLift);
      const float factor = fastExp2(references_[i] - reference);
      references_[i] = reference;
      sums_[i] *= factor;
#pragma unroll
      for (float& value : values[i]) value *= factor;
    }
  }

  float references_[Layout::kRows];
  float sums_[Layout::kRows] = {};  // over this lane's tokens
};

}  // namespace xqa::detail

// From logits to weights: a softmax that is updated tile by tile.
#pragma once

#include "cpu/kernel/many_rows.h"

namespace xqa::detail::cpu {

template <typename Math>
class Softmax {
  using V = Vector<Math>;
  using Floats = typename Math::Floats;
  static constexpr int kLanes = V::kLanes, kSpan = V::kSpan;
  static constexpr int kWorkPerVector = 16;
  static constexpr float kSlack = ManyRows<Math>::kSlack;

 public:
  XQA_INLINE Softmax(const Task& task, Scratch& scratch) : task_(task), scratch_(scratch), quads_(task.quads()) {
    for (int quad = 0; quad < task.heads * quads_; ++quad) {
      max_[quad] = V::all(-__FLT_MAX__);
      sum_[quad] = Floats{};
    }
  }

  XQA_INLINE int work() const { return quads_ * task_.tileTokens / kSpan * kWorkPerVector; }

  // Turns the logits into weights. `decay` gets the factor by which each quad's earlier weights have shrunk.
  void update(const Tile& tile, int head, Floats* decay, Prefetcher& prefetcher) {
    const int count = tile.paddedCount * kQuad;
    for (int quad = 0; quad < quads_; ++quad) {
      const int state = head * quads_ + quad;
      float* scores = scratch_.scores + quad * kQuadScores;
      Floats max = max_[state];
      for (int index = 0; index < count; index += 2 * kLanes) {
        max = V::max(max, V::max(load<Floats>(scores + index), load<Floats>(scores + index + kLanes)));
      }
      max = V::spanMax(max);
      if constexpr (kSlack > 0) max = max > max_[state] + kSlack ? max : max_[state];

      Floats sum{};
      for (int block = 0; block < count; block += kBlockTokens * kQuad) {
        prefetcher.advance(kBlockTokens / kSpan * kWorkPerVector);
        XQA_UNROLL for (int index = 0; index < kBlockTokens * kQuad; index += kLanes) {
          const Floats weight = V::exp(load<Floats>(scores + block + index) - max);
          store(scores + block + index, weight);
          sum += weight;
        }
      }
      decay[quad] = V::exp(max_[state] - max);
      sum_[state] = Math::fma(sum_[state], decay[quad], sum);
      max_[state] = max;
    }
  }

  void finish(const Partial& partial) const {
    for (int head = 0; head < task_.heads; ++head) {
      for (unsigned row = head * quads_ * kQuad, end = row + task_.rows; row < end; ++row) {
        const unsigned quad = row / kQuad, firstLane = row % kQuad * kSpan;
        float sum = 0;
        for (int lane = 0; lane < kSpan; ++lane) sum += sum_[quad][firstLane + lane];
        partial.max[row] = max_[quad][firstLane];
        partial.sum[row] = sum;
      }
    }
  }

 private:
  Floats max_[kMaxRows / kQuad], sum_[kMaxRows / kQuad];
  const Task& task_;
  Scratch& scratch_;
  const int quads_;
};

}  // namespace xqa::detail::cpu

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

  XQA_INLINE int work() const {
    return quads_ * task_.tileTokens / (task_.rows == 1 ? kLanes : kSpan) * kWorkPerVector;
  }

  // Turns the logits into weights. `decay` gets the factor by which each quad's earlier weights have shrunk.
  void update(const Tile& tile, int head, Floats* decay, Prefetcher& prefetcher) {
    if (task_.rows == 1) return updateLoneRow(tile.paddedCount, head, *decay, prefetcher);
    for (int quad = 0; quad < quads_; ++quad) {
      float* scores = scratch_.scores + quad * kQuadScores;
      updateRows<kSpan>(scores, tile.paddedCount * kQuad, head * quads_ + quad, decay[quad], prefetcher);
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
  // Each row has kWidth lanes of every vector.
  template <int kWidth>
  XQA_INLINE void updateRows(float* scores, int count, int state, Floats& decay, Prefetcher& prefetcher) {
    constexpr int kStep = kWidth == kSpan ? kBlockTokens * kQuad : kLanes;
    Floats maxima[] = {max_[state], max_[state]};
    for (int block = 0; block < count; block += kStep) {
      XQA_UNROLL for (int vector = 0; vector < kStep / kLanes; ++vector) {
        maxima[vector % 2] = V::max(maxima[vector % 2], load<Floats>(scores + block + vector * kLanes));
      }
    }
    Floats max = V::template spanMax<kWidth / 2>(V::max(maxima[0], maxima[1]));
    if constexpr (kSlack > 0) max = max > max_[state] + kSlack ? max : max_[state];

    Floats sum{};
    for (int block = 0; block < count; block += kStep) {
      prefetcher.advance(kStep / kLanes * kWorkPerVector);
      XQA_UNROLL for (int index = 0; index < kStep; index += kLanes) {
        const Floats weight = V::exp(load<Floats>(scores + block + index) - max);
        store(scores + block + index, weight);
        sum += weight;
      }
    }
    decay = V::exp(max_[state] - max);
    sum_[state] = Math::fma(sum_[state], decay, kWidth == kSpan ? sum : V::template gatherRows<1>(&sum));
    max_[state] = max;
  }

  // Its tokens are moved side by side, which spares the exponentials of three padding rows.
  XQA_INLINE void updateLoneRow(int tokens, int head, Floats& decay, Prefetcher& prefetcher) {
    alignas(kCacheLine) float row[kTileTokens];
    float* const scores = scratch_.scores;
    for (int token = 0; token < tokens; token += kLanes) {
      Floats spans[kQuad];
      XQA_UNROLL for (int span = 0; span < kQuad; ++span) {
        const int first = token + span * kSpan;
        const bool exists = kLanes <= kBlockTokens || first < tokens;
        spans[span] = exists ? load<Floats>(scores + first * kQuad) : V::all(-__builtin_inff());
      }
      V::template transposeQuad<kSpan>(spans);
      store(row + token, spans[0]);
    }
    updateRows<kLanes>(row, tokens, head, decay, prefetcher);
    XQA_UNROLL for (int token = 0; token < tokens; token += kSpan) {
      store(scores + token * kQuad, Math::splatSpan(row + token));
    }
  }

  Floats max_[kMaxRows / kQuad], sum_[kMaxRows / kQuad];
  const Task& task_;
  Scratch& scratch_;
  const int quads_;
};

}  // namespace xqa::detail::cpu

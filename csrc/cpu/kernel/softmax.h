// From scores to weights: scale, softcap, ALiBi, mask, and a softmax that is updated tile by tile.
#pragma once

#include "cpu/kernel/prefetch.h"
#include "cpu/kernel/vector.h"

namespace xqa::detail::cpu {

template <typename Math>
class Softmax {
  using V = Vector<Math>;
  using Floats = typename Math::Floats;
  using Ints = typename Math::Ints;
  static constexpr int kLanes = V::kLanes, kSpan = V::kSpan;
  static constexpr int kQuadScores = kQuad * kTileTokens;

 public:
  XQA_INLINE Softmax(const Problem& problem, const Task& task, Scratch& scratch)
      : problem_(problem), task_(task), scratch_(scratch), quads_(task.paddedRows() / kQuad) {
    for (int quad = 0; quad < task.heads * quads_; ++quad) {
      max_[quad] = V::all(-__FLT_MAX__);
      sum_[quad] = Floats{};
    }
    describeRows();
  }

  XQA_INLINE int prefetchSteps() const { return quads_ * task_.tileTokens / kSpan; }

  // Works out what all heads share.
  void startTile(const Tile& tile) {
    const int firstToken = task_.token(tile.first), lastToken = task_.token(tile.first + tile.count - 1);
    masked_ = tile.count != tile.paddedCount || !task_.reach.allSee(firstToken, lastToken + 1 - firstToken);
    if (!masked_ && !hasAlibi()) return;
    for (int index = 0; index < tile.paddedCount; ++index) {
      tokenPositions_[index] = positionOf(problem_, task_.request, task_.token(tile.first + index));
    }
    if (masked_) buildMask(tile);
  }

  // Turns the scores into weights. `decay` gets the factor by which each quad's earlier weights have shrunk.
  void update(const Tile& tile, int head, Floats* decay, Prefetcher& shared) {
    Prefetcher prefetcher = shared;
    const float scale = problem_.scale * problem_.cache.k.scaleOf(task_.firstHead + head);
    const int count = tile.paddedCount * kQuad;
    for (int quad = 0; quad < quads_; ++quad) {
      const int state = head * quads_ + quad;
      float* scores = scratch_.scores + quad * kQuadScores;
      Floats max = max_[state];
      if (masked_ || hasAlibi() || problem_.softcap != 0) {
        max = V::max(max, adjustLogits(scores, count, scale, quad, slopes_[state]));
      } else {
        for (int index = 0; index < count; index += kLanes) {
          const Floats logits = load<Floats>(scores + index) * scale;
          store(scores + index, logits);
          max = V::max(max, logits);
        }
      }
      max = V::spanMax(max);

      char* weights = reinterpret_cast<char*>(scratch_.weights) + quad * kQuadScores * bytesOf(Math::kOperand);
      Floats sum{};
      for (int index = 0; index < count; index += kLanes) {
        prefetcher.step();
        const Floats weight = V::exp(load<Floats>(scores + index) - max);
        Math::storeOperands(weights + index * bytesOf(Math::kOperand), weight);
        sum += weight;
      }
      decay[quad] = V::exp(max_[state] - max);
      sum_[state] = Math::fma(sum_[state], decay[quad], sum);
      max_[state] = max;
    }
    shared = prefetcher;
  }

  void finish(const Partial& partial) const {
    for (int row = 0; row < task_.heads * quads_ * kQuad; ++row) {
      const int quad = row / kQuad, firstLane = row % kQuad * kSpan;
      float sum = 0;
      for (int lane = firstLane; lane < firstLane + kSpan; ++lane) sum += sum_[quad][lane];
      partial.max[row] = max_[quad][firstLane];
      partial.sum[row] = sum;
    }
  }

 private:
  XQA_INLINE bool hasAlibi() const { return problem_.alibiSlopes.data != nullptr; }

  // Padding rows repeat the last real one.
  void describeRows() {
    int query = static_cast<int>(task_.firstRow / problem_.group);
    int member = static_cast<int>(task_.firstRow % problem_.group);
    for (int row = 0; row < quads_ * kQuad; ++row) {
      const int quad = row / kQuad, firstLane = row % kQuad * kSpan;
      const int position = positionOf(problem_, task_.request, task_.request.prefix() + query);
      queries_[row] = query;
      for (int lane = firstLane; lane < firstLane + kSpan; ++lane) queryPositions_[quad][lane] = position;
      for (int head = 0; hasAlibi() && head < task_.heads; ++head) {
        const float slope = loadFloat(problem_.alibiSlopes, (task_.firstHead + head) * problem_.group + member);
        for (int lane = firstLane; lane < firstLane + kSpan; ++lane) slopes_[head * quads_ + quad][lane] = slope;
      }
      if (row + 1 < task_.rows && ++member == problem_.group) {
        member = 0;
        ++query;
      }
    }
  }

  void buildMask(const Tile& tile) {
    int visible[kTileTokens];
    for (int row = 0; row < quads_ * kQuad; ++row) {
      if (row == 0 || queries_[row] != queries_[row - 1]) {
        const int position = queryPositions_[row / kQuad][row % kQuad * kSpan];
        for (int index = 0; index < tile.paddedCount; ++index) {
          const int token = task_.token(tile.first + index), distance = position - tokenPositions_[index];
          visible[index] = index < tile.count && sees(problem_, task_.request, queries_[row], token, distance);
        }
      }
      int* mask = scratch_.visible + row / kQuad * kQuadScores + row % kQuad * kSpan;
      for (int index = 0; index < tile.paddedCount; index += kSpan) {
        __builtin_memcpy(mask + index * kQuad, visible + index, kSpan * sizeof(int));
      }
    }
  }

  // Returns each lane's largest logit.
  XQA_INLINE Floats adjustLogits(float* scores, int count, float scale, int quad, const Floats& slopes) const {
    const Floats unseen = V::all(-__builtin_inff());
    const float softcap = problem_.softcap;
    Floats max = unseen;
    for (int index = 0; index < count; index += kLanes) {
      Floats logits = load<Floats>(scores + index) * scale;
      if (softcap != 0) logits = V::tanh(logits / softcap) * softcap;
      if (hasAlibi()) {
        const Ints distance = queryPositions_[quad] - bitCast<Ints>(Math::splatSpan(tokenPositions_ + index / kQuad));
        logits -= slopes * __builtin_convertvector(distance < 0 ? -distance : distance, Floats);
      }
      if (masked_) logits = load<Ints>(scratch_.visible + quad * kQuadScores + index) != 0 ? logits : unseen;
      store(scores + index, logits);
      max = V::max(max, logits);
    }
    return max;
  }

  Floats max_[kMaxRows / kQuad], sum_[kMaxRows / kQuad], slopes_[kMaxRows / kQuad];
  Ints queryPositions_[kMaxRowsPerHead / kQuad];
  int queries_[kMaxRowsPerHead];
  int tokenPositions_[kTileTokens];
  const Problem& problem_;
  const Task& task_;
  Scratch& scratch_;
  const int quads_;
  bool masked_ = false;
};

}  // namespace xqa::detail::cpu

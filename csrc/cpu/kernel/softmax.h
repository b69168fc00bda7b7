// From scores to weights: softcap, ALiBi, mask, and a softmax that is updated tile by tile.
#pragma once

#include "cpu/kernel/many_rows.h"

namespace xqa::detail::cpu {

template <typename Math>
class Softmax {
  using V = Vector<Math>;
  using Floats = typename Math::Floats;
  using Ints = typename Math::Ints;
  static constexpr int kLanes = V::kLanes, kSpan = V::kSpan;
  static constexpr int kWorkPerVector = 16;
  static constexpr float kSlack = ManyRows<Math>::kSlack;

 public:
  XQA_INLINE Softmax(const Problem& problem, const Task& task, Scratch& scratch)
      : problem_(problem), task_(task), scratch_(scratch), quads_(task.quads()) {
    for (int quad = 0; quad < task.heads * quads_; ++quad) {
      max_[quad] = V::all(-__FLT_MAX__);
      sum_[quad] = Floats{};
    }
    if (hasAlibi()) loadSlopes();
  }

  XQA_INLINE int work() const { return quads_ * task_.tileTokens / kSpan * kWorkPerVector; }

  // Works out what all heads share.
  void startTile(const Tile& tile) {
    if (tile.allSeen && !hasAlibi()) return;
    int tokens[kTileTokens], count = 0;
    for (int index = 0; index < tile.runCount; ++index) {
      const Run run = tile.runs[index];
      for (int token = run.token; token < run.token + run.count; ++token) tokens[count++] = token;
    }
    while (count < tile.paddedCount) tokens[count++] = kNoToken;
    for (int index = 0; index < count; ++index) {
      tokenPositions_[index] = positionOf(problem_, task_.request, tokens[index]);
    }
    if (tile.allSeen) return;
    problem_.draftMask.data == nullptr ? maskByRanges(count) : maskByTree(tokens, count);
  }

  // Turns the scores into weights. `decay` gets the factor by which each quad's earlier weights have shrunk.
  void update(const Tile& tile, int head, Floats* decay, Prefetcher& prefetcher) {
    const int count = tile.paddedCount * kQuad;
    const bool adjusts = !tile.allSeen || hasAlibi() || problem_.softcap != 0;
    for (int quad = 0; quad < quads_; ++quad) {
      const int state = head * quads_ + quad;
      float* scores = scratch_.scores + quad * kQuadScores;
      if (adjusts) adjustLogits(scores, count, !tile.allSeen, quad, slopes_[state]);
      Floats max = max_[state];
      for (int index = 0; index < count; index += 2 * kLanes) {
        max = V::max(max, V::max(load<Floats>(scores + index), load<Floats>(scores + index + kLanes)));
      }
      max = V::spanMax(max);
      if constexpr (kSlack > 0) max = max > max_[state] + kSlack ? max : max_[state];

      Floats sum{};
      for (int block = 0; block < count; block += kBlockTokens * kQuad) {
        prefetcher.advance(kBlockTokens / kSpan * kWorkPerVector);
        for (int index = block; index < block + kBlockTokens * kQuad; index += kLanes) {
          const Floats weight = V::exp(load<Floats>(scores + index) - max);
          store(scores + index, weight);
          sum += weight;
        }
      }
      decay[quad] = V::exp(max_[state] - max);
      sum_[state] = Math::fma(sum_[state], decay[quad], sum);
      max_[state] = max;
    }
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
  struct Ranges {
    Ints sinkBegin, sinkEnd, begin, end;
  };

  XQA_INLINE bool hasAlibi() const { return problem_.alibiSlopes.data != nullptr; }

  // Padding rows repeat the last real one.
  XQA_INLINE const Row& rowAt(int index) const { return scratch_.rows[lesser(index, task_.rows - 1)]; }

  XQA_INLINE bool startsQuery(int index) const {
    return index == 0 || (index < task_.rows && rowAt(index).member == 0);
  }

  template <typename Lanes, typename Value>
  static XQA_INLINE void setSpan(Lanes& quad, int row, Value value) {
    Value* span = reinterpret_cast<Value*>(&quad) + row % kQuad * kSpan;
    for (int lane = 0; lane < kSpan; ++lane) span[lane] = value;
  }

  void loadSlopes() {
    for (int index = 0; index < quads_ * kQuad; ++index) {
      const Row& row = rowAt(index);
      const int quad = index / kQuad;
      setSpan(queryPositions_[quad], index, Sight::of(problem_, row.request, row.query).position);
      for (int head = 0; head < task_.heads; ++head) {
        const int queryHead = (task_.firstHead + head) * problem_.group + row.member;
        setSpan(slopes_[head * quads_ + quad], index, loadFloat(problem_.alibiSlopes, row.request.index, queryHead));
      }
    }
  }

  // Without a tree a token's position is its index, and a row sees two ranges of them. Lists hold only what is seen.
  void maskByRanges(int count) {
    if (!hasRanges_) loadRanges();
    for (int quad = 0; quad < quads_; ++quad) {
      const Ranges seen = ranges_[quad];
      for (int token = 0; token < count; token += kSpan) {
        const auto at = bitCast<Ints>(Math::splatSpan(tokenPositions_ + token));
        const Ints visible = ((at >= seen.begin) & (at < seen.end)) | ((at >= seen.sinkBegin) & (at < seen.sinkEnd));
        store(scratch_.visible + quad * kQuadScores + token * kQuad, visible);
      }
    }
  }

  void loadRanges() {
    TokenSet seen{0, 0, 0, kMaxTokens, 0, 0, 0};
    for (int index = 0; index < quads_ * kQuad; ++index) {
      const Row& row = rowAt(index);
      if (startsQuery(index) && !listsTokens(problem_))
        seen = TokenSet::of(problem_, row.request, row.query, row.query);
      Ranges& ranges = ranges_[index / kQuad];
      setSpan(ranges.sinkBegin, index, seen.sinkBegin);
      setSpan(ranges.sinkEnd, index, seen.sinkEnd);
      setSpan(ranges.begin, index, seen.begin);
      setSpan(ranges.end, index, seen.end);
    }
    hasRanges_ = true;
  }

  void maskByTree(const int* tokens, int count) {
    int visible[kTileTokens];
    for (int index = 0; index < quads_ * kQuad; ++index) {
      const Row& row = rowAt(index);
      if (startsQuery(index)) {
        const Sight sight = Sight::of(problem_, row.request, row.query);
        for (int token = 0; token < count; ++token) {
          visible[token] = sight.sees(problem_, row.request, tokens[token], tokenPositions_[token]);
        }
      }
      int* mask = scratch_.visible + index / kQuad * kQuadScores + index % kQuad * kSpan;
      for (int token = 0; token < count; token += kSpan) {
        __builtin_memcpy(mask + token * kQuad, visible + token, kSpan * sizeof(int));
      }
    }
  }

  XQA_INLINE void adjustLogits(float* scores, int count, bool masked, int quad, const Floats& slopes) const {
    const Floats unseen = V::all(-__builtin_inff());
    const float softcap = problem_.softcap;
    for (int index = 0; index < count; index += kLanes) {
      auto logits = load<Floats>(scores + index);
      if (softcap != 0) logits = V::tanh(logits / softcap) * softcap;
      if (hasAlibi()) {
        const Ints distance = queryPositions_[quad] - bitCast<Ints>(Math::splatSpan(tokenPositions_ + index / kQuad));
        logits -= slopes * __builtin_convertvector(distance < 0 ? -distance : distance, Floats);
      }
      if (masked) logits = load<Ints>(scratch_.visible + quad * kQuadScores + index) != 0 ? logits : unseen;
      store(scores + index, logits);
    }
  }

  Floats max_[kMaxRows / kQuad], sum_[kMaxRows / kQuad], slopes_[kMaxRows / kQuad];
  Ints queryPositions_[kMaxRowsPerHead / kQuad];
  Ranges ranges_[kMaxRowsPerHead / kQuad];
  int tokenPositions_[kTileTokens];
  bool hasRanges_ = false;
  const Problem& problem_;
  const Task& task_;
  Scratch& scratch_;
  const int quads_;
};

}  // namespace xqa::detail::cpu

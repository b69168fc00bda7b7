// The kernel's other ending: from logits to each token's score, summed over a query's rows. See `Scoring`.
#pragma once

#include "cpu/kernel/logits.h"

namespace xqa::detail::cpu {

template <typename Math>
class ScoreSums {
  using V = Vector<Math>;
  using Floats = typename Math::Floats;
  using Ints = typename Math::Ints;
  static constexpr int kLanes = V::kLanes, kSpan = V::kSpan, kWorkPerVector = 16;
  static constexpr int kVectors = lesser(kBlockTokens / kSpan, 4);  // that are summed side by side

 public:
  ScoreSums(const Problem& problem, const Task& task, Scratch& scratch)
      : problem_(problem), task_(task), scratch_(scratch), isIndex_(problem.scoring == Scoring::kIndex) {
    for (int index = 0; index < task.paddedRows(); ++index) {
      const Row& row = scratch.rows[lesser(index, task.rows - 1)];
      V::setSpan(queries_[index / kQuad], index, index < task.rows ? row.query : -1);
      for (int head = 0; head < task.heads; ++head) {
        const FloatArray given{
            row.in(isIndex_ ? problem.headWeights : problem.lse, (task.firstHead + head) * problem.group + row.member),
            0, 0, isIndex_ ? problem.headWeightType : Element::kFloat32};
        V::setSpan(given_[head * task.quads() + index / kQuad], index, loadFloat(given, 0, 0));
      }
    }
  }

  XQA_INLINE int work() const { return task_.quads() * task_.tileTokens / kSpan * kWorkPerVector; }

  void update(const Tile& tile, int head, Prefetcher& prefetcher) {
    for (int first = 0, end = 0; first < task_.rows; first = end) {
      const Row& row = scratch_.rows[first];
      end = lesser(first + problem_.group - row.member, task_.rows);
      float sums[kTileTokens];
      const int firstQuad = first / kQuad, endQuad = ceilDiv(end, kQuad);
      isIndex_ ? addRows<true>(tile, head, row.query, firstQuad, endQuad, sums, prefetcher)
               : addRows<false>(tile, head, row.query, firstQuad, endQuad, sums, prefetcher);
      write(tile, row.in(problem_.scores, task_.firstHead + head), /*continues=*/row.member > 0, sums);
    }
  }

 private:
  template <bool kIsIndex>
  XQA_INLINE void addRows(const Tile& tile, int head, int query, int firstQuad, int endQuad, float* sums,
                          Prefetcher& prefetcher) const {
    const Floats zero{}, one = V::all(1), unseen = V::all(-__builtin_inff());
    const Floats* given = given_ + head * task_.quads();
    for (int token = 0; token < tile.paddedCount; token += kVectors * kSpan) {
      prefetcher.advance((endQuad - firstQuad) * kVectors * kWorkPerVector);
      Floats totals[kVectors] = {};
      Ints anySees[kVectors] = {};
      for (int quad = firstQuad; quad < endQuad; ++quad) {
        const Ints isOwn = queries_[quad] == query;
        XQA_UNROLL for (int vector = 0; vector < kVectors; ++vector) {
          const auto logits = load<Floats>(scratch_.scores + quad * kQuadScores + token * kQuad + vector * kLanes);
          const Ints sees = isOwn & (logits != unseen);
          const Floats term = kIsIndex ? given[quad] * V::max(zero, logits) : V::expOfAny(logits - given[quad]);
          totals[vector] += bitCast<Floats>(bitCast<Ints>(term) & sees);
          anySees[vector] |= sees;
        }
      }
      XQA_UNROLL for (int vector = 0; vector < kVectors; ++vector) {
        Floats sum = V::template gatherRows<1>(totals + vector);
        const Floats seers = anySees[vector] != 0 ? one : zero;
        if (kIsIndex) sum = V::template gatherRows<1>(&seers) == zero ? unseen : sum;
        __builtin_memcpy(sums + token + vector * kSpan, &sum, kSpan * sizeof(float));
      }
    }
  }

  // A token may be listed twice, so all that earlier rows have left is read before any is written.
  void write(const Tile& tile, char* scores, bool continues, float* sums) const {
    const Int64 stride = problem_.scores.channelStride;
    const float unseen = unseenScore(problem_);
    if (continues) {
      tile.forEachRange([&](int index, int first, int count) {
        for (int token = first; token < first + count; ++token, ++index) {
          const auto earlier = load<float>(scores + token * stride);
          if (earlier != unseen) sums[index] = sums[index] == unseen ? earlier : earlier + sums[index];
        }
      });
    }
    tile.forEachRange([&](int index, int first, int count) {
      if (stride == sizeof(float)) return void(__builtin_memcpy(scores + first * stride, sums + index, count * stride));
      for (int token = 0; token < count; ++token) store(scores + (first + token) * stride, sums[index + token]);
    });
  }

  Floats given_[kMaxRows / kQuad];         // each row's weight, or its lse
  Ints queries_[kMaxRowsPerHead / kQuad];  // whose each row is
  const Problem& problem_;
  const Task& task_;
  const Scratch& scratch_;
  const bool isIndex_;
};

}  // namespace xqa::detail::cpu

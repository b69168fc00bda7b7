// The attention kernel, for any instruction set's `Math` (see readers.h).
#pragma once

#include "cpu/kernel/scores.h"
#include "cpu/kernel/side.h"
#include "cpu/kernel/softmax.h"

namespace xqa::detail::cpu {

// The kernel's first half: takes a task through its tiles, as far as each head's logits.
template <typename Math>
class TileWalk {
 public:
  XQA_INLINE TileWalk(const Problem& problem, const Task& task, int begin, int end, Scratch& scratch)
      : problem_(problem),
        task_(task),
        scratch_(scratch),
        end_(end),
        mask_(problem, task, scratch.rows),
        logits_(problem, task, mask_, scratch),
        keys_(problem.cache.k, problem.dim, task, scratch, 0),
        values_(problem.cache.v, problem.valueDim, task, scratch, 1) {
    tiles_[0].locateTokens(problem, task, mask_, begin, end);
    fetchFirstTile(problem, task, tiles_[0], scratch);
    keys_.packQueries(queryStride(problem), 0);
    if (scoresValues()) values_.packQueries(queryStride(problem), padded(problem.dim));
  }

  XQA_INLINE Side<Math>& values() { return values_; }

  // Calls `ending(tile, head, prefetcher)`, which does so much `work`, whenever the logits are in scratch memory.
  template <typename Ending>
  XQA_INLINE void run(int work, const Ending& ending) {
    constexpr int kLanesForL1 = ManyRows<Math>::kServesAll ? 0 : Math::kLanes;  // a matrix unit needs all of that cache
    work += keys_.scoringWork() + (scoresValues() ? values_.scoringWork() : 0);
    for (int current = 0; tiles_[current].count > 0; current ^= 1) {
      const Tile& tile = tiles_[current];
      Tile& next = tiles_[current ^ 1];
      next.locateTokens(problem_, task_, mask_, tile.first + tile.count, end_);
      if (!tile.readsAny) continue;
      logits_.startTile(tile);

      for (int first = 0; first < task_.heads; first += task_.headsPerFetch) {
        const int after = first + task_.headsPerFetch;
        const bool last = after == task_.heads;
        Prefetcher prefetcher = prefetcherFor(problem_, task_, last ? next : tile, last ? 0 : after,
                                              task_.headsPerFetch * work, kLanesForL1, scratch_);
        for (int head = first; head < after; ++head) {
          score(tile, head, prefetcher);
          ending(tile, head, prefetcher);
        }
      }
    }
  }

 private:
  XQA_INLINE bool scoresValues() const { return problem_.qv.data != nullptr; }

  void score(const Tile& tile, int head, Prefetcher& prefetcher) {
    keys_.locate(tile, head);
    if (readsValues(problem_)) values_.locate(tile, head);
    keys_.score(problem_.scale, false, prefetcher);
    if (scoresValues()) values_.score(problem_.scale, true, prefetcher);
    logits_.adjust(tile, head);
  }

  const Problem& problem_;
  const Task& task_;
  Scratch& scratch_;
  const int end_;
  const MaskRows mask_;
  Logits<Math> logits_;
  Side<Math> keys_, values_;
  Tile tiles_[2];
};

template <typename Math>
void attend(const Problem& problem, const Task& task, int begin, int end, Scratch& scratch, const Partial& partial) {
  TileWalk<Math> walk(problem, task, begin, end, scratch);
  if (givesScores(problem)) {
    ScoreSums<Math> sums(problem, task, scratch);
    return walk.run(sums.work(),
                    [&](const Tile& tile, int head, Prefetcher& prefetcher) { sums.update(tile, head, prefetcher); });
  }

  const int stride = outStride(problem), headFloats = task.paddedRows() * stride;
  __builtin_memset(partial.out, 0, sizeof(float) * task.heads * headFloats);
  Softmax<Math> softmax(task, scratch);
  Side<Math>& values = walk.values();
  walk.run(softmax.work() + values.weighingWork(), [&](const Tile& tile, int head, Prefetcher& prefetcher) {
    typename Math::Floats decay[kMaxRowsPerHead / kQuad];
    softmax.update(tile, head, decay, prefetcher);
    values.weigh(decay, partial.out + head * headFloats, stride, prefetcher);
  });
  softmax.finish(partial);
  values.restore(partial.out, stride);
}

}  // namespace xqa::detail::cpu

// The attention kernel, for any instruction set's `Math` (see readers.h).
#pragma once

#include "cpu/kernel/side.h"
#include "cpu/kernel/softmax.h"

namespace xqa::detail::cpu {

template <typename Math>
void attend(const Problem& problem, const Task& task, int begin, int end, Scratch& scratch, const Partial& partial) {
  Tile tiles[2];
  tiles[0].locateTokens(problem, task, begin, end);
  fetchFirstTile(problem, task, tiles[0], scratch);

  const Cache& cache = problem.cache;
  const int stride = outStride(problem), headFloats = task.paddedRows() * stride;
  __builtin_memset(partial.out, 0, sizeof(float) * task.heads * headFloats);

  Side<Math> keys(cache.k, problem.dim, task, scratch, 0), values(cache.v, problem.valueDim, task, scratch, 1);
  const bool scoresValues = problem.qv.data != nullptr;
  keys.packQueries(queryStride(problem), 0);
  if (scoresValues) values.packQueries(queryStride(problem), padded(problem.dim));

  Softmax<Math> softmax(problem, task, scratch);
  const int work =
      keys.scoringWork() + (scoresValues ? values.scoringWork() : 0) + softmax.work() + values.weighingWork();
  constexpr int kLanesForL1 = ManyRows<Math>::kServesAll ? 0 : Math::kLanes;  // a matrix unit needs all of that cache

  for (int current = 0; tiles[current].count > 0; current ^= 1) {
    const Tile& tile = tiles[current];
    Tile& next = tiles[current ^ 1];
    next.locateTokens(problem, task, tile.first + tile.count, end);
    if (!tile.readsAny) continue;
    softmax.startTile(tile);

    for (int first = 0; first < task.heads; first += task.headsPerFetch) {
      const int after = first + task.headsPerFetch;
      const bool last = after == task.heads;
      Prefetcher prefetcher = prefetcherFor(problem, task, last ? next : tile, last ? 0 : after,
                                            task.headsPerFetch * work, kLanesForL1, scratch);
      for (int head = first; head < after; ++head) {
        typename Math::Floats decay[kMaxRowsPerHead / kQuad];
        keys.locate(tile, head);
        values.locate(tile, head);
        keys.score(problem.scale, false, prefetcher);
        if (scoresValues) values.score(problem.scale, true, prefetcher);
        softmax.update(tile, head, decay, prefetcher);
        values.weigh(decay, partial.out + head * headFloats, stride, prefetcher);
      }
    }
  }

  softmax.finish(partial);
  values.restore(partial.out, stride);
}

}  // namespace xqa::detail::cpu

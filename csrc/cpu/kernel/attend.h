// The attention kernel, for any instruction set's `Math` (see vector.h).
#pragma once

#include "cpu/kernel/products.h"
#include "cpu/kernel/softmax.h"

namespace xqa::detail::cpu {

template <typename Math>
void attend(const Problem& problem, const Task& task, int begin, int end, Scratch& scratch, const Partial& partial) {
  const int headFloats = task.paddedRows() * roundUp(problem.valueDim, kChannelStep);
  __builtin_memset(partial.out, 0, sizeof(float) * task.heads * headFloats);

  Products<Math> products(problem, task, scratch);
  Softmax<Math> softmax(problem, task, scratch);
  const int steps = task.headsPerFetch * (products.prefetchSteps(task.tileTokens) + softmax.prefetchSteps());
  PageWarmer pages(scratch, begin, end);
  Tile tiles[2];
  tiles[0].locateTokens(problem, task, begin, end);

  for (int current = 0; tiles[current].count > 0; current ^= 1) {
    const Tile& tile = tiles[current];
    Tile& next = tiles[current ^ 1];
    next.locateTokens(problem, task, tile.first + tile.count, end);
    if (next.count > 0) pages.cover(problem, task, next.first + next.count);
    softmax.startTile(tile);

    for (int first = 0; first < task.heads; first += task.headsPerFetch) {
      const int after = first + task.headsPerFetch;
      const bool last = after == task.heads;
      ChunkList chunks(scratch);
      listRanges(problem, task, last ? next : tile, last ? 0 : after, chunks);
      Prefetcher prefetcher = chunks.spreadOver(steps);
      for (int head = first; head < after; ++head) {
        typename Math::Floats decay[kMaxRowsPerHead / kQuad];
        products.score(tile, head, prefetcher);
        softmax.update(tile, head, decay, prefetcher);
        products.accumulate(tile, decay, partial.out + head * headFloats, prefetcher);
      }
    }
  }

  softmax.finish(partial);
  for (int index = 0; index < task.heads * headFloats; index += 2 * Math::kLanes) {
    Math::restoreOrder(partial.out + index);
  }
}

}  // namespace xqa::detail::cpu

#include "cpu/kernel/tile.h"

namespace xqa::detail::cpu {

void Tile::locateTokens(const Problem& problem, const Task& task, int begin, int end) {
  const Cache& cache = problem.cache;
  const TokenSet& set = task.tokens;
  const bool listed = listsTokens(problem);
  const int firstDraft = problem.draftMask.data != nullptr ? task.request.prefix() : task.request.length;
  first = begin;
  count = clamped(end - begin, 0, task.tileTokens);
  paddedCount = roundUp(count, kBlockTokens);
  runCount = 0;
  readsAny = false;
  const int firstPlace = set.place(first), places = set.place(first + count - 1) + 1 - firstPlace;
  allSeen = count == paddedCount && (listed || set.allSee(firstPlace, places));

  for (int index = 0; index < count; index += runs[runCount++].count) {
    const int token = set.tokenAt(problem, task.request, task.firstHead, set.place(first + index));
    Run& run = runs[runCount];
    if (token == kNoToken) {
      run = {kNoToken, 1, 0, 0};
      allSeen = false;
      continue;
    }
    readsAny = true;
    const Location location = locate(cache, task.request.index, token);
    run = {token, 1, static_cast<int>(location.row), location.slot};
    if (listed || cache.addressing == Addressing::kIndirect) continue;
    int runEnd = token < set.sinkEnd ? lesser(set.sinkEnd, firstDraft) : firstDraft;
    if (token < cache.sharedPrefix) runEnd = lesser(runEnd, cache.sharedPrefix);
    run.count = clamped(runEnd - token, 1, lesser(count - index, cache.slotsPerRow - location.slot));
  }
}

}  // namespace xqa::detail::cpu

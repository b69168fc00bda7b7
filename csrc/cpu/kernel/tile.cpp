#include "cpu/kernel/tile.h"

namespace xqa::detail::cpu {
namespace {

Cover coverOf(const Problem& problem, const Task& task, const MaskRows& mask, int first, int count) {
  const TokenSet& set = task.tokens;
  const bool listed = listsTokens(problem);
  // A token may be listed twice, and then its first rows must start its score afresh even if they do not see it.
  Cover cover{listed && givesScores(problem), false};
  for (int index = 0, run = 0; index < count && !cover.isMixed(); index += run) {
    const int place = set.place(first + index);
    const int token = listed ? set.tokenAt(problem, task.request, task.firstHead, place) : place;
    run = listed ? 1 : lesser(count - index, (place < set.sinkEnd ? set.sinkEnd : set.end) - place);
    if (token != kNoToken) mask.cover(token, run, cover);
  }
  return cover;
}

// How many tokens from this one on lie in successive slots.
int neighbours(const Cache& cache, int token, int slot) {
  if (cache.addressing == Addressing::kIndirect) return 1;
  const int inRow = cache.slotsPerRow - slot;
  return token < cache.sharedPrefix ? lesser(inRow, cache.sharedPrefix - token) : inRow;
}

}  // namespace

void Tile::locateTokens(const Problem& problem, const Task& task, const MaskRows& mask, int begin, int end) {
  const Cache& cache = problem.cache;
  const TokenSet& set = task.tokens;
  const bool listed = listsTokens(problem);
  const int firstDraft = problem.draftMask.data != nullptr ? task.request.prefix() : task.request.length;
  isMasked = false;
  for (first = begin;; first += count) {
    count = clamped(end - first, 0, task.tileTokens);
    if (count == 0 || !problem.mask.isPresent()) break;
    const Cover cover = coverOf(problem, task, mask, first, count);
    isMasked = cover.alters;
    if (cover.shows) break;
  }
  paddedCount = roundUp(count, kBlockTokens);
  runCount = 0;
  readsAny = false;
  const int firstPlace = set.place(first), places = set.place(first + count - 1) + 1 - firstPlace;
  firstToken = !listed && places == count ? firstPlace : kNoToken;
  allSeen = count == paddedCount && (listed || set.allSee(firstPlace, places));
  if (listed) return locateListed(problem, task);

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
    const int runEnd = token < set.sinkEnd ? lesser(set.sinkEnd, firstDraft) : firstDraft;
    const int most = lesser(count - index, neighbours(cache, token, location.slot));
    run = {token, clamped(runEnd - token, 1, most), static_cast<int>(location.row), location.slot};
  }
}

// Neighbours in the list and in the cache make one run, so that a list of whole blocks costs what dense tokens do.
void Tile::locateListed(const Problem& problem, const Task& task) {
  const Request request = task.request;
  const Sight sight = Sight::of(problem, request, task.tokens.query);
  const IndexArray list = problem.tokenLists.of(request.index, request.firstQuery + sight.query, task.firstHead);
  const TokenSet seen = TokenSet::of<kAnyOption & ~kLists>(problem, request, sight.query, sight.query);
  Run* next = runs;
  for (int place = first, end = first + count; place < end; place += next++->count) {
    const int token = list.load(place).saturated();
    if (token < 0 || !sight.sees(problem, request, token, positionOf(problem, request, token))) {
      *next = {kNoToken, 1, 0, 0};
      allSeen = false;
      continue;
    }
    readsAny = true;
    const auto [row, slot] = locate(problem.cache, request.index, token);
    const int visible = token < seen.commonBegin ? 1 : seen.commonEnd - token;
    const int most = lesser(lesser(end - place, visible), neighbours(problem.cache, token, slot));
    int length = 1;
    while (length < most && list.load(place + length).saturated() == token + length) ++length;
    *next = {token, length, static_cast<int>(row), slot};
  }
  runCount = static_cast<int>(next - runs);
}

}  // namespace xqa::detail::cpu

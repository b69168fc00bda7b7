// Which tokens a query sees, and which a unit of work therefore reads: padding, causality or a draft tree, the window
// and its sink tokens, chunks and lists. A token that is not read may hold NaN, and its table entry anything.
#pragma once

#include "common/request.h"

namespace xqa::detail {

// A token's position for windows, chunks, ALiBi and RoPE: its index, or for a draft the prefix plus its depth in the
// tree.
template <unsigned kEnabled = kAnyOption>
XQA_INLINE int positionOf(const Problem& problem, const Request& request, int token) {
  const int draft = token - request.prefix();
  if ((kEnabled & kDraftMask) == 0 || problem.draftMask.data == nullptr || draft <= 0 || token >= request.length)
    return token;
  int position = request.prefix();
  XQA_ROLLED
  for (int earlier = 0; earlier < draft; ++earlier) position += problem.draftMask.at(request.index, draft, earlier);
  return position;
}

// What one query sees.
struct Sight {
  int query, position;
  Chunk chunk;

  template <unsigned kEnabled = kAnyOption>
  XQA_INLINE static Sight of(const Problem& problem, const Request& request, int query) {
    const int position = positionOf<kEnabled>(problem, request, request.prefix() + query);
    return {query, position, chunkAround<kEnabled>(problem, request, position)};
  }

  // `at` is the token's position.
  template <unsigned kEnabled = kAnyOption>
  XQA_INLINE bool sees(const Problem& problem, const Request& request, int token, int at) const {
    if (token < request.start || token >= request.length) return false;
    if (position - at >= problem.window && token >= request.start + problem.sinkTokens) return false;
    if ((kEnabled & kChunks) != 0 && (at < chunk.begin || at >= chunk.end)) return false;
    const int draft = token - request.prefix();
    if ((kEnabled & kDraftMask) != 0 && problem.draftMask.data != nullptr && draft >= 0) {
      return problem.draftMask.at(request.index, query, draft);
    }
    return draft <= query + problem.lookahead;
  }
};

// Each query has its own list, so a unit of work then holds the rows of one query alone.
template <unsigned kEnabled = kAnyOption>
XQA_INLINE bool listsTokens(const Problem& problem) {
  return (kEnabled & kLists) != 0 && problem.tokenLists.present;
}

constexpr int kNoToken = -1;

// The tokens that a run of a request's queries reads, as the places [sinkBegin, sinkEnd) and, after them,
// [begin, end). A place is a token's index, or with lists an entry of the list.
struct TokenSet {
  int sinkBegin, sinkEnd;
  int begin, end;
  int commonBegin, commonEnd;  // all of the queries see these, so they need no mask; may be inverted if none
  int query;                   // with lists: whose

  template <unsigned kEnabled = kAnyOption>
  XQA_INLINE static TokenSet of(const Problem& problem, const Request& request, int firstQuery, int lastQuery) {
    if (listsTokens<kEnabled>(problem)) {
      return {0, 0, 0, request.length > request.start ? problem.tokenLists.length : 0, 0, 0, firstQuery};
    }
    // In a tree any draft may be a root, and may see a later one.
    const bool tree = (kEnabled & kDraftMask) != 0 && problem.draftMask.data != nullptr;
    const int lowest = request.prefix() + (tree ? 0 : firstQuery), highest = request.prefix() + lastQuery;
    if ((kEnabled & (kIrregular | kChunks)) == 0) {
      return {0, 0, 0, greater(tree ? request.length : highest + 1, 0), 0, tree ? lowest : lowest + 1, 0};
    }
    const Chunk low = chunkAround<kEnabled>(problem, request, lowest),
                high = chunkAround<kEnabled>(problem, request, highest);

    TokenSet set{};
    const auto endFor = [&](int position, Chunk chunk) {
      return lesser(position + 1 + problem.lookahead, lesser(request.length, chunk.end));
    };
    set.end = greater(request.start, tree ? request.length : endFor(highest, high));
    set.sinkBegin = clamped(low.begin, request.start, set.end);
    set.begin = clamped(lowest - problem.window + 1, set.sinkBegin, set.end);
    set.sinkEnd = clamped(request.start + problem.sinkTokens, set.sinkBegin, set.begin);
    set.commonBegin = greater(greater(request.start, high.begin), highest - problem.window + 1);
    set.commonEnd = tree ? lowest : endFor(lowest, low);
    return set;
  }

  // No unit of a call has more places than this, whatever the lengths turn out to be.
  XQA_INLINE static int most(const Problem& problem) {
    if (listsTokens(problem)) return problem.tokenLists.length;
    Int64 most = problem.seesLaterTokens ? kMaxTokens : Int64{problem.window} + problem.maxQLen + problem.sinkTokens;
    if (problem.chunk > 0)
      most = lesser(most, Int64{problem.chunk} * (problem.seesLaterTokens ? 2 : 1) + problem.maxQLen);
    return static_cast<int>(lesser<Int64>(most, problem.cache.capacity));
  }

  // The part that lies in [first, last), as for the shared prefix or for what follows it. Not for lists.
  XQA_INLINE TokenSet within(int first, int last) const {
    const auto cut = [=](int place) { return clamped(place, first, last); };
    return {cut(sinkBegin), cut(sinkEnd), cut(begin), cut(end), cut(commonBegin), cut(commonEnd), query};
  }

  XQA_INLINE int size() const { return sinkEnd - sinkBegin + end - begin; }
  // Numbers the places from 0 to size() - 1.
  XQA_INLINE int place(int number) const {
    return number < sinkEnd - sinkBegin ? sinkBegin + number : begin + number - (sinkEnd - sinkBegin);
  }
  XQA_INLINE bool contains(int place) const {
    return (place >= begin && place < end) || (place >= sinkBegin && place < sinkEnd);
  }
  // If so, these places are tokens, and are all read.
  XQA_INLINE bool allSee(int first, int count) const { return first >= commonBegin && first + count <= commonEnd; }

  // The token to read at any place, or kNoToken. With lists the query sees every token that this gives.
  template <unsigned kEnabled = kAnyOption>
  XQA_INLINE int tokenAt(const Problem& problem, const Request& request, int kvHead, int place) const {
    if (listsTokens<kEnabled>(problem))
      return tokenOf<kEnabled>(problem, request, entryAt(problem, request, kvHead, place));
    return contains(place) && anyQuerySees<kEnabled>(problem, request, place) ? place : kNoToken;
  }

  // Its two steps with lists, for a caller that loads ahead.
  XQA_INLINE StoredIndex entryAt(const Problem& problem, const Request& request, int kvHead, int place) const {
    if (!contains(place)) return {kNoToken, 0, false};
    return problem.tokenLists.of(request.index, request.firstQuery + query, kvHead).load(place);
  }

  template <unsigned kEnabled = kAnyOption>
  XQA_INLINE int tokenOf(const Problem& problem, const Request& request, StoredIndex entry) const {
    const int token = entry.saturated();
    if (token < 0 || token >= request.length) return kNoToken;
    const int at = positionOf<kEnabled>(problem, request, token);
    return Sight::of<kEnabled>(problem, request, query).template sees<kEnabled>(problem, request, token, at) ? token
                                                                                                             : kNoToken;
  }

 private:
  // Within a set, only a draft can be seen by no query.
  template <unsigned kEnabled>
  XQA_INLINE static bool anyQuerySees(const Problem& problem, const Request& request, int token) {
    const int draft = token - request.prefix();
    if ((kEnabled & kDraftMask) == 0 || problem.draftMask.data == nullptr || draft < 0) return true;
    if (problem.draftMask.at(request.index, draft, draft)) return true;

    const int at = positionOf(problem, request, token);
    XQA_ROLLED
    for (int query = 0; query < request.qLen; ++query) {
      if (!problem.draftMask.at(request.index, query, draft)) continue;
      if (Sight::of<kEnabled>(problem, request, query).template sees<kEnabled>(problem, request, token, at))
        return true;
    }
    return false;
  }
};

// The row of the RoPE tables for a new token. One from `ropePositions` may lie outside them; any other is negative
// only for a query that has no token, which is left unturned.
XQA_INLINE Int64 ropeRowOf(const Problem& problem, const Request& request, int query) {
  if (problem.ropePositions.data == nullptr) return positionOf(problem, request, request.prefix() + query);
  return problem.ropePositions.at(request.index, request.firstQuery + query);
}

}  // namespace xqa::detail

// Which tokens a query sees: padding, causality or a draft tree, the window and its sink tokens.
// `kDrafts = false` promises that there is no draft mask, and compiles its code out.
#pragma once

#include "common/request.h"

namespace xqa::detail {

// A token's position for windows, ALiBi and RoPE: its index, or for a draft the prefix plus its depth in the tree.
template <bool kDrafts = true>
XQA_INLINE int positionOf(const Problem& problem, const Request& request, int token) {
  const int draft = token - request.prefix();
  if (!kDrafts || problem.draftMask.data == nullptr || draft <= 0 || token >= request.length) return token;
  int position = request.prefix();
  XQA_ROLLED
  for (int earlier = 0; earlier < draft; ++earlier) position += problem.draftMask.at(request.index, draft, earlier);
  return position;
}

// `distance` is the query's position minus the token's.
template <bool kDrafts = true>
XQA_INLINE bool sees(const Problem& problem, const Request& request, int query, int token, int distance) {
  if (token < request.start || token >= request.length) return false;
  if (distance >= problem.window && token >= request.start + problem.sinkTokens) return false;
  const int draft = token - request.prefix();
  if (kDrafts && problem.draftMask.data != nullptr && draft >= 0) {
    return problem.draftMask.at(request.index, query, draft);
  }
  return draft <= query;
}

// The tokens that a run of a request's queries can reach: [sinkBegin, sinkEnd) and, after them, [begin, end).
struct Reach {
  int sinkBegin, sinkEnd;
  int begin, end;
  int commonBegin, commonEnd;  // all of the queries see these, so they need no mask; may be inverted if none

  XQA_INLINE bool contains(int token) const {
    return (token >= begin && token < end) || (token >= sinkBegin && token < sinkEnd);
  }
  XQA_INLINE bool allSee(int first, int count) const { return first >= commonBegin && first + count <= commonEnd; }
};

template <bool kDrafts = true>
XQA_INLINE Reach reachOf(const Problem& problem, const Request& request, int firstQuery, int lastQuery) {
  // In a tree any draft may be a root, and may see a later one.
  const bool tree = kDrafts && problem.draftMask.data != nullptr;
  const int lowest = request.prefix() + (tree ? 0 : firstQuery);
  const int highest = request.prefix() + lastQuery;

  Reach reach{};
  reach.end = greater(request.start, tree ? request.length : highest + 1);
  reach.begin = clamped(lowest - problem.window + 1, request.start, reach.end);
  reach.sinkBegin = request.start;
  reach.sinkEnd = lesser(request.start + problem.sinkTokens, reach.begin);
  reach.commonBegin = greater(request.start, highest - problem.window + 1);
  reach.commonEnd = tree ? lowest : lowest + 1;
  return reach;
}

// Whether a token must be read. One that need not may hold NaN, and its table entry may hold anything.
template <bool kDrafts = true>
XQA_INLINE bool isNeeded(const Problem& problem, const Request& request, const Reach& reach, int token) {
  if (!reach.contains(token)) return false;
  const int draft = token - request.prefix();
  if (!kDrafts || problem.draftMask.data == nullptr || draft < 0) return true;
  if (problem.draftMask.at(request.index, draft, draft)) return true;

  const int position = positionOf(problem, request, token);
  XQA_ROLLED
  for (int query = 0; query < request.qLen; ++query) {
    if (!problem.draftMask.at(request.index, query, draft)) continue;
    const int distance = positionOf(problem, request, request.prefix() + query) - position;
    if (sees(problem, request, query, token, distance)) return true;
  }
  return false;
}

}  // namespace xqa::detail

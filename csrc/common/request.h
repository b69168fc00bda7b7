// One request's lengths, checked, and where its tokens are stored.
#pragma once

#include "common/problem.h"

namespace xqa::detail {

// What is wrong with a request's lengths. The CPU raises it; a GPU gives the request NaN.
enum class Fault : int {
  kNone,
  kQueryRange,     // cu_seqlens_q does not start at 0, decreases, or passes the end of the tokens
  kQueryTooLong,   // more new tokens than max_q_len
  kLength,         // seq_lens is negative or past the cache's capacity
  kStart,          // seq_starts is negative
  kPastRopeTable,  // seq_lens is past the rotary tables
  kOverwritten,    // the cyclic buffer no longer holds a token that this call needs
  kInsidePrefix,   // it ends inside the shared prefix, or has new tokens there
};

// Options that a kernel may be compiled without. Code that takes `kMay` trusts that the call has no others.
enum Option : unsigned { kDraftMask = 1, kChunks = 2, kLists = 4, kSharedPrefix = 8, kAnyOption = ~0U };

struct Request {
  int index;
  int firstQuery;  // the TokenTensor index of its first new token
  int qLen;
  int start, length;  // its tokens are [start, length); none if there is a fault
  Fault fault;

  // Tokens before this call's. Negative in a padded request, whose leading queries then have no token.
  XQA_INLINE int prefix() const { return length - qLen; }
};

// Positions [begin, end). A query sees no token outside its own.
struct Chunk {
  int begin, end;
};

template <unsigned kMay = kAnyOption>
XQA_INLINE Chunk chunkAround(const Problem& problem, const Request& request, int position) {
  if ((kMay & kChunks) == 0 || problem.chunk == 0) return {-kMaxTokens, kMaxTokens};
  const int remainder = (position - request.start) % problem.chunk;
  const int begin = position - (remainder < 0 ? remainder + problem.chunk : remainder);
  return {begin, begin + problem.chunk};
}

template <unsigned kMay>
XQA_INLINE bool needsOverwrittenToken(const Problem& problem, const Request& request) {
  const Cache& cache = problem.cache;
  if (request.length <= cache.capacity) return false;
  const int firstKept = request.length - (cache.capacity - cache.cyclicFrom);
  if (problem.appends && request.prefix() < firstKept) return true;
  if (!problem.attends || request.qLen == 0 || request.start >= firstKept) return false;
  const int chunkBegin = chunkAround<kMay>(problem, request, request.prefix()).begin;
  if (chunkBegin >= firstKept) return false;
  const int sinkEnd = request.start + problem.sinkTokens;
  const bool sinksLost = problem.sinkTokens > 0 && sinkEnd > greater(cache.cyclicFrom, chunkBegin);
  return sinksLost || request.prefix() - problem.window + 1 < firstKept;
}

// A request that only pads the batch is exempt, and queries that are not tokens may number what they like.
XQA_INLINE bool reachesIntoSharedPrefix(const Problem& problem, const Request& request) {
  if (problem.cache.sharedPrefix == 0 || request.length == 0 || request.qLen == 0) return false;
  const bool queriesAreTokens = problem.appends || !problem.seesLaterTokens;
  return (queriesAreTokens ? request.prefix() : request.length) < problem.cache.sharedPrefix;
}

// Where a packed request's tokens begin; for `batch`, where the last one's end. An entry below the one before it does
// not take back that request's tokens, and a last such entry leaves none to pass for padding.
XQA_INLINE int queryBoundary(const Problem& problem, int index) {
  if (index == 0) return 0;
  const Int64 entry = problem.cuSeqlensQ.at(index), previous = problem.cuSeqlensQ.at(index - 1);
  if (entry < previous && index == problem.batch) return problem.tokens;
  return static_cast<int>(clamped<Int64>(greater(entry, previous), 0, problem.tokens));
}

// Whatever the index tensors hold, the result's queries and tokens lie inside their tensors.
template <unsigned kMay = kAnyOption>
XQA_INLINE Request loadRequest(const Problem& problem, int index) {
  Request request{index, 0, problem.maxQLen, 0, 0, Fault::kNone};
  const Int64 length = problem.seqLens.data != nullptr ? problem.seqLens.at(index) : 0;
  const Int64 start = problem.seqStarts.data != nullptr ? problem.seqStarts.at(index) : 0;

  if (problem.cuSeqlensQ.data != nullptr) {
    const Int64 begin = problem.cuSeqlensQ.at(index), end = problem.cuSeqlensQ.at(index + 1);
    request.firstQuery = queryBoundary(problem, index);
    request.qLen = greater(queryBoundary(problem, index + 1) - request.firstQuery, 0);
    if (request.qLen > problem.maxQLen) request.fault = Fault::kQueryTooLong;
    if (begin != request.firstQuery || end != request.firstQuery + request.qLen) request.fault = Fault::kQueryRange;
  }
  if (start < 0) request.fault = Fault::kStart;
  const bool turnsByPosition = problem.rope.pairs > 0 && problem.ropePositions.data == nullptr;
  if (turnsByPosition && request.qLen > 0 && length > problem.rope.positions) request.fault = Fault::kPastRopeTable;
  if (length < 0 || length > (problem.cache.cyclicFrom < 0 ? problem.cache.capacity : kMaxTokens)) {
    request.fault = Fault::kLength;
  }
  if (request.fault != Fault::kNone) return request;

  request.length = static_cast<int>(length);
  request.start = static_cast<int>(lesser(start, length));
  if (needsOverwrittenToken<kMay>(problem, request)) request.fault = Fault::kOverwritten;
  if ((kMay & kSharedPrefix) != 0 && reachesIntoSharedPrefix(problem, request)) request.fault = Fault::kInsidePrefix;
  if (request.fault != Fault::kNone) request.start = request.length = 0;
  return request;
}

// Packed tokens from this one on belong to no request. They get zeros, and an lse of -inf.
XQA_INLINE int firstPaddingToken(const Problem& problem) {
  return problem.cuSeqlensQ.data == nullptr ? problem.tokens : queryBoundary(problem, problem.batch);
}

struct Location {
  Int64 row;  // straight from the caller's table: check `isInside` before use
  int slot;

  XQA_INLINE bool isInside(const Cache& cache) const { return row >= 0 && row < cache.rows; }
};

XQA_INLINE int wrapAround(const Cache& cache, int token) {
  if (token < cache.capacity) return token;
  return cache.cyclicFrom + (token - cache.cyclicFrom) % (cache.capacity - cache.cyclicFrom);
}

// Where to read a token that is below its request's length. The next token lies in the next slot, unless this one
// ends its row or the shared prefix, or the cache has an indirection.
template <unsigned kMay = kAnyOption>
XQA_INLINE Location locate(const Cache& cache, int request, int token) {
  if ((kMay & kSharedPrefix) != 0 && token < cache.sharedPrefix) request = 0;
  if (cache.addressing == Addressing::kPaged) {
    return {cache.table.at(request, token / cache.slotsPerRow), token % cache.slotsPerRow};
  }
  const int slot = wrapAround(cache, token);
  return {cache.addressing == Addressing::kIndirect ? cache.table.at(request, slot) : request, slot};
}

// Where to append a request's new token. A beam writes to its own row. The row is -1 for a token to skip.
XQA_INLINE Location locateNew(const Problem& problem, const Request& request, int query) {
  const Cache& cache = problem.cache;
  if (problem.slots.data != nullptr) {
    const Int64 flat = problem.slots.at(request.index, request.firstQuery + query);
    if (flat < 0 || cache.slotsPerRow == 0) return {-1, 0};
    return {flat / cache.slotsPerRow, static_cast<int>(flat % cache.slotsPerRow)};
  }
  const int token = request.prefix() + query;
  if (token < 0) return {-1, 0};
  if (cache.addressing == Addressing::kPaged) return locate(cache, request.index, token);
  return {request.index, wrapAround(cache, token)};
}

}  // namespace xqa::detail

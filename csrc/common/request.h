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
  kNoPrefix,       // request 0, which holds the shared prefix, is shorter than it
  kPastMask,       // seq_lens is past the mask
};

// Options that a kernel may be compiled without. Code that takes `kEnabled` trusts that the call has no others.
enum Option : unsigned {
  kDraftMask = 1,
  kChunks = 2,
  kLists = 4,
  kSharedPrefix = 8,
  kIrregular = 16,  // see isIrregular
  kAnyOption = ~0U,
};

XQA_INLINE int ropeLimit(const Problem& problem) {
  return problem.rope.pairs > 0 && problem.ropePositions.data == nullptr ? problem.rope.positions : kMaxTokens;
}

XQA_INLINE bool isIrregular(const Problem& problem) {
  return problem.cuSeqlensQ.data != nullptr || problem.seqStarts.data != nullptr || problem.window < kMaxTokens ||
         problem.seesLaterTokens || problem.cache.cyclicFrom >= 0 || problem.cache.sharedPrefix > 0 ||
         problem.mask.length < problem.cache.capacity || ropeLimit(problem) < problem.cache.capacity ||
         problem.seqLens.data == nullptr || problem.seqLens.isInt64 ||
         (problem.batch > 1 && problem.seqLens.stride != sizeof(int));
}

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

template <unsigned kEnabled = kAnyOption>
XQA_INLINE Chunk chunkAround(const Problem& problem, const Request& request, int position) {
  if ((kEnabled & kChunks) == 0 || problem.chunk == 0) return {-kMaxTokens, kMaxTokens};
  const int remainder = (position - request.start) % problem.chunk;
  const int begin = position - (remainder < 0 ? remainder + problem.chunk : remainder);
  return {begin, begin + problem.chunk};
}

template <unsigned kEnabled>
XQA_INLINE bool needsOverwrittenToken(const Problem& problem, const Request& request) {
  const Cache& cache = problem.cache;
  if (request.length <= cache.capacity) return false;
  const int firstKept = request.length - (cache.capacity - cache.cyclicFrom);
  if (problem.appends && request.prefix() < firstKept) return true;
  if (!problem.attends || request.qLen == 0 || request.start >= firstKept) return false;
  const int chunkBegin = chunkAround<kEnabled>(problem, request, request.prefix()).begin;
  if (chunkBegin >= firstKept) return false;
  const int sinkEnd = request.start + problem.sinkTokens;
  const bool sinksLost = problem.sinkTokens > 0 && sinkEnd > greater(cache.cyclicFrom, chunkBegin);
  return sinksLost || request.prefix() - problem.window + 1 < firstKept;
}

// A request that only pads the batch is exempt, and queries that are not tokens may number what they like.
XQA_INLINE Fault sharedPrefixFault(const Problem& problem, const Request& request) {
  const int shared = problem.cache.sharedPrefix;
  if (shared == 0 || request.length == 0 || request.qLen == 0) return Fault::kNone;
  const bool queriesAreTokens = problem.appends || !problem.seesLaterTokens;
  if ((queriesAreTokens ? request.prefix() : request.length) < shared) return Fault::kInsidePrefix;
  return problem.seqLens.load(0).saturated() < shared ? Fault::kNoPrefix : Fault::kNone;
}

// Where a packed request's tokens begin; for `batch`, where the last one's end. An entry below the one before it does
// not take back that request's tokens, and a last such entry leaves none to pass for padding.
XQA_INLINE int queryBoundary(const Problem& problem, int index, int entry, int previous) {
  const int boundary = entry < previous && index == problem.batch ? problem.tokens : greater(entry, previous);
  return index == 0 ? 0 : clamped(boundary, 0, problem.tokens);
}

XQA_INLINE int queryBoundary(const Problem& problem, int index) {
  const StoredIndex entry = problem.cuSeqlensQ.load(index), previous = problem.cuSeqlensQ.load(greater(index - 1, 0));
  return queryBoundary(problem, index, entry.saturated(), previous.saturated());
}

// What the index tensors hold for one request. Loading is apart from checking, so that several can be in flight.
struct StoredRequest {
  enum Field : int { kLength, kStart, kEarlierQuery, kFirstQuery, kEndQuery, kFields };
  StoredIndex fields[kFields];

  template <unsigned kEnabled>
  XQA_INLINE static StoredRequest load(const Problem& problem, int index) {
    StoredRequest stored{};
    if ((kEnabled & kIrregular) == 0) {
      stored.fields[kLength].low = reinterpret_cast<const int*>(problem.seqLens.data)[index];
      return stored;
    }
    stored.fields[kLength] = problem.seqLens.loadIfAny(index);
    stored.fields[kStart] = problem.seqStarts.loadIfAny(index);
    if (problem.cuSeqlensQ.data == nullptr) return stored;
    stored.fields[kEarlierQuery] = problem.cuSeqlensQ.load(greater(index - 1, 0));
    stored.fields[kFirstQuery] = problem.cuSeqlensQ.load(index);
    stored.fields[kEndQuery] = problem.cuSeqlensQ.load(index + 1);
    return stored;
  }

  XQA_INLINE int at(Field field) const { return fields[field].saturated(); }
};

XQA_INLINE void checkPackedQueries(const Problem& problem, const StoredRequest& stored, Request& request) {
  const int index = request.index, begin = stored.at(stored.kFirstQuery), end = stored.at(stored.kEndQuery);
  request.firstQuery = queryBoundary(problem, index, begin, stored.at(stored.kEarlierQuery));
  request.qLen = greater(queryBoundary(problem, index + 1, end, begin) - request.firstQuery, 0);
  if (request.qLen > problem.maxQLen) request.fault = Fault::kQueryTooLong;
  if (begin != request.firstQuery || end != request.firstQuery + request.qLen) request.fault = Fault::kQueryRange;
}

// Whatever the index tensors hold, the result's queries and tokens lie inside their tensors.
template <unsigned kEnabled>
XQA_INLINE Request checkedRequest(const Problem& problem, int index, const StoredRequest& stored) {
  constexpr bool kAny = (kEnabled & kIrregular) != 0;
  const Cache& cache = problem.cache;
  Request request{index, 0, problem.maxQLen, stored.at(stored.kStart), stored.at(stored.kLength), Fault::kNone};
  if (kAny && problem.cuSeqlensQ.data != nullptr) checkPackedQueries(problem, stored, request);

  if (request.start < 0) request.fault = Fault::kStart;
  if (kAny && request.qLen > 0 && request.length > ropeLimit(problem)) request.fault = Fault::kPastRopeTable;
  if (kAny && request.qLen > 0 && request.length > problem.mask.length) request.fault = Fault::kPastMask;
  const unsigned longest = kAny && cache.cyclicFrom >= 0 ? kMaxTokens : cache.capacity;
  if (static_cast<unsigned>(request.length) > longest) request.fault = Fault::kLength;
  if (kAny && request.fault == Fault::kNone) {
    request.fault = sharedPrefixFault(problem, request);
    if (needsOverwrittenToken<kEnabled>(problem, request)) request.fault = Fault::kOverwritten;
  }
  if (request.fault != Fault::kNone) request.start = request.length = 0;
  if (kAny) request.start = lesser(request.start, request.length);
  return request;
}

template <unsigned kEnabled = kAnyOption>
XQA_INLINE Request loadRequest(const Problem& problem, int index) {
  return checkedRequest<kEnabled>(problem, index, StoredRequest::load<kEnabled>(problem, index));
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

// A block array's tokens fill one row after another, and a cyclic buffer's one ring after another.
struct Wrapped {
  unsigned laps;
  int slot;
};

XQA_INLINE Wrapped wrapped(const Cache& cache, int token) {
  const unsigned laps = cache.lap.into(greater(token - greater(cache.cyclicFrom, 0), 0));
  return {laps, static_cast<int>(token - laps * cache.lap.value)};
}

// The entry of the request's table that holds a token's row.
XQA_INLINE int columnOf(const Cache& cache, Wrapped place) {
  return cache.addressing == Addressing::kPaged ? static_cast<int>(place.laps) : place.slot;
}

// Where to read a token that is below its request's length. The next token lies in the next slot, unless this one
// ends its row or the shared prefix, or the cache has an indirection.
template <unsigned kEnabled = kAnyOption>
XQA_INLINE Location locate(const Cache& cache, int request, int token) {
  if ((kEnabled & kSharedPrefix) != 0 && token < cache.sharedPrefix) request = 0;
  const Wrapped place = wrapped(cache, token);
  if (cache.addressing == Addressing::kLinear) return {request, place.slot};
  return {cache.table.load(request, columnOf(cache, place)).saturated(), place.slot};
}

// Whether the caller means a new token not to be stored: its slot is -1, or it is a query that only pads.
XQA_INLINE bool isSkipped(const Problem& problem, const Request& request, int query) {
  if (problem.slots.data == nullptr) return request.prefix() + query < 0;
  return problem.slots.at(request.index, request.firstQuery + query) == -1;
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
  const Wrapped place = wrapped(cache, token);
  const bool paged = cache.addressing == Addressing::kPaged;
  return {paged ? cache.table.load(request.index, place.laps).saturated() : request.index, place.slot};
}

}  // namespace xqa::detail

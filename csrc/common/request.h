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
};

struct Request {
  int index;
  int firstQuery;  // the TokenTensor index of its first new token
  int qLen;
  int start, length;  // its tokens are [start, length); none if there is a fault
  Fault fault;

  // Tokens before this call's. Negative in a padded request, whose leading queries then have no token.
  XQA_INLINE int prefix() const { return length - qLen; }
};

XQA_INLINE bool needsOverwrittenToken(const Problem& problem, const Request& request) {
  const Cache& cache = problem.cache;
  if (request.length <= cache.capacity) return false;
  const int firstKept = request.length - (cache.capacity - cache.cyclicFrom);
  if (problem.appends && request.prefix() < firstKept) return true;
  if (!problem.attends || request.qLen == 0 || request.start >= firstKept) return false;
  const bool sinksLost = problem.sinkTokens > 0 && request.start + problem.sinkTokens > cache.cyclicFrom;
  return sinksLost || request.prefix() - problem.window + 1 < firstKept;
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
  if (problem.rope.pairs > 0 && request.qLen > 0 && length > problem.rope.positions) {
    request.fault = Fault::kPastRopeTable;
  }
  if (length < 0 || length > (problem.cache.cyclicFrom < 0 ? problem.cache.capacity : kMaxTokens)) {
    request.fault = Fault::kLength;
  }
  if (request.fault != Fault::kNone) return request;

  request.length = static_cast<int>(length);
  request.start = static_cast<int>(lesser(start, length));
  if (needsOverwrittenToken(problem, request)) {
    request.fault = Fault::kOverwritten;
    request.start = request.length = 0;
  }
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

// Where to read a token that is below its request's length.
XQA_INLINE Location locate(const Cache& cache, int request, int token) {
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

// The checks that read lengths, block ids and slots.
#include <utility>

#include "call/arguments.h"
#include "call/call.h"
#include "common/tokens.h"

namespace xqa::detail {
namespace {

void checkLengths(const Problem& problem, const Request& request) {
  const Cache& cache = problem.cache;
  const int index = request.index;
  switch (request.fault) {
    case Fault::kNone:
      return;
    case Fault::kQueryRange:
      refuse("cu_seqlens_q must start at 0, never decrease and stay within the ", problem.tokens,
             " tokens, but entries ", index, " and ", index + 1, " are ", problem.cuSeqlensQ.at(index), " and ",
             problem.cuSeqlensQ.at(index + 1));
    case Fault::kQueryTooLong:
      refuse(problem.draftMask.data != nullptr ? "max_q_len, or the side of draft_mask," : "max_q_len", " is ",
             problem.maxQLen, ", but cu_seqlens_q gives request ", index, " ", request.qLen, " tokens");
    case Fault::kLength:
      refuse("seq_lens[", index, "] is ", problem.seqLens.at(index), ", but must be from 0 to the cache's capacity, ",
             cache.cyclicFrom < 0 ? cache.capacity : kMaxTokens);
    case Fault::kStart:
      refuse("seq_starts[", index, "] is ", problem.seqStarts.at(index), ", but must not be negative");
    case Fault::kPastRopeTable:
      refuse("seq_lens[", index, "] is ", problem.seqLens.at(index), ", past the ", problem.rope.positions,
             " positions of the rope tables");
    case Fault::kOverwritten:
      refuse("seq_lens[", index, "] is ", problem.seqLens.at(index), ", so the cyclic buffer of ", cache.capacity,
             " slots has overwritten a token that this call needs: window (or chunk) + q_len - 1 must fit in the slots "
             "from "
             "cyclic_from (",
             cache.cyclicFrom, ") on, and seq_starts + sink_tokens before it");
    case Fault::kInsidePrefix:
      refuse("seq_lens[", index, "] is ", problem.seqLens.at(index), ", but shared_prefix is ", cache.sharedPrefix,
             ", and the prefix must lie before each request's new tokens");
    case Fault::kNoPrefix:
      refuse("shared_prefix is ", cache.sharedPrefix, ", but request 0, from which it is read, has only ",
             problem.seqLens.at(0), " tokens");
    case Fault::kPastMask:
      refuse("seq_lens[", index, "] is ", problem.seqLens.at(index), ", but mask has entries for only ",
             problem.mask.length, " tokens");
  }
}

[[noreturn]] void refuseEntry(const Cache& cache, int request, int token) {
  if (token < cache.sharedPrefix) request = 0;
  const bool paged = cache.addressing == Addressing::kPaged;
  const int column = columnOf(cache, wrapped(cache, token));
  refuse(paged ? "block_table[" : "cache_indirection[", request, ", ", column, "] is ", cache.table.at(request, column),
         ", but the cache has ", cache.rows, paged ? " blocks" : " rows");
}

// Visits each table entry once, and a single token only behind an entry that is out of range.
void checkRange(const Problem& problem, const Request& request, const TokenSet& set, int owner, int begin, int end) {
  const Cache& cache = problem.cache;
  const bool paged = cache.addressing == Addressing::kPaged;
  if (begin >= end) return;
  const int tokensPerEntry = paged ? cache.slotsPerRow : 1;
  for (int entry = begin / tokensPerEntry, first = entry * tokensPerEntry; first < end;
       ++entry, first += tokensPerEntry) {
    const Location location{cache.table.at(owner, paged ? entry : wrapped(cache, entry).slot), 0};
    if (location.isInside(cache)) continue;
    for (int token = greater(first, begin); token < lesser(first + tokensPerEntry, end); ++token) {
      if (set.tokenAt(problem, request, 0, token) != kNoToken) refuseEntry(cache, request.index, token);
    }
  }
}

void checkRanges(const Problem& problem, const Request& request) {
  const TokenSet set = TokenSet::of(problem, request, 0, request.qLen - 1);
  const int prefix = problem.cache.sharedPrefix;
  for (const auto& [begin, end] : {std::pair{set.sinkBegin, set.sinkEnd}, std::pair{set.begin, set.end}}) {
    checkRange(problem, request, set, 0, begin, lesser(end, prefix));
    checkRange(problem, request, set, request.index, greater(begin, prefix), end);
  }
}

// Asks whether a query sees a listed token only if that token's table entry is out of range.
void checkLists(const Problem& problem, const Request& request) {
  const TokenLists& lists = problem.tokenLists;
  for (int query = 0; query < request.qLen; ++query) {
    const TokenSet set = TokenSet::of(problem, request, query, query);
    for (int head = 0; head < (lists.headStride != 0 ? problem.kvHeads : 1); ++head) {
      const IndexArray list = lists.of(request.index, request.firstQuery + query, head);
      for (int place = set.begin; place < set.end; ++place) {
        const Int64 entry = list.at(place);
        if (entry < 0 || entry >= request.length) continue;
        const int token = static_cast<int>(entry);
        if (locate(problem.cache, request.index, token).isInside(problem.cache)) continue;
        if (set.tokenAt(problem, request, head, place) != kNoToken) refuseEntry(problem.cache, request.index, token);
      }
    }
  }
}

void checkRopePosition(const Problem& problem, const Request& request, int query) {
  const Int64 row = ropeRowOf(problem, request, query);
  if (row >= 0 && row < problem.rope.positions) return;
  refuse("rope_positions holds ", row, ", but the rope tables have ", problem.rope.positions, " positions");
}

void checkWrites(const Problem& problem, const Request& request) {
  const Cache& cache = problem.cache;
  for (int query = 0; query < request.qLen; ++query) {
    if (locateNew(problem, request, query).isInside(cache)) {
      if (problem.ropePositions.data != nullptr) checkRopePosition(problem, request, query);
      continue;
    }
    if (problem.slots.data != nullptr) {
      const Int64 slot = problem.slots.at(request.index, request.firstQuery + query);
      if (slot == -1) continue;
      refuse("slots holds ", slot, ", which is neither -1 nor one of the cache's ",
             Int64{cache.rows} * cache.slotsPerRow, " slots");
    }
    if (request.prefix() + query >= 0) refuseEntry(cache, request.index, request.prefix() + query);
  }
}

}  // namespace

void checkIndices(const Problem& problem) {
  for (int index = 0; index < problem.batch; ++index) {
    const Request request = loadRequest(problem, index);
    checkLengths(problem, request);
    if (problem.appends) checkWrites(problem, request);
    if (!problem.attends || request.qLen == 0 || problem.cache.addressing == Addressing::kLinear) continue;
    listsTokens(problem) ? checkLists(problem, request) : checkRanges(problem, request);
  }
}

}  // namespace xqa::detail

// The checks that read lengths, block ids and slots.
#include <algorithm>
#include <tuple>
#include <utility>
#include <vector>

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

// A beam appends to its own row, so that is where its table must find a new token.
void checkOwnRow(const Problem& problem, const Request& request, int token) {
  const Cache& cache = problem.cache;
  if (!problem.appends || cache.addressing != Addressing::kIndirect || token < request.prefix()) return;
  const Location found = locate(cache, request.index, token);
  if (found.row == request.index) return;
  refuse("cache_indirection[", request.index, ", ", found.slot, "] is ", found.row,
         ", but that slot is of a new token, which is appended to the beam's own row");
}

void checkRanges(const Problem& problem, const Request& request) {
  const TokenSet set = TokenSet::of(problem, request, 0, request.qLen - 1);
  const int prefix = problem.cache.sharedPrefix;
  for (const auto& [begin, end] : {std::pair{set.sinkBegin, set.sinkEnd}, std::pair{set.begin, set.end}}) {
    checkRange(problem, request, set, 0, begin, lesser(end, prefix));
    checkRange(problem, request, set, request.index, greater(begin, prefix), end);
  }
  if (problem.cache.addressing != Addressing::kIndirect) return;
  for (int token = greater(request.prefix(), 0); token < request.length; ++token) {
    if (set.tokenAt(problem, request, 0, token) != kNoToken) checkOwnRow(problem, request, token);
  }
}

// Asks whether a query sees a listed token only if that token is new, or its table entry is out of range.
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
        const bool isInside = locate(problem.cache, request.index, token).isInside(problem.cache);
        if ((isInside && token < request.prefix()) || set.tokenAt(problem, request, head, place) == kNoToken) continue;
        if (!isInside) refuseEntry(problem.cache, request.index, token);
        checkOwnRow(problem, request, token);
      }
    }
  }
}

void checkRopePosition(const Problem& problem, const Request& request, int query) {
  const Int64 row = ropeRowOf(problem, request, query);
  if (row >= 0 && row < problem.rope.positions) return;
  refuse("rope_positions holds ", row, ", but the rope tables have ", problem.rope.positions, " positions");
}

// The slots of one block that a request appends to.
struct Write {
  Int64 block;
  int begin, end;
  int request;
};

// `slots` may repeat, since engines send a batch's padding to one spare slot. No other place may.
void checkWrites(const Problem& problem, const Request& request, std::vector<Write>& writes) {
  const Cache& cache = problem.cache;
  const bool mayCollide = cache.addressing == Addressing::kPaged && problem.slots.data == nullptr && problem.tokens > 1;
  bool isFirst = true;
  for (int query = 0; query < request.qLen; ++query) {
    if (isSkipped(problem, request, query)) continue;
    const Location place = locateNew(problem, request, query);
    if (!place.isInside(cache)) {
      if (problem.slots.data == nullptr) refuseEntry(cache, request.index, request.prefix() + query);
      refuse("slots holds ", problem.slots.at(request.index, request.firstQuery + query),
             ", which is neither -1 nor one of the cache's ", Int64{cache.rows} * cache.slotsPerRow, " slots");
    }
    if (problem.ropePositions.data != nullptr) checkRopePosition(problem, request, query);
    if (!mayCollide) continue;
    if (std::exchange(isFirst, false) || place.slot == 0)
      writes.push_back({place.row, place.slot, place.slot, request.index});
    ++writes.back().end;
  }
}

void requireSeparate(std::vector<Write>& writes) {
  std::sort(writes.begin(), writes.end(), [](const Write& a, const Write& b) {
    return std::tie(a.block, a.begin, a.request) < std::tie(b.block, b.begin, b.request);
  });
  const auto clash = std::adjacent_find(writes.begin(), writes.end(), [](const Write& a, const Write& b) {
    return a.block == b.block && b.begin < a.end;
  });
  if (clash == writes.end()) return;
  refuse("block_table sends new tokens of requests ", clash[0].request, " and ", clash[1].request, " to slot ",
         clash[1].begin, " of block ", clash->block, ": a shared block must be copied before it is appended to");
}

}  // namespace

void checkIndices(const Problem& problem) {
  std::vector<Write> writes;
  for (int index = 0; index < problem.batch; ++index) {
    const Request request = loadRequest(problem, index);
    checkLengths(problem, request);
    if (problem.appends) checkWrites(problem, request, writes);
    if (!problem.attends || request.qLen == 0 || problem.cache.addressing == Addressing::kLinear) continue;
    listsTokens(problem) ? checkLists(problem, request) : checkRanges(problem, request);
  }
  requireSeparate(writes);
}

}  // namespace xqa::detail

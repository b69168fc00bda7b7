#include "cpu/kernel/prefetch.h"

namespace xqa::detail::cpu {
namespace {

constexpr int kLanesPerChannelForL1 = 10;  // of work, for each chunk

// Gives `sink.add(address, bytes)` the memory that holds a tile's tokens at some heads, each `headBytes` long.
template <typename Tensor, typename Sink>
void listRanges(const Tensor& tensor, const Tile& tile, int firstHead, int heads, Int64 headBytes, Sink& sink) {
  const Int64 tokenBytes = (heads - 1) * tensor.headStride + headBytes, stride = tensor.slotStride;
  for (int index = 0; index < tile.runCount; ++index) {
    const Run run = tile.runs[index];
    if (run.token == kNoToken) continue;
    const auto first = reinterpret_cast<uintptr_t>(tensor.address(run.row, firstHead, run.slot));
    if (stride <= tokenBytes + kCacheLine) {
      sink.add(first, (run.count - 1) * stride + tokenBytes);
    } else {
      for (int token = 0; token < run.count; ++token) sink.add(first + token * stride, tokenBytes);
    }
  }
}

// The same for all that a tile needs at task.headsPerFetch heads, from number `head` on.
template <typename Sink>
void listRanges(const Problem& problem, const Task& task, const Tile& tile, int head, Sink& sink) {
  const Cache& cache = problem.cache;
  for (int side = 0; side < (cache.valuesInKeys ? 1 : 2); ++side) {
    const CacheTensor& tensor = side == 0 ? cache.k : cache.v;
    const TokenScales& scales = tensor.tokenScales;
    const int dim = side == 0 ? problem.dim : problem.valueDim;
    if (scales.group != 0 && scales.groupStride <= kCacheLine) {
      const Int64 headBytes = dim / scales.group * greater<Int64>(scales.groupStride, 1);
      const int together = scales.headStride <= kCacheLine ? task.headsPerFetch : 1;
      // Scales that follow each head's channels come with them.
      const bool interleaved = task.headsPerFetch > 1 && scales.headStride == tensor.headStride;
      for (int first = head; first < head + task.headsPerFetch && !interleaved; first += together) {
        listRanges(scales, tile, task.firstHead + first, together, headBytes, sink);
      }
    }
    listRanges(tensor, tile, task.firstHead + head, task.headsPerFetch, traitsOf(tensor.type).bytesFor(dim), sink);
  }
}

struct RangeList {
  Range* ranges;
  int count = 0;
  Int64 chunks = 0;

  void add(uintptr_t address, Int64 bytes) {
    if (count == kMaxRanges || bytes <= 0) return;
    const Range range{address / kCacheLine * kCacheLine, address + bytes};
    ranges[count++] = range;
    chunks += ceilDiv<uintptr_t>(range.end - range.begin, Prefetcher::kChunkBytes);
  }
};

struct PageList {
  static constexpr int kPageBytes = 4096;

  uintptr_t* pages;
  int count = 0;
  uintptr_t latest = 0;

  void add(uintptr_t address, Int64 bytes) {
    const uintptr_t first = address / kPageBytes, last = (address + bytes - 1) / kPageBytes;
    for (uintptr_t page = first + (first == latest); page <= last && count < kMaxPages; ++page) {
      pages[count++] = greater(address, page * kPageBytes);
    }
    latest = last;
  }
};

}  // namespace

Prefetcher prefetcherFor(const Problem& problem, const Task& task, const Tile& tile, int head, Int64 work, int lanes,
                         Scratch& scratch) {
  RangeList list{scratch.ranges};
  listRanges(problem, task, tile, head, list);
  // A core can wait for twice as many lines on behalf of its L2 cache as of its L1, but more of them go missing. So L1
  // is the better where arithmetic leaves it time. Longer vectors mean longer bursts, and need more.
  const bool intoL1 = work * lanes >= list.chunks * kLanesPerChannelForL1 * greater(problem.dim, 128);
  return {list.ranges, list.count, list.chunks, work, intoL1};
}

void PageWarmer::cover(const Problem& problem, const Task& task, int needed) {
  if (warmUntil_ >= needed) return;
  PageList list{pages_};
  while (warmUntil_ < needed || (list.count < kMaxPages / 2 && warmUntil_ < end_)) {
    Tile tile;
    tile.locateTokens(problem, task, warmUntil_, end_);
    for (int head = 0; head < task.heads; head += task.headsPerFetch) listRanges(problem, task, tile, head, list);
    warmUntil_ += tile.count;
  }
  for (int index = 0; index < list.count; ++index)
    __builtin_prefetch(reinterpret_cast<void*>(pages_[index]), 0, kIntoL2);
}

}  // namespace xqa::detail::cpu

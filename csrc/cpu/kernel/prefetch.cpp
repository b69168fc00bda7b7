#include "cpu/kernel/prefetch.h"

#include "cpu/elements.h"

namespace xqa::detail::cpu {
namespace {

constexpr int kLanesPerChannelForL1 = 10;  // of work, for each long chunk

struct ChunkList {
  uintptr_t* chunks;
  int chunkBits;  // a shift, since a division for each range would be one for each listed token
  Int64 count = 0;

  // Writes four at a time, and so up to three too many.
  XQA_INLINE void add(uintptr_t address, Int64 bytes) {
    using Two = uintptr_t __attribute__((vector_size(2 * sizeof(uintptr_t))));
    const uintptr_t first = address / kCacheLine * kCacheLine, step = uintptr_t{1} << chunkBits;
    const auto added = lesser<Int64>((address - first + bytes + step - 1) >> chunkBits, kMaxChunks - count);
    Two two{first, first + step};
    for (uintptr_t *to = chunks + count, *end = to + added; to < end; to += 4, two += 4 * step) {
      store(to, two);
      store(to + 2, two + 2 * step);
    }
    count += added;
  }
};

// Lists the memory that holds a tile's tokens at some heads, each `headBytes` long.
template <typename Tensor>
void listRanges(const Tensor tensor, const Tile& tile, int firstHead, int heads, Int64 headBytes, ChunkList& shared) {
  ChunkList list = shared;  // copies stay in registers
  const Int64 tokenBytes = (heads - 1) * tensor.headStride + headBytes, stride = tensor.slotStride;
  for (int index = 0; index < tile.runCount; ++index) {
    const Run run = tile.runs[index];
    if (run.token == kNoToken) continue;
    const auto first = reinterpret_cast<uintptr_t>(tensor.address(run.row, firstHead, run.slot));
    if (stride <= tokenBytes + kCacheLine) {
      list.add(first, (run.count - 1) * stride + tokenBytes);
    } else {
      for (int token = 0; token < run.count; ++token) list.add(first + token * stride, tokenBytes);
    }
  }
  shared = list;
}

// If `second` follows `first` in each token's record, as in vLLM's and DeepSeek's caches, the bytes of both. Else zero.
Int64 recordBytes(const CacheTensor& first, Int64 firstBytes, const CacheTensor& second, Int64 secondBytes) {
  const auto offset =
      static_cast<Int64>(reinterpret_cast<uintptr_t>(second.data) - reinterpret_cast<uintptr_t>(first.data));
  const bool alike = first.rowStride == second.rowStride && first.headStride == second.headStride &&
                     first.slotStride == second.slotStride;
  return alike && offset >= firstBytes && offset < firstBytes + kCacheLine ? offset + secondBytes : 0;
}

// Lists all that a tile needs at task.headsPerFetch heads, from number `head` on.
void listRanges(const Problem& problem, const Task& task, const Tile& tile, int head, ChunkList& list) {
  const Cache& cache = problem.cache;
  const Int64 bytes[] = {traitsOf(cache.k.type).bytesFor(problem.dim),
                         traitsOf(cache.v.type).bytesFor(problem.valueDim)};
  const Int64 records[] = {recordBytes(cache.k, bytes[0], cache.v, bytes[1]),
                           recordBytes(cache.v, bytes[1], cache.k, bytes[0])};
  const bool hasRecords = readsValues(problem) && (records[0] != 0 || records[1] != 0);
  for (int side = 0; side < (cache.valuesInKeys || !readsValues(problem) ? 1 : 2); ++side) {
    const CacheTensor& tensor = side == 0 ? cache.k : cache.v;
    const TokenScales& scales = tensor.tokenScales;
    const int dim = side == 0 ? problem.dim : problem.valueDim;
    if (scales.group != 0 && scales.groupStride <= kCacheLine) {
      const Int64 headBytes = dim / scales.group * greater<Int64>(scales.groupStride, 1);
      const int together = scales.headStride <= kCacheLine ? task.headsPerFetch : 1;
      // Scales that follow each head's channels come with them.
      const bool interleaved = (task.headsPerFetch > 1 && scales.headStride == tensor.headStride) ||
                               (hasRecords && scales.slotStride == tensor.slotStride);
      for (int first = head; first < head + task.headsPerFetch && !interleaved; first += together) {
        listRanges(scales, tile, task.firstHead + first, together, headBytes, list);
      }
    }
    const Int64 listed = hasRecords ? records[side] : bytes[side];
    if (listed != 0) listRanges(tensor, tile, task.firstHead + head, task.headsPerFetch, listed, list);
  }
}

}  // namespace

Prefetcher prefetcherFor(const Problem& problem, const Task& task, const Tile& tile, int head, Int64 work, int lanes,
                         Scratch& scratch) {
  using Burst = Prefetcher::Burst;
  const bool byLines = task.fetching == Fetching::kByLines;
  ChunkList list{scratch.chunks, __builtin_ctz(byLines ? Prefetcher::kShortChunk : Prefetcher::kLongChunk)};
  if (task.fetching != Fetching::kNone) listRanges(problem, task, tile, head, list);
  // A core can wait for twice as many lines on behalf of its L2 cache as of its L1, but more of them go missing. So L1
  // is the better where arithmetic leaves it time. Longer vectors mean longer bursts, and need more.
  const bool intoL1 = work * lanes >= list.count * kLanesPerChannelForL1 * greater(problem.dim, 128);
  for (; (list.count & ((byLines ? Prefetcher::kLineStreams : Prefetcher::kStreams) - 1)) != 0; ++list.count) {
    list.chunks[list.count] = list.chunks[list.count - 1];
  }
  // Scattered tokens lie on many pages. Looking one up stalls the arithmetic, and several at once take little longer.
  for (Int64 chunk = 0; byLines && 2 * tile.runCount > tile.count && chunk < list.count; chunk += 2) {
    __builtin_prefetch(reinterpret_cast<const char*>(list.chunks[chunk]));
  }
  const Burst burst = byLines ? Burst::kLines : intoL1 ? Burst::kIntoL1 : Burst::kIntoL2;
  return {list.chunks, static_cast<unsigned>(list.count), burst, work};
}

void fetchFirstTile(const Problem& problem, const Task& task, const Tile& tile, Scratch& scratch) {
  // A few tokens give one head too little arithmetic to cover the wait for the next.
  const int heads = tile.count <= kBlockTokens ? task.heads : 1;
  for (int head = 0; head < heads; head += task.headsPerFetch) {
    prefetcherFor(problem, task, tile, head, 1, 0, scratch).advance(1);
  }
}

}  // namespace xqa::detail::cpu

#include "cuda/plan.h"

#include <algorithm>
#include <limits>

#include "xqa/errors.h"

namespace xqa::detail {
namespace {

constexpr int kReservedSharedBytes = 1024;  // by the driver, for every block

Int64 sizeOf(const Cache& cache, int dim) { return Int64{dim} * bytesOf(cache.type); }

// One tensor of the cache, outermost dimension last. A dimension of one element has no stride to speak of.
TensorMapShape layoutOf(const Problem& problem, const CacheTensor& tensor, int dim) {
  const Cache& cache = problem.cache;
  const int elementBytes = bytesOf(cache.type), panelBytes = panelBytesFor(dim * elementBytes);
  const auto wide = [](Int64 value) { return static_cast<uint64_t>(value); };
  TensorMapShape shape{tensor.data,
                       elementBytes,
                       {wide(dim), wide(cache.slotsPerRow), wide(problem.kvHeads), wide(cache.rows)},
                       {wide(tensor.slotStride), wide(tensor.headStride), wide(tensor.rowStride)},
                       {static_cast<uint32_t>(panelBytes / elementBytes), kTileTokens, 1, 1},
                       panelBytes};
  uint64_t packed = sizeOf(cache, dim);
  for (size_t i = 0; i < shape.strides.size(); ++i) {
    if (shape.sizes[i + 1] <= 1) shape.strides[i] = packed;
    packed = shape.strides[i] * shape.sizes[i + 1];
  }
  return shape;
}

std::array<TensorMapShape, 2> layoutsOf(const Problem& problem) {
  return {layoutOf(problem, problem.cache.k, problem.dim), layoutOf(problem, problem.cache.v, problem.valueDim)};
}

int alignmentOf(const Problem& problem) {
  uint64_t bits = 16;
  for (const TensorMapShape& layout : layoutsOf(problem)) {
    bits |= reinterpret_cast<uintptr_t>(layout.data) | layout.sizes[0] * layout.elementBytes;
    for (const uint64_t stride : layout.strides) bits |= stride;
  }
  return static_cast<int>(bits & -bits);
}

AttentionShape shapeOf(const Problem& problem) {
  // The row tile decides the order of sums, so for batch invariance it must not follow the longest query.
  const int rows = problem.group * (problem.batchInvariant ? 1 : std::clamp(problem.maxQLen, 1, 64));
  return {problem.type,
          problem.cache.type,
          problem.dim,
          problem.valueDim,
          rows,
          alignmentOf(problem),
          problem.cache.valuesInKeys,
          problem.draftMask.data != nullptr,
          problem.softcap != 0,
          problem.alibiSlopes.data != nullptr};
}

// TMA copies tiles of 16 tokens, each of which must be one box of the tensor.
void requireTmaCanAddress(const Problem& problem) {
  const Cache& cache = problem.cache;
  if (cache.addressing == Addressing::kIndirect) throw UnsupportedError("TMA cannot follow cache_indirection");
  if (cache.addressing == Addressing::kPaged && cache.slotsPerRow % kTileTokens != 0) {
    throw UnsupportedError("TMA needs a block size that is a multiple of 16, not " + std::to_string(cache.slotsPerRow));
  }
  if (cache.cyclicFrom >= 0 && (cache.cyclicFrom % kTileTokens != 0 || cache.capacity % kTileTokens != 0)) {
    throw UnsupportedError("TMA needs a cyclic buffer to wrap at multiples of 16 slots");
  }
  if (cache.rows == 0 || cache.slotsPerRow == 0) throw UnsupportedError("TMA cannot describe an empty cache");
  for (const TensorMapShape& layout : layoutsOf(problem)) {
    for (const uint64_t stride : layout.strides) {
      if (stride < layout.sizes[0] * layout.elementBytes || stride >= uint64_t{1} << 40) {
        throw UnsupportedError("TMA cannot describe a cache with broadcast, overlapping or negative strides");
      }
    }
  }
}

// The Hopper type is not chosen unasked until real hardware has shown where it is right and faster.
KernelSpec chooseKernel(const Problem& problem, const PlanTarget& target, std::string& note) {
  const AttentionShape shape = shapeOf(problem);
  if (target.kernelType == XQAKernelType::kHOPPER_WARP_SPECIALIZED) {
    try {
      const KernelSpec spec = attentionSpec(shape, *target.kernelType, target.arch, target.tuning);
      requireTmaCanAddress(problem);
      return spec;
    } catch (const UnsupportedError& error) {
      note = std::string("not the Hopper kernel: ") + error.what();
    }
  } else if (!target.kernelType && target.arch == 90) {
    note = "not the Hopper kernel: it runs only with kernel_type='hopper' or XQA_KERNEL=hopper";
  }
  return attentionSpec(shape, XQAKernelType::kAMPERE_WARP_SPECIALIZED, target.arch, target.tuning);
}

// No unit has more tiles than this, whatever the lengths turn out to be.
int mostTiles(const Problem& problem) {
  const Int64 reach = Int64{problem.window} + problem.maxQLen + problem.sinkTokens;
  const bool contiguous = reach >= problem.cache.capacity && problem.cache.cyclicFrom < 0;
  const int tiles = ceilDiv<Int64>(std::min<Int64>(reach, problem.cache.capacity), kTileTokens);
  return std::max(1, contiguous ? tiles : tiles + 3);  // a window and its sink tokens may each straddle tiles
}

// A cut costs a partial result and a second read of the queries. Runs this long keep that to a few percent of the
// bytes; the cap keeps many rows over a short cache from running on a handful of SMs.
int shortestRun(const Problem& problem, const Geometry& geometry, int rows) {
  const int pieceBytes = rows * (2 * problem.dim + 4 * partialPitch(problem.valueDim));
  return std::max(std::min(36 * pieceBytes, 512 << 10) / geometry.tileBytes(), 2 * kPieceOverhead);
}

Schedule scheduleFor(const Problem& problem, const Geometry& geometry) {
  Schedule schedule{};
  schedule.rowTile = geometry.shape.rows;
  schedule.slotRows = std::min<Int64>(schedule.rowTile, Int64{problem.maxQLen} * problem.group);
  schedule.minRun = shortestRun(problem, geometry, schedule.slotRows);
  schedule.maxParts = 1;

  const int tiles = mostTiles(problem);
  if (problem.batchInvariant) {
    schedule.cuts = Cuts::kFixed;
    // The cache's size may lower the bound only where no request could reach it.
    schedule.maxParts = std::clamp(tiles / kMinFixedPart, 1, std::clamp(128 / problem.kvHeads, 4, 64));
    const int cutRows = std::min(problem.maxQLen, kMaxFixedCutQueries) * problem.group;
    schedule.unitsPerRequest = problem.kvHeads * ceilDiv(cutRows, schedule.rowTile);
  } else {
    // Short units stay whole, which saves the second launch.
    schedule.cuts = tiles > schedule.minRun ? Cuts::kEven : Cuts::kFixed;
  }
  return schedule;
}

unsigned blocksFor(const Problem& problem, const PlanTarget& target, const KernelSpec& spec, const Schedule& schedule) {
  const int fitInSharedMemory = target.sharedBytesPerSM / (spec.geometry().sharedBytes() + kReservedSharedBytes);
  const int resident = target.smCount * std::clamp(fitInSharedMemory, 1, spec.blocksPerSM);

  const Int64 rowTiles =
      std::min(problem.batch * ceilDiv<Int64>(Int64{problem.maxQLen} * problem.group, schedule.rowTile),
               problem.batch + Int64{problem.tokens} * problem.group / schedule.rowTile);
  const Int64 mostCost = rowTiles * problem.kvHeads * (mostTiles(problem) + kPieceOverhead * schedule.maxParts);
  // One block to spare, since the kernel takes a grid that its work fills for a full GPU.
  return std::min<Int64>(mostCost / schedule.minRun + 1, resident);
}

// A warp for each stretch; where a unit may have many parts, up to a block for each, within two waves of the GPU.
Int64 mergeHeight(const Problem& problem, const PlanTarget& target, const Schedule& schedule, Int64 splits) {
  const Int64 stretches = std::max(schedule.slotRows, 1) * mergeStretches(problem.valueDim);
  const Int64 least = ceilDiv<Int64>(stretches, kHelperWarps);
  const int parts = schedule.cuts == Cuts::kEven ? mostTiles(problem) / schedule.minRun + 1 : schedule.maxParts;
  return parts <= kPartsInFlight ? least : std::clamp(16 * target.smCount / splits, least, stretches);
}

size_t reserve(Plan& plan, Int64 bytes) {
  const size_t offset = plan.workspaceBytes;
  plan.workspaceBytes += roundUp<Int64>(bytes, 256);
  return offset;
}

void addLaunch(Plan& plan, const KernelSpec& spec, Int64 x, Int64 y, int sharedBytes) {
  plan.launches.push_back({spec,
                           {static_cast<unsigned>(x), static_cast<unsigned>(y)},
                           static_cast<unsigned>(spec.threads()),
                           static_cast<unsigned>(sharedBytes),
                           spec.arch >= 90});
}

void planAttention(const Problem& problem, const PlanTarget& target, const KernelSpec& spec, Plan& plan) {
  const Schedule& schedule = plan.schedule = scheduleFor(problem, spec.geometry());
  const unsigned blocks = blocksFor(problem, target, spec, schedule);
  addLaunch(plan, spec, blocks, 1, spec.geometry().sharedBytes());
  if (spec.kind == KernelKind::kHopper) {
    const auto layouts = layoutsOf(problem);
    plan.tensorMaps.assign(layouts.begin(), layouts.end());
  }

  const bool even = schedule.cuts == Cuts::kEven;
  const Int64 splits = even ? blocks : schedule.maxParts > 1 ? Int64{problem.batch} * schedule.unitsPerRequest : 0;
  const Int64 slots = splits * (even ? 2 : schedule.maxParts);
  if (slots > std::numeric_limits<int>::max()) throw UnsupportedError("the batch is too large for batch_invariant");
  if (even) reserve(plan, splits * static_cast<Int64>(sizeof(Split)));
  plan.partialsOffset = reserve(plan, slots * schedule.slotRows * partialPitch(problem.valueDim) * 4);
  if (splits > 0) addLaunch(plan, mergeSpec(target.arch), splits, mergeHeight(problem, target, schedule, splits), 0);
  if (rotatesQueries(problem))
    plan.rotatedQOffset = reserve(plan, Int64{2} * problem.tokens * problem.heads * problem.dim);
}

TokenTensor rotatedQueries(const Problem& problem, char* data) {
  const Int64 headStride = 2 * problem.dim, tokenStride = headStride * problem.heads;
  return {data, problem.cuSeqlensQ.data != nullptr ? 0 : tokenStride * problem.maxQLen, tokenStride, headStride, 2};
}

}  // namespace

Plan makePlan(const Problem& problem, const PlanTarget& target) {
  Plan plan;
  const KernelSpec attention = problem.attends ? chooseKernel(problem, target, plan.note) : KernelSpec{};
  if (problem.tokens == 0) return plan;

  if (problem.appends && problem.batch > 0) {
    const int blocksPerToken = std::min(ceilDiv(appendedVectors(problem), kHelperWarps), 64);
    addLaunch(plan, appendSpec(target.arch), problem.tokens, blocksPerToken, 0);
  }
  if (problem.attends) planAttention(problem, target, attention, plan);
  return plan;
}

void forEachLaunch(const Problem& problem, const Plan& plan, void* workspace, const std::vector<TensorMap>& maps,
                   const std::function<void(const Launch& launch, void* argument)>& launch) {
  char* const scratch = static_cast<char*>(workspace);
  AppendParams append{problem, {}};
  HopperParams hopper{{}, {}, {problem, plan.schedule}};
  AttentionParams& attention = hopper.attention;
  attention.schedule.splits = static_cast<Split*>(workspace);
  attention.schedule.partials = reinterpret_cast<float*>(scratch + plan.partialsOffset);
  if (rotatesQueries(problem))
    attention.problem.q = append.rotatedQ = rotatedQueries(problem, scratch + plan.rotatedQOffset);

  if (!maps.empty()) {
    hopper.keys = maps[0];
    hopper.values = maps[1];
  }
  for (const Launch& each : plan.launches) {
    if (each.spec.kind == KernelKind::kAppend) {
      launch(each, &append);
    } else {
      launch(each, each.spec.kind == KernelKind::kHopper ? static_cast<void*>(&hopper) : &attention);
    }
  }
}

}  // namespace xqa::detail

#include "cuda/grid.h"

#include <algorithm>
#include <limits>

#include "kernels/work.h"
#include "xqa/errors.h"

namespace xqa::detail {
namespace {

constexpr int kReservedSharedBytes = 1024;  // by the driver, for every block
constexpr float kLargeBytes = 32 << 20;
constexpr int kSmallRun = 2 * kPieceOverhead;

// No unit has more tiles than this. A window and its sink tokens, or a chunk, may each straddle tiles.
int mostTiles(const Problem& problem) {
  const int tokens = TokenSet::most(problem);
  const bool aligned = listsTokens(problem) || (tokens == problem.cache.capacity && problem.cache.cyclicFrom < 0);
  return std::max(1, ceilDiv(tokens, kTileTokens) + (aligned ? 0 : 3));
}

// A cut costs a partial result and a second read of the queries. A large call's runs keep that to a few percent of
// the bytes, with a cap that keeps many rows from running on a handful of SMs. Latent attention needs every SM anyway.
Spread spreadFor(const Problem& problem, const PlanTarget& target, const Geometry& geometry, int rows) {
  const int pieceBytes = rows * 4 * (problem.dim + partialPitch(problem.valueDim));
  const int largeRun = geometry.isSliced() ? 0 : std::min(28 * pieceBytes, 512 << 10) / geometry.tileBytes();
  const auto tuned = [&](int run) {
    return static_cast<float>(target.tuning.shortestRun > 0 ? target.tuning.shortestRun : run);
  };
  return {kLargeBytes / geometry.tileBytes(), tuned(std::max(largeRun, kSmallRun)), tuned(kSmallRun),
          tuned(rows <= 16 ? 4 : 8), target.smCount};
}

// Packed tokens bound both how many requests can be long, and their rows.
Int64 mostUnits(const Problem& problem, const Schedule& schedule) {
  const Int64 requests = std::min(problem.batch, problem.tokens / schedule.fewestQueries);
  const Int64 rowTiles = std::min(requests * rowTilesOf(problem, schedule.mostQueries, schedule.rowTile),
                                  requests + rowTilesOf(problem, problem.tokens, schedule.rowTile));
  return rowTiles * problem.kvHeads;
}

void chooseCuts(const Problem& problem, int tiles, Int64 units, Schedule& schedule) {
  schedule.maxParts = 1;
  if (problem.batchInvariant) {
    schedule.cuts = Cuts::kFixed;
    // The cache's size may lower the bound only where no request could reach it.
    schedule.maxParts = std::clamp(tiles / kMinFixedPart, 1, std::clamp(128 / problem.kvHeads, 4, 64));
    const int cutQueries = std::min(problem.maxQLen, kMaxFixedCutQueries);
    schedule.unitsPerRequest = problem.kvHeads * rowTilesOf(problem, cutQueries, schedule.rowTile);
    return;
  }
  // Short units stay whole, which saves the second launch. So do more of them than a float can count parts of.
  const Spread& spread = schedule.spread;
  const float whole = units >= spread.smCount ? spread.largeRun : 2 * spread.shortestRun - 1;
  schedule.cuts = static_cast<float>(tiles) > whole && units < 1 << 22 ? Cuts::kEven : Cuts::kFixed;
}

// As many as Line could want, whatever the lengths turn out to be.
int blocksFor(const PlanTarget& target, const KernelSpec& spec, const Spread& spread, Int64 items, Int64 tiles) {
  const int fitInSharedMemory = target.sharedBytesPerSM / (spec.sharedBytes() + kReservedSharedBytes);
  const int resident = target.smCount * std::clamp(fitInSharedMemory, 1, spec.blocksPerSM);
  const auto runs = [&](Int64 cost, float run) { return std::max(items, cost / static_cast<Int64>(run)); };
  if (runs(tiles + items * kPieceOverhead, spread.smallRun) >= resident) return resident;
  return static_cast<int>(std::clamp<Int64>(runs(tiles, spread.shortestRun), 1, target.smCount));
}

void addMerge(const Problem& problem, const PlanTarget& target, Grid& grid) {
  const Schedule& schedule = grid.schedule;
  const Int64 quads = schedule.slotRows * problem.valueDim / 4;
  if (schedule.cuts == Cuts::kEven) {
    grid.slots = grid.mergeColumns = 2 * grid.blocks;
    grid.mergeHeight = ceilDiv<Int64>(quads, 2 * kMergeThreads);  // with two parts, a thread for each quad
  } else if (schedule.maxParts > 1) {
    grid.mergeColumns = Int64{problem.batch} * schedule.unitsPerRequest;
    grid.slots = grid.mergeColumns * schedule.maxParts;
    if (grid.slots > std::numeric_limits<int>::max())
      throw UnsupportedError("the batch is too large for batch_invariant");
    const Int64 most = ceilDiv<Int64>(quads * ceilDiv(schedule.maxParts, kPartsInFlight), kMergeThreads);
    grid.mergeHeight = std::clamp<Int64>(16 * target.smCount / std::max<Int64>(grid.mergeColumns, 1), 1, most);
  }
}

}  // namespace

Grid gridFor(const Problem& problem, const PlanTarget& target, const KernelSpec& spec, int fewestQueries,
             int mostQueries) {
  Grid grid{};
  Schedule& schedule = grid.schedule;
  schedule.rowTile = spec.shape.rows;
  schedule.fewestQueries = fewestQueries;
  schedule.mostQueries = mostQueries;
  const Int64 mostRows = Int64{problem.group} * (listsTokens(problem) ? 1 : mostQueries);
  schedule.slotRows = std::clamp<Int64>(mostRows, 1, schedule.rowTile);
  schedule.spread = spreadFor(problem, target, spec, schedule.slotRows);

  const int tiles = mostTiles(problem);
  const Int64 units = mostUnits(problem, schedule);
  chooseCuts(problem, tiles, units, schedule);
  const Int64 items = units * schedule.maxParts;
  if (items > std::numeric_limits<int>::max()) throw UnsupportedError("the batch is too large for batch_invariant");
  while ((units * tiles + items * kPieceOverhead) >> schedule.costShift >= Int64{1} << 30) ++schedule.costShift;

  schedule.isPlain = !isIrregular(problem) && problem.batch <= kWarpSize && schedule.maxParts == 1 &&
                     rowTilesOf(problem, problem.maxQLen, schedule.rowTile) == 1 && schedule.costShift == 0;
  grid.blocks = blocksFor(target, spec, schedule.spread, items, schedule.cuts == Cuts::kEven ? units * tiles : 0);
  schedule.spread.smCount = std::min(target.smCount, grid.blocks);
  addMerge(problem, target, grid);
  return grid;
}

}  // namespace xqa::detail

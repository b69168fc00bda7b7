#include "cuda/grid.h"

#include <algorithm>
#include <limits>

#include "kernels/work.h"
#include "xqa/errors.h"

namespace xqa::detail {
namespace {

constexpr int kReservedSharedBytes = 1024;  // by the driver, for every block
constexpr float kLargeBytes = 32 << 20;
constexpr Int64 kWaveBytesPerSM = 4 << 20;  // of partial results
constexpr int kMostSiblings = 4;            // larger gangs would leave more SMs over
constexpr int kSmallRun = 2 * kPieceOverhead;

// In tiles. Spread says what each is for.
struct Runs {
  int large, small, shortest;
};

// No unit has more tiles than this. A window and its sink tokens, or a chunk, may each straddle tiles.
int mostTiles(const Problem& problem) {
  const int tokens = TokenSet::most(problem);
  const bool aligned = listsTokens(problem) || (tokens == problem.cache.capacity && problem.cache.cyclicFrom < 0);
  return std::max(1, ceilDiv(tokens, kTileTokens) + (aligned ? 0 : 3));
}

// A cut costs a partial result and a second read of the queries. A large call's runs keep that to a few percent of
// the bytes, with a cap that keeps many rows from running on a handful of SMs. Latent attention needs every SM anyway.
Runs runsFor(const Problem& problem, const Tuning& tuning, const Geometry& geometry, int rows) {
  if (tuning.shortestRun > 0) return {tuning.shortestRun, tuning.shortestRun, tuning.shortestRun};
  const int pieceBytes = rows * (2 * problem.dim + 4 * partialPitch(problem.valueDim));
  const int large = geometry.isSliced() || geometry.shape.has(kScores)
                        ? 0
                        : std::min(36 * pieceBytes, 512 << 10) / geometry.tileBytes();
  return {std::max(large, kSmallRun), kSmallRun, rows <= 16 ? 4 : 8};
}

// Packed tokens bound both how many requests can be long, and their rows.
Int64 mostUnits(const Problem& problem, const Schedule& schedule) {
  const Int64 requests = std::min(problem.batch, problem.tokens / schedule.fewestQueries);
  const Int64 rowTiles = std::min(requests * rowTilesOf(problem, schedule.mostQueries, schedule.rowTile),
                                  requests + rowTilesOf(problem, problem.tokens, schedule.rowTile));
  return rowTiles * problem.kvHeads;
}

// Row tiles that run side by side find one another's tokens in the L2 cache. Every request must have whole sets: all of
// its row tiles if requests are alike, or else those of one query.
int siblingsFor(const Problem& problem, const Schedule& schedule, int smCount) {
  const int most = std::min(kMostSiblings, smCount), ofQuery = rowTilesOf(problem, 1, schedule.rowTile);
  const bool alike = problem.cuSeqlensQ.data == nullptr || schedule.fewestQueries == schedule.mostQueries;
  const int ofRequest = rowTilesOf(problem, schedule.mostQueries, schedule.rowTile);
  if (alike && !listsTokens(problem) && ofRequest <= most) return std::max(ofRequest, 1);
  return ofQuery <= most && (listsTokens(problem) || problem.group % schedule.rowTile == 0) ? ofQuery : 1;
}

void chooseCuts(const Problem& problem, int tiles, Int64 units, int longestWhole, Schedule& schedule) {
  schedule.maxParts = 1;
  if (problem.batchInvariant) {
    schedule.cuts = Cuts::kFixed;
    // The cache's size may lower the bound only where no request could reach it.
    schedule.maxParts = std::clamp(tiles / kMinFixedPart, 1, std::clamp(128 / problem.kvHeads, 4, 64));
    int cutQueries = 1;
    while (cutQueries < problem.maxQLen && takesFixedCuts(cutQueries + 1, problem.group)) ++cutQueries;
    schedule.unitsPerRequest = problem.kvHeads * rowTilesOf(problem, cutQueries, schedule.rowTile);
    return;
  }
  // Short units stay whole, which saves the second launch. So do more of them than a float can count parts of.
  schedule.cuts = tiles > longestWhole && units < 1 << 22 ? Cuts::kEven : Cuts::kFixed;
}

// As many as Line could want, whatever the lengths turn out to be.
int gangsFor(const PlanTarget& target, const KernelSpec& spec, const Runs& runs, int siblings, Int64 items,
             Int64 tiles) {
  const int fitInSharedMemory = target.sharedBytesPerSM / (spec.sharedBytes() + kReservedSharedBytes);
  const int resident = target.smCount * std::clamp(fitInSharedMemory, 1, spec.blocksPerSM) / siblings;
  if (std::max(items, (tiles + items * kPieceOverhead) / runs.small) >= resident) return resident;
  return static_cast<int>(std::clamp<Int64>(std::max(items, tiles / runs.shortest), 1, target.smCount / siblings));
}

bool hasPlainOutput(const Problem& problem) {
  const TokenTensor& out = problem.out;
  const Int64 bits = reinterpret_cast<Int64>(out.data) | out.requestStride | out.tokenStride | out.headStride;
  return problem.outType == problem.type && out.channelStride == 2 && bits % 16 == 0;
}

void addMerge(const Problem& problem, const PlanTarget& target, Grid& grid) {
  Schedule& schedule = grid.schedule;
  const Int64 quads = ceilDiv(schedule.slotRows * problem.valueDim, 4);
  if (schedule.cuts == Cuts::kEven) {
    grid.slots = grid.mergeColumns = 2 * grid.blocks;
    grid.mergeHeight = ceilDiv<Int64>(quads, 2 * kMergeThreads);  // with two parts, a thread for each quad
  } else if (schedule.maxParts > 1) {
    // Any request may need all of its slots, so a large batch goes in waves that take turns with the same ones.
    const Int64 slotBytes = Int64{4} * schedule.slotRows * partialPitch(problem.valueDim);
    const Int64 fit = kWaveBytesPerSM * target.smCount / (slotBytes * schedule.unitsPerRequest * schedule.maxParts);
    grid.waves = std::max<Int64>(ceilDiv<Int64>(problem.batch, std::max<Int64>(fit, 1)), 1);
    schedule.requests = ceilDiv(problem.batch, grid.waves);
    grid.mergeColumns = Int64{schedule.requests} * schedule.unitsPerRequest;
    grid.slots = grid.mergeColumns * schedule.maxParts;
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
  if (spec.shape.has(kScores)) schedule.rowTile = std::max(spec.shape.rows / problem.group, 1) * problem.group;
  schedule.fewestQueries = fewestQueries;
  schedule.mostQueries = mostQueries;
  schedule.requests = problem.batch;
  schedule.hasPlainOutput = hasPlainOutput(problem);
  const Int64 mostRows = Int64{problem.group} * (listsTokens(problem) ? 1 : mostQueries);
  schedule.slotRows = std::clamp<Int64>(mostRows, 1, schedule.rowTile);

  const int tiles = mostTiles(problem);
  const int siblings = siblingsFor(problem, schedule, target.smCount);
  schedule.siblings = Divisor::of(siblings);
  const Int64 units = mostUnits(problem, schedule);
  const Runs runs = runsFor(problem, target.tuning, spec, schedule.slotRows);
  chooseCuts(problem, tiles, units, units >= target.smCount ? runs.large : 2 * runs.shortest - 1, schedule);
  const Int64 items = units * schedule.maxParts;
  if (items > std::numeric_limits<int>::max()) throw UnsupportedError("the batch is too large for batch_invariant");
  while ((units * tiles + items * kPieceOverhead) >> schedule.costShift >= Int64{1} << 30) ++schedule.costShift;

  schedule.isPlain = !isIrregular(problem) && problem.batch <= kWarpSize && schedule.maxParts == 1 &&
                     rowTilesOf(problem, problem.maxQLen, schedule.rowTile) == 1 && schedule.costShift == 0;
  const Int64 cutTiles = schedule.cuts == Cuts::kEven ? units * tiles : 0;
  const int gangs = gangsFor(target, spec, runs, siblings, items / siblings, cutTiles / siblings);
  grid.blocks = gangs * siblings;
  const auto real = [](Int64 value) { return static_cast<float>(value); };
  schedule.spread = {real(Int64{1} << schedule.costShift),
                     kLargeBytes / real(spec.tileBytes()),
                     1 / real(runs.large),
                     1 / real(runs.small),
                     1 / real(runs.shortest),
                     real(gangs),
                     real(std::min(target.smCount / siblings, gangs))};
  if (!spec.shape.has(kScores)) addMerge(problem, target, grid);
  return grid;
}

}  // namespace xqa::detail

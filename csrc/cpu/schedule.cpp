#include "cpu/schedule.h"

#include <cmath>

namespace xqa::detail::cpu {
namespace {

// Costs are rough nanoseconds on one core.
constexpr double kLeastShare = 6e3;    // worth waking a thread for
constexpr double kLeastRepeat = 60e3;  // worth a thread's coming back for
constexpr int kMostRounds = 5;
constexpr int kOverheadTokens = 32;  // what starting and finishing a task costs

constexpr int kInvariantPartTokens = 1024;
constexpr int kMostInvariantParts = 32;

constexpr int kBandBytes = 8192;       // of one token's keys
constexpr int kFetchBytes = 32 << 10;  // of keys, for each quad of rows
constexpr int kFewestTileTokens = 16;

int vectorBytes(const Problem& problem) { return greater(problem.dim, problem.valueDim) * bytesOf(problem.cache.type); }
Int64 headStride(const Problem& problem) { return greater(problem.cache.k.headStride, problem.cache.v.headStride); }
bool headsSideBySide(const Problem& problem) { return headStride(problem) <= 2 * vectorBytes(problem); }

// Where one head's data is a short piece with the next head's behind it, a task takes a band of heads. It then
// reads whole pages of memory, and whole lines of the page table.
int headsPerTask(const Problem& problem, int paddedRows, int threads) {
  if (headStride(problem) > kBandBytes) return 1;
  Int64 most = clamped(kBandBytes / vectorBytes(problem), 1, kMaxRows / paddedRows);
  // Sharing out heads is cheaper than merging. Side by side, though, the band sets the tile and with it the rounding.
  if (!headsSideBySide(problem)) most = lesser(most, ceilDiv<Int64>(Int64{problem.batch} * problem.kvHeads, threads));
  return ceilDiv(problem.kvHeads, ceilDiv(problem.kvHeads, static_cast<int>(most)));
}

DivisibleTask divisible(const Problem& problem, Task task) {
  task.headsPerFetch = headsSideBySide(problem) ? task.heads : 1;
  const int fitting = kFetchBytes * (task.paddedRows() / kQuad) / (task.headsPerFetch * vectorBytes(problem));
  task.tileTokens = kTileTokens;
  while (task.tileTokens > greater(fitting, kFewestTileTokens)) task.tileTokens /= 2;

  const int parts = problem.batchInvariant ? lesser(task.tokens() / kInvariantPartTokens, kMostInvariantParts)
                                           : ceilDiv(task.tokens(), kTileTokens);
  return {task, greater(parts, 1), 0, 0};
}

void addTasks(const Problem& problem, const Request& request, int threads, std::vector<DivisibleTask>& tasks) {
  const Int64 allRows = Int64{request.qLen} * problem.group;
  for (Int64 firstRow = 0; firstRow < allRows; firstRow += kMaxRowsPerHead) {
    const int rows = static_cast<int>(lesser<Int64>(kMaxRowsPerHead, allRows - firstRow));
    const Reach reach = reachOf(problem, request, static_cast<int>(firstRow / problem.group),
                                static_cast<int>((firstRow + rows - 1) / problem.group));
    const int band = headsPerTask(problem, roundUp(rows, kQuad), threads);
    for (int head = 0; head < problem.kvHeads; head += band) {
      const int heads = lesser(band, problem.kvHeads - head);
      tasks.push_back(divisible(problem, {request, reach, head, heads, firstRow, rows, 0, 0}));
    }
  }
}

// Reading a channel costs about as much as multiplying it with two quads of rows.
double costOf(const Problem& problem, const Task& task) {
  const int work = task.heads * (problem.dim + problem.valueDim) * (task.paddedRows() / kQuad + 2);
  return static_cast<double>(task.tokens() + kOverheadTokens) * work / 32;
}

// Where on the line each share but the last ends. A round gives every thread an equal share of half of what is left.
std::vector<double> cutsOf(double total, int threads) {
  std::vector<double> cuts;
  const int sharers = static_cast<int>(lesser<double>(threads, total / kLeastShare));
  if (sharers < 2) return cuts;
  double done = 0;
  for (int round = 1;; ++round) {
    const double left = (total - done) / sharers;
    const bool last = round == kMostRounds || left < 2 * kLeastRepeat;
    for (int share = last ? 1 : 0; share < sharers; ++share) cuts.push_back(done += last ? left : left / 2);
    if (last) return cuts;
  }
}

void addPiece(const Problem& problem, Piece piece, Schedule& schedule) {
  const int parts = piece.endPart - piece.firstPart;
  DivisibleTask& task = schedule.tasks[piece.task];
  if (parts == 0) return;
  if (parts < task.parts) {
    if (piece.firstPart == 0) task.firstPartial = schedule.partials;
    piece.partial = schedule.partials;
    schedule.partials += problem.batchInvariant ? parts : 1;
    task.partials = schedule.partials - task.firstPartial;
  }
  schedule.pieces.push_back(piece);
}

void endShare(Schedule& schedule) {
  const size_t begin = schedule.shareEnds.empty() ? 0 : schedule.shareEnds.back();
  if (schedule.pieces.size() > begin) schedule.shareEnds.push_back(schedule.pieces.size());
}

}  // namespace

int DivisibleTask::partBegin(int part) const {
  const Int64 tiles = ceilDiv(tokens(), kTileTokens);
  return static_cast<int>(lesser<Int64>(tiles * part / parts * kTileTokens, tokens()));
}

Schedule makeSchedule(const Problem& problem, int threads) {
  Schedule schedule;
  for (int index = 0; index < problem.batch; ++index) {
    addTasks(problem, loadRequest(problem, index), threads, schedule.tasks);
  }
  double total = 0;
  for (const Task& task : schedule.tasks) {
    total += costOf(problem, task);
    schedule.maxRows = greater(schedule.maxRows, task.heads * task.paddedRows());
  }

  const std::vector<double> cuts = cutsOf(total, threads);
  auto cut = cuts.begin();
  double start = 0;
  for (int index = 0; index < static_cast<int>(schedule.tasks.size()); ++index) {
    const int parts = schedule.tasks[index].parts;
    const double cost = costOf(problem, schedule.tasks[index]);
    int firstPart = 0;
    for (; cut != cuts.end() && *cut < start + cost; ++cut) {
      const int endPart = static_cast<int>(std::lround((*cut - start) / cost * parts));
      addPiece(problem, {index, firstPart, endPart, -1}, schedule);
      endShare(schedule);
      firstPart = endPart;
    }
    addPiece(problem, {index, firstPart, parts, -1}, schedule);
    start += cost;
  }
  endShare(schedule);
  return schedule;
}

}  // namespace xqa::detail::cpu

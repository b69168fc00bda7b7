#include "cpu/schedule.h"

#include <algorithm>
#include <cmath>

namespace xqa::detail::cpu {
namespace {

// Costs are in channels of KV read for one quad of rows: about 30 to a nanosecond.
constexpr double kCostWorthThreads = 200e3;
constexpr double kLeastJobCost = 300e3;
constexpr int kOverheadTokens = 32;  // what starting and finishing a task costs
constexpr int kJobsPerThread = 16;

constexpr int kInvariantPartTokens = 1024;
constexpr int kMaxInvariantParts = 32;

constexpr int kBandBytes = 2048;  // of one token's keys: two tiles of such a band fit the L2 cache
constexpr Int64 kNearbyBytes = 8192;

// Where one head's data is a short piece with the next head's behind it, a task takes a band of heads. Memory is
// much faster in long runs.
int headsPerTask(const Problem& problem, int paddedRows) {
  const Cache& cache = problem.cache;
  if (greater(std::abs(cache.k.headStride), std::abs(cache.v.headStride)) > kNearbyBytes) return 1;
  const int most = clamped(kBandBytes / (problem.dim * bytesOf(cache.type)), 1, kMaxRows / paddedRows);
  return ceilDiv(problem.kvHeads, ceilDiv(problem.kvHeads, most));
}

void addTasks(const Problem& problem, const Request& request, std::vector<CutTask>& tasks) {
  const Int64 allRows = Int64{request.qLen} * problem.group;
  for (Int64 firstRow = 0; firstRow < allRows; firstRow += kMaxRowsPerHead) {
    const int rows = static_cast<int>(lesser<Int64>(kMaxRowsPerHead, allRows - firstRow));
    const Reach reach = reachOf(problem, request, static_cast<int>(firstRow / problem.group),
                                static_cast<int>((firstRow + rows - 1) / problem.group));
    const int band = headsPerTask(problem, roundUp(rows, kQuad));
    for (int head = 0; head < problem.kvHeads; head += band) {
      tasks.push_back({{request, reach, head, lesser(band, problem.kvHeads - head), firstRow, rows}, 1, -1});
    }
  }
}

double costOf(const Problem& problem, const Task& task) {
  const int channels = task.heads * (problem.dim + problem.valueDim) * ceilDiv(task.rows, kQuad);
  return static_cast<double>(task.tokens() + kOverheadTokens) * channels;
}

int partsOf(const Problem& problem, const Task& task, double jobsWorth) {
  if (problem.batchInvariant) return clamped(task.tokens() / kInvariantPartTokens, 1, kMaxInvariantParts);
  return clamped(static_cast<int>(std::ceil(jobsWorth)), 1, greater(1, task.tokens() / kTileTokens));
}

}  // namespace

int CutTask::partBegin(int part) const {
  const Int64 tiles = ceilDiv(tokens(), kTileTokens);
  return static_cast<int>(lesser<Int64>(tiles * part / parts * kTileTokens, tokens()));
}

Schedule makeSchedule(const Problem& problem, int threads) {
  Schedule schedule;
  for (int index = 0; index < problem.batch; ++index) addTasks(problem, loadRequest(problem, index), schedule.tasks);

  double total = 0;
  for (const Task& task : schedule.tasks) total += costOf(problem, task);
  schedule.threads = total < kCostWorthThreads ? 1 : threads;
  const double jobCost =
      schedule.threads == 1 ? total : greater(total / threads / kJobsPerThread, lesser(kLeastJobCost, total / 2));

  schedule.jobs.reserve(schedule.tasks.size());
  for (int index = 0; index < static_cast<int>(schedule.tasks.size()); ++index) {
    CutTask& task = schedule.tasks[index];
    const double cost = costOf(problem, task);
    schedule.maxRows = greater(schedule.maxRows, task.heads * task.paddedRows());
    task.parts = partsOf(problem, task, cost / jobCost);
    if (task.parts == 1 || cost <= jobCost) {
      schedule.jobs.push_back({index, 0, cost});
      continue;
    }
    task.firstPartial = schedule.partials;
    schedule.partials += task.parts;
    for (int part = 0; part < task.parts; ++part) schedule.jobs.push_back({index, part, cost / task.parts});
  }
  if (schedule.threads > 1) {
    std::stable_sort(schedule.jobs.begin(), schedule.jobs.end(), [](Job a, Job b) { return a.cost > b.cost; });
  }
  return schedule;
}

}  // namespace xqa::detail::cpu

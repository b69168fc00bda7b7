#include "cpu/schedule.h"

#include <cmath>
#include <optional>

#include "cpu/kernel/mask.h"

namespace xqa::detail::cpu {
namespace {

// Costs are rough nanoseconds on one core.
constexpr double kLeastShare = 6e3;    // worth waking a thread for
constexpr double kLeastRepeat = 60e3;  // worth a thread's coming back for
constexpr int kMostRounds = 5;
constexpr int kOverheadTokens = 32;  // what starting and finishing a task costs

constexpr int kInvariantPartTokens = 1024;
constexpr int kMostInvariantParts = 32;

constexpr int kBandBytes = 8192;         // of one token's keys
constexpr int kShortTokens = 256;        // of a head, whose start-up is worth sharing with its neighbours
constexpr int kFetchBytes = 64 << 10;    // of keys, for each quad of rows
constexpr int kCrowdedBytes = 16 << 10;  // of keys, where they are fetched into the L1 cache for few rows
constexpr int kFewestTileTokens = 16;
constexpr int kCachedBytes = 8 << 20, kPageBytes = 4096;

int vectorBytes(const Problem& problem) {
  const Cache& cache = problem.cache;
  return greater(traitsOf(cache.k.type).bytesFor(problem.dim), traitsOf(cache.v.type).bytesFor(problem.valueDim));
}
Int64 headStride(const Problem& problem) { return greater(problem.cache.k.headStride, problem.cache.v.headStride); }
bool headsSideBySide(const Problem& problem) { return headStride(problem) <= 2 * vectorBytes(problem); }

// Where one head's data is a short piece with the next head's behind it, a task takes a band of heads. It then
// reads whole pages of memory, and whole lines of the page table.
int headsPerTask(const Problem& problem, const Task& task, int threads) {
  const bool liesApart = headStride(problem) > kBandBytes && task.tokens.size() > kShortTokens;
  if (liesApart || (listsTokens(problem) && problem.tokenLists.headStride != 0)) return 1;
  const int mostRows = lesser(kMaxRows, kRowFloats / greater(queryStride(problem), padded(problem.valueDim)));
  Int64 most = clamped(kBandBytes / vectorBytes(problem), 1, mostRows / task.paddedRows());
  // Sharing out heads is cheaper than merging. Side by side, though, the band sets the tile and with it the rounding.
  if (!headsSideBySide(problem)) most = lesser(most, ceilDiv<Int64>(Int64{problem.batch} * problem.kvHeads, threads));
  return ceilDiv(problem.kvHeads, ceilDiv(problem.kvHeads, static_cast<int>(most)));
}

// One row does less work on a line than it takes to fetch it ahead. That is wasted on a call that may well lie in the
// last-level cache, and gains little where each quarter of a tile fills a page, which the processor follows by itself.
// Otherwise Zen 3 did best with a few lines at a time, and Emerald Rapids with whole chunks.
Fetching fetchingFor(const Problem& problem, const Task& task) {
#ifdef XQA_X86_KERNELS
  const bool isAmd = __builtin_cpu_is("amd");
#else
  const bool isAmd = false;
#endif
  const double bytes = 2.0 * vectorBytes(problem) * task.tokens.size() * problem.kvHeads * problem.batch;
  const bool isSmall = bytes <= kCachedBytes && !problem.batchInvariant;  // the tile, and so the bits, follow from it
  const Addressing addressing = problem.cache.addressing;
  const bool streams = (addressing == Addressing::kLinear || (addressing == Addressing::kPaged && isAmd)) &&
                       kTileTokens / kQuad * vectorBytes(problem) >= kPageBytes;
  if (task.rows == 1 && isSmall && streams && !headsSideBySide(problem) && !listsTokens(problem))
    return Fetching::kNone;
  return isAmd ? Fetching::kByLines : Fetching::kByChunks;
}

// Adds a task for each band of heads.
void addTasks(const Problem& problem, DivisibleTask task, int threads, Schedule& schedule) {
  const int band = headsPerTask(problem, task, threads), tokens = task.tokens.size();
  task.parts = greater(1, problem.batchInvariant ? lesser(tokens / kInvariantPartTokens, kMostInvariantParts)
                                                 : ceilDiv(tokens, kTileTokens));
  if (givesScores(problem) && listsTokens(problem)) task.parts = 1;  // each part would write anywhere
  task.fetching = fetchingFor(problem, task);
  for (task.firstHead = 0; task.firstHead < problem.kvHeads; task.firstHead += band) {
    task.heads = lesser(band, problem.kvHeads - task.firstHead);
    task.headsPerFetch = headsSideBySide(problem) ? task.heads : 1;
    const bool crowdsL1 = task.fetching == Fetching::kByLines && task.quads() <= (task.headsPerFetch > 1 ? 8 : 1);
    const int bytes = crowdsL1 ? kCrowdedBytes : kFetchBytes * task.quads();
    const int fitting = bytes / (task.headsPerFetch * vectorBytes(problem));
    task.tileTokens = kTileTokens;
    while (task.tileTokens > greater(fitting, kFewestTileTokens)) task.tileTokens /= 2;
    schedule.tasks.push_back(task);
  }
}

// A request with a whole task of rows has nothing to gain. Company would change the bits of a batch-invariant one.
bool sharesPrefix(const Problem& problem, const Request& request) {
  return problem.cache.sharedPrefix > 0 && problem.batch > 1 && !problem.batchInvariant && !listsTokens(problem) &&
         !givesScores(problem) && request.qLen > 0 && Int64{request.qLen} * problem.group < kMaxRowsPerHead;
}

TokenSet prefixTokens(const Problem& problem, const Request& request) {
  return TokenSet::of(problem, request, 0, request.qLen - 1).within(0, problem.cache.sharedPrefix);
}

// The tokens of both, if one set can hold them and no others.
std::optional<TokenSet> unite(const TokenSet& a, const TokenSet& b) {
  const bool aHasSinks = a.sinkEnd > a.sinkBegin, bHasSinks = b.sinkEnd > b.sinkBegin;
  if (a.end != b.end || (aHasSinks && bHasSinks && a.sinkBegin != b.sinkBegin)) return std::nullopt;
  TokenSet both = aHasSinks ? a : b;
  both.begin = lesser(a.begin, b.begin);
  both.sinkBegin = lesser(both.sinkBegin, both.begin);
  both.sinkEnd = lesser(aHasSinks && bHasSinks ? greater(a.sinkEnd, b.sinkEnd) : both.sinkEnd, both.begin);
  both.commonBegin = greater(a.commonBegin, b.commonBegin);
  both.commonEnd = lesser(a.commonEnd, b.commonEnd);
  return both;
}

void addPrefixTasks(const Problem& problem, int threads, SharedPrefix& prefix) {
  const auto count = static_cast<Int64>(prefix.rows.size());
  for (Int64 next = 0; next < count;) {
    DivisibleTask task{};
    task.request = prefix.rows[next].request;
    task.tokens = prefixTokens(problem, task.request);
    task.firstRow = task.firstSharedRow = next;
    for (; next < count && task.rows < kMaxRowsPerHead; ++next, ++task.rows) {
      const std::optional<TokenSet> united = unite(task.tokens, prefixTokens(problem, prefix.rows[next].request));
      if (!united) break;
      task.tokens = *united;
    }
    addTasks(problem, task, threads, prefix.schedule);
  }
}

// A mask that the heads share is quickly searched for hidden ends, which would unbalance the threads' shares.
void trimByMask(const Problem& problem, DivisibleTask& task) {
  const Mask& mask = problem.mask;
  if (!mask.isPresent() || (problem.heads > 1 && mask.rows.headStride != 0) || listsTokens(problem)) return;
  Row rows[kMaxRowsPerHead];
  task.listOwnRows(problem, rows);
  // Models hide tokens with the lowest finite number. That weighs nothing, if the row sees any token with a higher one.
  task.hidingBias = -1e30F;
  if (mask.kind == Mask::Kind::kBool || problem.scoring == Scoring::kIndex ||
      !MaskRows(problem, task, rows).eachShows(task.tokens.commonBegin, task.tokens.commonEnd)) {
    task.hidingBias = Task{}.hidingBias;
  }
  task.tokens = MaskRows(problem, task, rows).trim(task.tokens);
}

void addRequest(const Problem& problem, const Request& request, int threads, Schedules& schedules) {
  const Int64 allRows = Int64{request.qLen} * problem.group;
  const bool shares = sharesPrefix(problem, request) && prefixTokens(problem, request).size() > 0;
  std::vector<Row>& sharedRows = schedules.prefix.rows;
  DivisibleTask task{};
  task.request = request;
  task.firstSharedRow = shares ? static_cast<Int64>(sharedRows.size()) : kNotShared;
  for (int row = 0; shares && row < allRows; ++row) {
    sharedRows.push_back({request, row / problem.group, row % problem.group});
  }

  // A score is summed by one task, which stands for the rest of a group that it has no room for.
  const int step = givesScores(problem) ? greater(kMaxRowsPerHead / problem.group, 1) * problem.group : kMaxRowsPerHead;
  for (Int64 nextRow = 0; nextRow < allRows;) {
    task.firstRow = nextRow;
    const Int64 firstQuery = task.firstRow / problem.group;
    const Int64 endRow =
        listsTokens(problem) && request.length > request.start ? (firstQuery + 1) * problem.group : allRows;
    nextRow = lesser(task.firstRow + step, endRow);
    task.rows = static_cast<int>(lesser<Int64>(kMaxRowsPerHead, nextRow - task.firstRow));
    task.tokens = TokenSet::of(problem, request, static_cast<int>(firstQuery),
                               static_cast<int>((task.firstRow + task.rows - 1) / problem.group));
    if (shares) task.tokens = task.tokens.within(problem.cache.sharedPrefix, kMaxTokens);
    trimByMask(problem, task);
    addTasks(problem, task, threads, schedules.requests);
  }
}

// Reading a channel costs about as much as multiplying it with two quads of rows, and in float32 with four.
double costOf(const Problem& problem, const Task& task) {
  const int quads = task.quads() + (problem.cache.k.type == Element::kFloat32 ? 4 : 2);
  const int work = task.heads * (problem.dim + (readsValues(problem) ? problem.valueDim : 0)) * quads;
  return static_cast<double>(task.tokens.size() + kOverheadTokens) * work / 32;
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

void cutIntoShares(const Problem& problem, int threads, Schedule& schedule) {
  double total = 0;
  for (const Task& task : schedule.tasks) {
    total += costOf(problem, task);
    schedule.maxRows = greater(schedule.maxRows, task.heads * task.paddedRows());
  }

  schedule.pieces.reserve(schedule.tasks.size());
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
}

}  // namespace

int DivisibleTask::partBegin(int part) const {
  const Int64 tiles = ceilDiv(tokens.size(), kTileTokens);
  return static_cast<int>(lesser<Int64>(tiles * part / parts * kTileTokens, tokens.size()));
}

void DivisibleTask::listOwnRows(const Problem& problem, Row* list) const {
  Row row{request, static_cast<int>(firstRow / problem.group), static_cast<int>(firstRow % problem.group)};
  for (int index = 0; index < rows; ++index) {
    list[index] = row;
    if (++row.member == problem.group) row = {request, row.query + 1, 0};
  }
}

Schedules makeSchedules(const Problem& problem, int threads) {
  Schedules schedules;
  schedules.requests.tasks.reserve(greater(problem.batch, problem.kvHeads));
  for (int index = 0; index < problem.batch; ++index)
    addRequest(problem, loadRequest(problem, index), threads, schedules);
  addPrefixTasks(problem, threads, schedules.prefix);
  cutIntoShares(problem, threads, schedules.prefix.schedule);
  cutIntoShares(problem, threads, schedules.requests);
  return schedules;
}

}  // namespace xqa::detail::cpu

#include "cuda/plan.h"

#include <algorithm>
#include <utility>

#include "cuda/grid.h"

namespace xqa::detail {
namespace {

constexpr int kQueryBytes = 2;

bool isPacked(const Problem& problem) { return problem.cuSeqlensQ.data != nullptr; }

bool givesScores(const Problem& problem) { return problem.scoring != Scoring::kNone; }

// The shared prefix gets a pass of its own where every row sees all of it, in the same way. Otherwise each request
// reads it for itself, from request 0.
bool readsPrefixOnce(const Problem& problem) {
  return problem.cache.sharedPrefix > 0 && problem.batch > 1 && !problem.batchInvariant &&
         !problem.tokenLists.present && problem.window == kMaxTokens && problem.chunk == 0 &&
         problem.seqStarts.data == nullptr && problem.alibiSlopes.data == nullptr && problem.cache.cyclicFrom < 0 &&
         !problem.mask.isPresent() && !givesScores(problem) &&
         (!problem.seesLaterTokens || problem.lookahead == kMaxTokens);
}

// The same tensor as one request's tokens. `canServe` has seen to it that they are evenly spaced.
TokenTensor flattened(const Problem& problem, TokenTensor tensor) {
  if (!isPacked(problem) && problem.maxQLen == 1) tensor.tokenStride = tensor.requestStride;
  return tensor;
}

// To the shared prefix, the whole batch's queries are one request's, without causality.
void narrowTo(Span span, Problem& problem) {
  const IndexArray boundary{nullptr, 0, 0, false, problem.cache.sharedPrefix};
  if (givesScores(problem) && problem.qv.data == nullptr) {  // values that lie in the keys are not read
    problem.cache.v = problem.cache.k;
    problem.cache.valuesInKeys = true;
    problem.valueDim = problem.dim;
  }
  if (span == Span::kAfterSharedPrefix) problem.seqStarts = boundary;
  if (span != Span::kSharedPrefix) return;
  problem.q = flattened(problem, problem.q);
  problem.qv = flattened(problem, problem.qv);
  problem.batch = 1;
  problem.maxQLen = problem.tokens;
  problem.seqLens = boundary;
  problem.cache.capacity = boundary.absent;
  problem.cache.sharedPrefix = 0;
  problem.seesLaterTokens = true;
  problem.lookahead = kMaxTokens;
  problem.cuSeqlensQ = {};
  problem.draftMask = {};
  problem.rope = {};
}

// Whether the attention kernels can read q, or qv, where it is.
bool canServe(const Problem& problem, const TokenTensor& tensor) {
  const bool evenlySpaced =
      isPacked(problem) || problem.maxQLen == 1 || tensor.requestStride == tensor.tokenStride * problem.maxQLen;
  const auto bits =
      reinterpret_cast<Int64>(tensor.data) | tensor.requestStride | tensor.tokenStride | tensor.headStride;
  return tensor.channelStride == kQueryBytes && bits % 16 == 0 && (evenlySpaced || !readsPrefixOnce(problem));
}

// A tensor in the workspace, with a vector of `bytes` for each new token and head.
TokenTensor scratchTensor(const Problem& problem, char* data, Int64 bytes, std::optional<int> heads = {}) {
  const Int64 tokenStride = bytes * heads.value_or(problem.heads);
  return {data, isPacked(problem) ? 0 : tokenStride * problem.maxQLen, tokenStride, bytes, kQueryBytes};
}

Int64 prefixResultBytes(const Problem& problem) { return 4 * partialPitch(problem.valueDim); }

Int64 runningScoreBytes(const Problem& problem) {
  return 4 *
         roundUp<Int64>(problem.tokenLists.present ? problem.tokenLists.length : problem.cache.capacity, kTileTokens);
}

AppendParams appendParams(const Problem& problem, const Plan& plan) {
  const Cache& cache = problem.cache;
  const CacheTensor unscaled{nullptr, 0, 0, 0, problem.type, {nullptr, 0, 0, 1}, {}};
  AppendParams params{problem,
                      {{problem.appends ? problem.kvHeads : 0, problem.dim, true, problem.newK, {}, cache.k},
                       {problem.appends && !cache.valuesInKeys ? problem.kvHeads : 0,
                        problem.valueDim,
                        false,
                        problem.newV,
                        {},
                        cache.v},
                       {plan.qOffset ? problem.heads : 0, problem.dim, true, problem.q, {}, unscaled},
                       {plan.qvOffset ? problem.heads : 0, problem.valueDim, false, problem.qv, {}, unscaled}},
                      0,
                      1,
                      nullptr};
  for (const Move& move : params.moves) {
    params.vectors += move.vectors;
    if (move.vectors > 0)
      params.warpsPerVector = std::max(params.warpsPerVector, ceilDiv(move.channels, kAppendWarpChannels));
  }
  return params;
}

class Planner {
 public:
  Planner(const Problem& problem, const PlanTarget& target) : problem_(problem), target_(target) {}

  Plan make() && {
    plan_.launches.reserve(3);  // to append, attend and merge
    if (problem_.attends) reserveQueries();
    addAppend();
    if (givesScores(problem_)) {
      addScores();
    } else if (problem_.attends && readsPrefixOnce(problem_)) {
      plan_.prefixResultsOffset = reserveForRows(prefixResultBytes(problem_));
      addPasses(Span::kSharedPrefix);
      addPasses(Span::kAfterSharedPrefix);
    } else if (problem_.attends) {
      addPasses(Span::kAll);
    }
    if (problem_.tokens == 0) plan_.launches.clear();
    return std::move(plan_);
  }

 private:
  size_t reserve(Int64 bytes) {
    return std::exchange(plan_.workspaceBytes, plan_.workspaceBytes + roundUp<Int64>(bytes, 256));
  }
  size_t reserveForRows(Int64 bytes) { return reserve(bytes * problem_.tokens * problem_.heads); }

  void reserveQueries() {
    if (problem_.rope.pairs > 0 || !canServe(problem_, problem_.q))
      plan_.qOffset = reserveForRows(kQueryBytes * problem_.dim);
    if (problem_.qv.data != nullptr && !canServe(problem_, problem_.qv)) {
      plan_.qvOffset = reserveForRows(kQueryBytes * problem_.valueDim);
    }
  }

  void addLaunch(const KernelSpec& spec, Int64 x, Int64 y, int threads, int sharedBytes) {
    plan_.launches.push_back({spec,
                              {static_cast<unsigned>(x), static_cast<unsigned>(y)},
                              static_cast<unsigned>(threads),
                              static_cast<unsigned>(sharedBytes),
                              plan_.passes.size()});
  }

  void addAppend() {
    if (problem_.batch == 0 || (!problem_.appends && !plan_.qOffset && !plan_.qvOffset)) return;
    const AppendParams params = appendParams(problem_, plan_);
    const int blockVectors = std::max(1, 4 / params.warpsPerVector);
    addLaunch(appendSpec(target_.arch), problem_.tokens, std::min(ceilDiv(params.vectors, blockVectors), 256),
              blockVectors * params.warpsPerVector * kWarpSize, 0);
  }

  // Only a table can turn out faulty on the way, and that is rare, so the last launch has one block for each request.
  void addScores() {
    const Int64 chunks = Int64{problem_.maxQLen} * problem_.kvHeads * ceilDiv(problem_.cache.capacity, kBlankSlots);
    const Int64 height = std::clamp<Int64>(chunks, 1, ceilDiv(16 * target_.smCount, problem_.batch + 1));
    addLaunch(blankSpec(target_.arch), problem_.batch + (isPacked(problem_) ? 1 : 0), height, kBlankThreads, 0);
    addPasses(Span::kAll);
    if (problem_.group > plan_.launches.back().spec.shape.rows) {
      plan_.runningScoresOffset = reserve(runningScoreBytes(problem_) * problem_.tokens * problem_.kvHeads);
    }
    plan_.lostTokensOffset = reserve(problem_.batch * Int64{sizeof(int)});
    if (problem_.cache.addressing != Addressing::kLinear && problem_.batch > 0) {
      addLaunch(blankSpec(target_.arch), problem_.batch, 1, kBlankThreads, 0);
    }
  }

  // In a mixed batch the decodes get a pass of their own, or one chunk would move them all to the kernel for 64 rows.
  void addPasses(Span span) {
    Problem problem = problem_;
    narrowTo(span, problem);
    // The row tile decides the order of sums, so for batch invariance it must not follow the longest query.
    const bool oneQueryEach = problem.batchInvariant || problem.tokenLists.present;
    const AttentionShape widest = shapeOf(problem, oneQueryEach ? 1 : problem.maxQLen);
    int fewestQueries = 1;
    if (widest.rows >= 32 && problem.tokens < Int64{problem.batch} * problem.maxQLen && problem.batch > 1) {
      const int usual = (problem.tokens - problem.maxQLen) / (problem.batch - 1);  // more than one, with drafts
      const AttentionShape narrow = shapeOf(problem, Int64{usual} * problem.group <= 16 ? usual : 1);
      if (narrow.rows < widest.rows) {
        fewestQueries = narrow.rows / problem.group + 1;
        addPass(span, problem, narrow, 1, fewestQueries - 1);
      }
    }
    addPass(span, problem, widest, fewestQueries, problem.maxQLen);
  }

  void addPass(Span span, const Problem& problem, const AttentionShape& shape, int fewestQueries, int mostQueries) {
    const KernelSpec spec = chooseKernel(problem, shape, target_, plan_.note);
    Grid grid = gridFor(problem, target_, spec, fewestQueries, mostQueries);
    grid.schedule.givesPrefixResults = span == Span::kSharedPrefix;
    grid.schedule.answersEmpty = span != Span::kSharedPrefix && fewestQueries == 1;
    if (spec.isHopper()) {
      const auto maps = tensorMapsFor(problem, spec);
      plan_.tensorMaps.assign(maps.begin(), maps.end());
    }
    const size_t splits = reserve(grid.schedule.cuts == Cuts::kEven ? grid.slots * Int64{sizeof(Split)} : 0);
    const size_t partials = reserve(grid.slots * grid.schedule.slotRows * partialPitch(problem.valueDim) * 4);
    for (int wave = 0; wave < grid.waves; ++wave) {
      grid.schedule.followsOwnLaunch = !plan_.launches.empty();
      addLaunch(spec, grid.blocks, 1, spec.threads(), spec.sharedBytes());
      if (grid.mergeColumns > 0)
        addLaunch(mergeSpec(target_.arch), grid.mergeColumns, grid.mergeHeight, kMergeThreads, 0);
      plan_.passes.push_back({span, grid.schedule, splits, partials});
      grid.schedule.firstRequest += grid.schedule.requests;
      grid.schedule.answersEmpty = false;
    }
  }

  const Problem& problem_;
  const PlanTarget& target_;
  Plan plan_;
};

// Where the append kernel copies q or qv to, if it does.
TokenTensor stagedQueries(const Problem& problem, char* workspace, std::optional<size_t> offset, int dim) {
  return offset ? scratchTensor(problem, workspace + *offset, kQueryBytes * dim) : TokenTensor{};
}

AttentionParams attentionParams(const Problem& problem, const Plan& plan, const Pass& pass, char* workspace) {
  AttentionParams params{problem, pass.schedule};
  if (plan.qOffset) params.problem.q = stagedQueries(problem, workspace, plan.qOffset, problem.dim);
  if (plan.qvOffset) params.problem.qv = stagedQueries(problem, workspace, plan.qvOffset, problem.valueDim);
  narrowTo(pass.span, params.problem);
  params.schedule.splits = reinterpret_cast<Split*>(workspace + pass.splitsOffset);
  params.schedule.partials = reinterpret_cast<float*>(workspace + pass.partialsOffset);
  params.schedule.lostTokens = reinterpret_cast<int*>(workspace + plan.lostTokensOffset);
  params.schedule.runningScores =
      scratchTensor(problem, workspace + plan.runningScoresOffset, runningScoreBytes(problem), problem.kvHeads);
  if (pass.span != Span::kAll) {
    params.schedule.prefixResults =
        scratchTensor(problem, workspace + plan.prefixResultsOffset, prefixResultBytes(problem));
  }
  return params;
}

}  // namespace

Plan makePlan(const Problem& problem, const PlanTarget& target) { return Planner(problem, target).make(); }

void forEachLaunch(const Problem& problem, const Plan& plan, void* workspace, const std::vector<TensorMap>& maps,
                   int* dropped, const std::function<void(const Launch& launch, void* argument)>& launch) {
  char* const scratch = static_cast<char*>(workspace);
  for (const Launch& each : plan.launches) {
    if (each.spec.kind == KernelKind::kAppend) {
      AppendParams params = appendParams(problem, plan);
      params.moves[2].scratch = stagedQueries(problem, scratch, plan.qOffset, problem.dim);
      params.moves[3].scratch = stagedQueries(problem, scratch, plan.qvOffset, problem.valueDim);
      params.dropped = dropped;
      launch(each, &params);
      continue;
    }
    if (each.spec.kind == KernelKind::kBlank) {
      BlankParams params{problem, reinterpret_cast<int*>(scratch + plan.lostTokensOffset), each.pass > 0};
      launch(each, &params);
      continue;
    }
    AttentionParams params = attentionParams(problem, plan, plan.passes[each.pass], scratch);
    if (each.spec.isHopper()) {
      HopperParams hopper{maps[0], maps[1], params};
      launch(each, &hopper);
    } else {
      launch(each, &params);
    }
  }
}

}  // namespace xqa::detail

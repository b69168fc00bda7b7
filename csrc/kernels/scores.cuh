// Attention's other ending: each token's logits, summed over the heads of a group. A unit holds whole queries, so each
// sum has one writer and a fixed order. Slots that a query does not see keep what blank.cuh put there.
#pragma once

#include "kernels/mma_attention.cuh"
#include "kernels/vector_copier.cuh"

namespace xqa::detail {

class TokenScores : MmaLogits {
 public:
  // Every computing warp must call this. The piece has whole queries, or a row tile of one whose group is larger.
  XQA_INLINE TokenScores(const AttentionParams& params, const Piece& piece)
      : MmaLogits(params.problem, piece), scores_(params.problem.scores), length_(piece.request.length) {
    const Problem& problem = params.problem;
    const Unit& unit = piece.unit;
#pragma unroll
    for (int i = 0; i < Layout::kRows; ++i) {
      const Row row = rowOf(problem, unit, lesser(Layout::row(i), unit.rows - 1));
      const Element type = has(kIndexScores) ? problem.headWeightType : Element::kFloat32;
      given_[i] = widenFloat(
          type, loadFloatCode(type, addressOf(has(kIndexScores) ? problem.headWeights : problem.lse, unit, row)));
      if (has(kAttentionScores)) given_[i] = maxOrNaN(given_[i] * kLogitUnit, kNoReference);
    }
    const Row first = rowOf(problem, unit, 0), last = rowOf(problem, unit, unit.rows - 1);
    queries_ = last.query - first.query + 1;
    spans_ = lesser(problem.group, unit.rows) / kSpan;
    resumes_ = first.head != unit.kvHead * problem.group;
    pauses_ = last.head != (unit.kvHead + 1) * problem.group - 1;
    hasMoreSpans_ = kept<int>(spans_ > 1 || resumes_ || pauses_);
    to_ = kept(addressOf(scores_, unit, {first.query + ownQuery(), unit.kvHead}));
    running_ = reinterpret_cast<float*>(addressOf(params.schedule.runningScores, unit, {first.query, unit.kvHead}));
  }

  template <int kStageTiles>
  XQA_INLINE void attend(const Stage<kStageTiles>& stage, const int (&firstPlaces)[1]) {
    if (hasRows_) {
      Scores products;
      multiply(stage, products);
      if constexpr (kSlices == 1 && kStageTiles > 0) {
        sumSpans(stage, firstPlaces[0], products);
      } else {
        const SliceExchange exchange{};
        exchange.giveProducts(products);
        if (exchange.hasBlock()) {
          float sums[2][2];
          exchange.takeSums(sums);
          sumSpans(stage, firstPlaces[0], sums);
        }
      }
    }
    syncTeam();
    sumGroups(stage, firstPlaces[0]);
  }

 private:
  // So many rows share a query and a warp, and are summed in registers. A lane holds kLaneRows of them.
  static constexpr int kSpan = kGeometry.spanRows(), kLaneRows = greater(lesser(kSpan, 2), kSpan / 4);
  static constexpr int kTurnQueries = kTeamThreads / kTileTokens;
  // The index score of rows that do not see the token. Any other sum begins at +0, so only two of these add up to it.
  static constexpr unsigned kUnseen = 0x80000000;

  XQA_INLINE static int ownQuery() { return threadInTeam() / kTileTokens; }

  // Tokens t and t + 8 lie side by side, as a lane holds them.
  XQA_INLINE static float* spanSums(int span) {
    constexpr int kOffset = kGeometry.spanOffset();
    return &sharedAt<float>(kOffset) + (teamIndex() * (kRowTile / kSpan) + span) * kTileTokens;
  }

  // Of a lane's rows of the span at `first`, for its `j`th token.
  template <typename Products>
  XQA_INLINE float sumOfRows(const Products& logits, int first, int j) const {
    float sum = has(kIndexScores) ? 0.f : -0.f, largest = logits[first][j];
#pragma unroll
    for (int i = first; i < first + kLaneRows; ++i) {
      const float logit = logits[i][j];
      sum = has(kIndexScores) ? fmaf(given_[i], maxOrNaN(logit, 0), sum) : sum + weightOf(logit - given_[i]);
      if (i > first) largest = maxOrNaN(largest, logit);
    }
    return has(kIndexScores) && largest == -infinity() ? __uint_as_float(kUnseen) : sum;
  }

  template <typename Products>
  XQA_INLINE void sumSpans(const Stage<1>& stage, int firstPlace, Products& logits) const {
    logits_.convert(logits, 0, stage, firstPlace);
#pragma unroll
    for (int first = 0; first < Layout::kRows; first += kLaneRows) {
      float2 sums{sumOfRows(logits, first, 0), sumOfRows(logits, first, 1)};
#pragma unroll
      for (int lanes = 1; lanes < kSpan / kLaneRows; lanes *= 2) {
        sums = {sums.x + shuffleXor(sums.x, lanes), sums.y + shuffleXor(sums.y, lanes)};
      }
      reinterpret_cast<float2*>(spanSums(Layout::row(first) / kSpan))[Layout::token(0)] = sums;
    }
  }

  // A thread takes one token of one query in each turn.
  XQA_INLINE void sumGroups(const Stage<1>& stage, int firstPlace) const {
    const int index = laneIndex() % kTileTokens, place = firstPlace + index;
#pragma unroll
    for (int query = 0; query < kRowTile / kSpan; query += kTurnQueries) {
      if (query + ownQuery() >= queries_) return;
      const float* spans = spanSums((query + ownQuery()) * spans_) + index % 8 * 2 + index / 8;
      float sum = spans[0];
      if (hasMoreSpans_) {
#pragma unroll 1
        for (int span = 1; span < spans_; ++span) sum += spans[span * kTileTokens];
        if (resumes_) sum += running_[place];
        if (pauses_) {
          running_[place] = sum;
          return;
        }
      }
      const unsigned token = has(kLists) ? stage.listedToken(index) : place;
      char* to = to_ + query * scores_.tokenStride + token * scores_.channelStride;
      if (has(kIndexScores) ? __float_as_uint(sum) != kUnseen : token < length_) *reinterpret_cast<float*>(to) = sum;
    }
  }

  const TokenTensor& scores_;
  unsigned length_;
  float given_[Layout::kRows];  // the row's head weight, or its lse
  int queries_, spans_;         // the latter of each query
  bool resumes_, pauses_;       // its group has earlier row tiles; later ones
  bool hasMoreSpans_;
  char* to_;
  float* running_;
};

}  // namespace xqa::detail

// The two products for several quads of rows, which share operands that lie in memory.
#pragma once

#include "cpu/kernel/products.h"

namespace xqa::detail::cpu {

// On vectors. A path with a matrix unit specialises it.
template <typename Math>
class ManyRows {
  using P = Products<Math>;
  using Floats = typename Math::Floats;
  static constexpr int kLanes = P::kLanes, kSpan = P::kSpan, kSpanBytes = P::kSpanBytes, kSums = P::kSums;
  static constexpr int kSpanChannels = P::kSpanChannels, kOperandBytes = P::kOperandBytes, kPerWord = P::kPerWord;
  static constexpr int kSlab = kSums / kQuad;  // vectors of each row's channels in one pass over a tile

 public:
  static constexpr bool kServesAll = false;  // rows, so that no reader's own products are needed
  static constexpr int kKeyTokens = kBlockTokens, kKeyChannels = P::kVectorChannels;  // the steps of `score`

  static constexpr float kSlack = 0;  // by which a logit may exceed its row's maximum, so that the sums need no decay

  // For one vector of a key or value.
  static XQA_INLINE int work(int quads) { return quads * kQuad; }

  // A head's queries are [pair of quads][span][quad] vectors.
  static XQA_INLINE void packQuery(const char* operands, int row, int dim, int quads, float* packed) {
    const int spans = dim / kSpanChannels, quad = row / kQuad, together = quad == (quads & ~1) ? 1 : 2;
    packed += (quad & ~1) * spans * kLanes + quad % 2 * kLanes + row % kQuad * kSpan;
    for (int first = 0; first < spans; first += kQuad, operands += kQuad * kSpanBytes) {
      XQA_UNROLL for (int span = 0; span < kQuad; ++span, packed += together * kLanes) {
        __builtin_memcpy(packed, operands + span * kSpanBytes, kSpanBytes);
      }
    }
  }

  // Whether `score` can take so many operands where they lie.
  static XQA_INLINE bool reaches(const char* const* /*keys*/, unsigned /*tokens*/) { return true; }

  // Each span of a key is broadcast against them, which leaves only a span's lanes to add up.
  static XQA_INLINE void score(const char* const* keys, const Stretch& stretch, unsigned token, const float* queries,
                               int dim, int quads, Scores to, Prefetcher& prefetcher) {
    for (; quads >= 2; quads -= 2, queries += 2 * kQuad * dim / kPerWord, to.scores += 2 * kQuadScores) {
      for (int part = 0; part < kBlockTokens; part += kSums / 2) {
        scoreSpans<2, kSums / 2>(keys + part, stretch, token + part, queries, to, prefetcher);
      }
    }
    if (quads == 1) scoreSpans<1, kBlockTokens>(keys, stretch, token, queries, to, prefetcher);
  }

  // Two vectors of a quad's weights, from this token on.
  static XQA_INLINE void packWeights(Floats low, Floats high, unsigned token, char* quad) {
    if constexpr (P::kWeightSpan > kSpan) P::V::interleave(low, high);
    Math::storeOperands(quad + token * kQuad * kOperandBytes, low, high);
  }

  // For up to kChannelStep channels that ProductsOf::stageValues has left in `staged`.
  XQA_APART static void weigh(float* staged, const Stretch& stretch, const Sums& to, Prefetcher& prefetcher) {
    for (int quad = 0; quad < to.quads; ++quad) {
      for (unsigned channel = stretch.first; channel < stretch.end; channel += kSlab * kLanes) {
        const float* slab = staged + (channel - stretch.first);
        if (stretch.end - channel >= kSlab * kLanes) {
          P::template weigh<kSlab>(StagedValues<kSlab>{slab}, stretch, channel, quad, to, prefetcher);
        } else {
          P::template weigh<2>(StagedValues<2>{slab}, stretch, channel, quad, to, prefetcher);
        }
      }
    }
  }

 private:
  template <int kQuads, int kTokens>
  XQA_APART static void scoreSpans(const char* const* keys, const Stretch& stretch, Int64 first, const float* queries,
                                   const Scores& shared, Prefetcher& prefetcher) {
    prefetcher.advance((stretch.end - stretch.first) / kSpanChannels * kQuads * kTokens);
    Floats sums[kQuads][kTokens] = {};
    // One counter indexes everything, or the keys' addresses would not all fit in registers.
    const Int64 last = stretch.first * kOperandBytes;
    Int64 offset = stretch.end * kOperandBytes;
    do {
      offset -= kQuad * kSpanBytes;
      XQA_UNROLL for (int span = 0; span < kQuad * kSpanBytes; span += kSpanBytes) {
        Floats query[kQuads];
        XQA_UNROLL for (int quad = 0; quad < kQuads; ++quad) {
          query[quad] = P::V::loadOnce(queries + (offset + span) * kQuads + quad * kLanes);
        }
        XQA_UNROLL for (int token = 0; token < kTokens; ++token) {
          const Floats key = Math::splatSpan(keys[token] + offset + span);
          XQA_UNROLL for (int quad = 0; quad < kQuads; ++quad) {
            sums[quad][token] = Math::multiplyAdd(query[quad], key, sums[quad][token]);
          }
        }
      }
    } while (offset != last);
    XQA_UNROLL for (auto& ofQuad : sums) XQA_UNROLL for (Floats& sum : ofQuad) sum = P::V::pinned(sum);
    Scores to = shared;
    XQA_UNROLL for (int quad = 0; quad < kQuads; ++quad, to.scores += kQuadScores) {
      XQA_UNROLL for (int token = 0; token < kTokens; token += kSpan) {
        P::put(to, first + token, P::V::transposeSums(sums[quad] + token));
      }
    }
  }

  template <int kVectors>
  struct StagedValues {
    const float* staged;
    XQA_INLINE void operator()(Int64 token, Floats* vectors) const {
      XQA_UNROLL for (int vector = 0; vector < kVectors; ++vector) {
        vectors[vector] = load<Floats>(staged + token * (kChannelStep / kPerWord) + vector * kLanes);
      }
    }
  };
};

}  // namespace xqa::detail::cpu

// From dot products to logits in base 2: scale, softcap, ALiBi, mask.
#pragma once

#include "kernels/queries.cuh"
#include "kernels/schedule.cuh"

namespace xqa::detail {

// `Layout` says which of a warp's rows and of a tile's tokens each lane holds.
template <typename Layout>
class Logits {
 public:
  XQA_INLINE Logits(const Problem& problem, const Piece& piece, const Queries& queries)
      : problem_(problem), piece_(piece) {
    const Unit& unit = piece.unit;
    const float scale = problem.scale * problem.cache.k.scaleOf(unit.kvHead) * widenedScale(kCacheType);
#pragma unroll
    for (int i = 0; i < Layout::kRows; ++i) {
      scales_[i] = kHasSoftcap ? scale / problem.softcap : scale * kLog2E;
      if constexpr (kMathType != kQueryType) {
        scales_[i] *= __shfl_sync(kAllLanes, queries.scales[i / 2], Layout::row(i) % 8 * 4);
      }
      const Row row = unit.row(problem, lesser(firstRowOfWarp() + Layout::row(i), unit.rows - 1));
      queries_[i] = row.query;
      // A faulty request has no tiles, and may have more queries than the draft mask has rows.
      positions_[i] = piece.tiles.count > 0 ? position(unit.request.prefix() + row.query) : 0;
      if constexpr (kHasAlibi) slopes_[i] = loadFloat(problem.alibiSlopes, 0, row.head) * kLog2E;
    }
  }

  // Converts, in place, the products of the `tile`th tile that `products` holds.
  template <int kTokens>
  XQA_INLINE void convert(float (&products)[Layout::kRows][kTokens], int tile, int firstToken) const {
    // Not fused with the softmax's subtraction, which must cancel the largest logit exactly however large it is.
#pragma unroll
    for (int i = 0; i < Layout::kRows; ++i) {
#pragma unroll
      for (int j = tile * Layout::kTokens; j < (tile + 1) * Layout::kTokens; ++j) {
        products[i][j] = __fmul_rn(products[i][j], scales_[i]);
        if constexpr (kHasSoftcap) products[i][j] = __fmul_rn(tanhf(products[i][j]), problem_.softcap * kLog2E);
      }
    }
    if constexpr (kHasAlibi) {
      forEach(products, tile, firstToken,
              [&](float& x, int i, int, int distance) { x -= slopes_[i] * static_cast<float>(abs(distance)); });
    }
    if (piece_.reach.allSee(firstToken, kTileTokens)) return;
    forEach(products, tile, firstToken, [&](float& x, int i, int token, int distance) {
      if (!sees<kHasDraftMask>(problem_, piece_.unit.request, queries_[i], token, distance)) x = -infinity();
    });
  }

 private:
  // Only ALiBi and a window tell a draft's depth from its index, and finding the depth is slow.
  XQA_INLINE int position(int token) const {
    if (!kHasAlibi && problem_.window == kMaxTokens) return token;
    return positionOf<kHasDraftMask>(problem_, piece_.unit.request, token);
  }

  // Calls `visit(product, row, token, distance)`.
  template <int kTokens, typename Visit>
  XQA_INLINE void forEach(float (&products)[Layout::kRows][kTokens], int tile, int firstToken, Visit visit) const {
    // A draft's position takes a walk along its row of the mask, so each lane walks one and shares it.
    const int lanePosition = position(firstToken + laneIndex() % kTileTokens);
#pragma unroll
    for (int j = 0; j < Layout::kTokens; ++j) {
      const int token = firstToken + Layout::token(j);
      const int at = kHasDraftMask ? shuffle(lanePosition, Layout::token(j)) : token;
#pragma unroll
      for (int i = 0; i < Layout::kRows; ++i) {
        visit(products[i][tile * Layout::kTokens + j], i, token, positions_[i] - at);
      }
    }
  }

  const Problem& problem_;
  const Piece& piece_;
  float scales_[Layout::kRows], slopes_[Layout::kRows];
  int queries_[Layout::kRows], positions_[Layout::kRows];
};

}  // namespace xqa::detail

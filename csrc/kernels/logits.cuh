// From scaled dot products to logits, in kLogitUnit: softcap, ALiBi, the caller's mask, and what a query sees.
#pragma once

#include "kernels/mask.cuh"

namespace xqa::detail {

// What to multiply q.k by. Not in an FMA with the softmax's subtraction, though, which must cancel the largest logit
// exactly however large it is.
XQA_INLINE float logitScale(const Problem& problem) {
  return has(kSoftcap) ? problem.scale / problem.softcap : problem.scale * kLogitUnit;
}

// `Layout` says which of the unit's rows and of a tile's tokens each lane holds.
template <typename Layout>
class Logits {
 public:
  XQA_INLINE Logits(const Problem& problem, const Piece& piece) : problem_(problem), piece_(piece) {
#pragma unroll
    for (int i = 0; i < Layout::kRows; ++i) {
      if constexpr (kKeepsSights) sights_[i] = findSight(i);
      if constexpr (has(kAlibi))
        slopes_[i] = loadFloat(problem.alibiSlopes, piece.request.index, row(i).head) * kLogitUnit;
      if constexpr (has(kRowMask | kBias)) maskRows_[i] = MaskRow(problem, piece.unit, Layout::row(i));
    }
  }

  // Converts, in place, the `tile`th of the tiles that `products` holds.
  template <int kTiles, int kTokens>
  XQA_INLINE void convert(float (&products)[Layout::kRows][kTokens], int tile, const Stage<kTiles>& stage,
                          int firstPlace) const {
    const auto forEach = [&](auto visit) {
      const auto tokenAt = [&](int index) { return has(kLists) ? stage.listedToken(index) : firstPlace + index; };
      // A draft's position takes a walk along its row of the mask, so each lane walks one and shares it.
      const int lanePosition = has(kDraftMask) ? position(tokenAt(laneIndex() % kTileTokens)) : 0;
#pragma unroll
      for (int j = 0; j < Layout::kTokens; ++j) {
        const int token = tokenAt(Layout::token(j));
        const int at = has(kDraftMask) ? shuffle(lanePosition, Layout::token(j)) : token;
#pragma unroll
        for (int i = 0; i < Layout::kRows; ++i) visit(products[i][tile * Layout::kTokens + j], i, token, at);
      }
    };
    if constexpr (has(kSoftcap)) {
#pragma unroll
      for (int k = 0; k < Layout::kRows * Layout::kTokens; ++k) {
        float& x = products[k / Layout::kTokens][tile * Layout::kTokens + k % Layout::kTokens];
        x = __fmul_rn(tanhf(x), problem_.softcap * kLogitUnit);
      }
    }
    if constexpr (has(kAlibi)) {
      forEach([&](float& x, int i, int, int at) { x -= slopes_[i] * static_cast<float>(abs(sight(i).position - at)); });
    }
    if constexpr (has(kSharedMask)) {
      const unsigned shown = stage.shownTile().tokens >> Layout::token(0);
      forEach([&](float& x, int, int token, int) {
        if ((shown >> (token - firstPlace - Layout::token(0)) & 1) == 0) x = -infinity();
      });
    } else if constexpr (has(kMask)) {
      forEach([&](float& x, int i, int token, int) { x = maskRows_[i].applied(problem_.mask, token, x); });
    }
    if (!has(kLists) && piece_.tokens.allSee(firstPlace, kTileTokens)) return;
    forEach([&](float& x, int i, int token, int at) {
      const bool seen =
          has(kLists) ? token != kNoToken : sight(i).template sees<kOptions>(problem_, piece_.request, token, at);
      if (!seen) x = -infinity();
    });
  }

 private:
  // Only ALiBi, chunks and a window tell a draft's depth from its index, and finding the depth is slow.
  XQA_INLINE int position(int token) const {
    if (!has(kAlibi | kChunks) && problem_.window == kMaxTokens) return token;
    return positionOf<kOptions>(problem_, piece_.request, token);
  }

  XQA_INLINE Row row(int i) const { return rowOf(problem_, piece_.unit, lesser(Layout::row(i), piece_.unit.rows - 1)); }

  XQA_INLINE Sight findSight(int i) const {
    const int query = row(i).query, at = position(piece_.request.prefix() + query);
    return {query, at, chunkAround<kOptions>(problem_, piece_.request, at)};
  }

  // Without these options a sight is quickly found and rarely needed, and so not worth its registers.
  static constexpr bool kKeepsSights = has(kDraftMask | kAlibi | kChunks);
  XQA_INLINE Sight sight(int i) const { return kKeepsSights ? sights_[i] : findSight(i); }

  const Problem& problem_;
  const Piece& piece_;
  Sight sights_[Layout::kRows];
  float slopes_[Layout::kRows];
  MaskRow maskRows_[Layout::kRows];
};

}  // namespace xqa::detail

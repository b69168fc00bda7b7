// A warp's slice of a tile's keys or values, as the 16 x 16 operands of mma.sync: tokens by channels, or transposed.
#pragma once

#include "kernels/token_scales.cuh"

namespace xqa::detail {

template <typename Side, bool kTransposed>
class Operands {
 public:
  using Widened = Widening<Side::kType>;
  static constexpr int kPairs = Widened::kPairs, kSteps = Side::kLoads * kPairs;

  // A load brings two halves of 16 bytes. This is the first channel of a lane's word of one. Slices take turns at
  // loads.
  XQA_INLINE static unsigned channelOf(int load, int half) {
    const int own = kTransposed ? laneIndex() / 4 * kPairs : laneIndex() % 4 * 2 * kPairs;
    return (load * kSlices + sliceIndex()) * Side::kLoadChannels + half * Side::kLoadChannels / 2 + own;
  }

  // Calls `visit(step, operand)`. Channels come in the order of the words' pairs, which is all the same to a dot
  // product if the queries follow it. Returns flags for anyFlaggedNaN.
  template <int kTiles, typename Visit>
  XQA_INLINE unsigned forEachStep(const Stage<kTiles>& stage, int scaleExponent, Visit visit) const {
    const auto panels = stage.template panels<Side>();
    unsigned flags = 0;
#pragma unroll
    for (int load = 0; load < Side::kLoads; ++load) {
      const int byte = load * kSlices * kLoadBytes;
      unsigned words[4], pairs[2][2 * kPairs];  // of the early tokens, and of the late
      loadMatrices<kTransposed>(words, panels.address(origin_, 0, byte / panels.kWidth, byte % panels.kWidth));
#pragma unroll
      for (int matrix = 0; matrix < 4; ++matrix) {
        unsigned* to = &pairs[tokenHalf(matrix)][byteHalf(matrix) * kPairs];
        Widened::template widen<kTransposed>(words[matrix], to);
        Widened::flagNaNs(words[matrix], flags);
      }
      if constexpr (TileScales<Side>::kOfOperands) scale(stage, load, scaleExponent, pairs, flags);
#pragma unroll
      for (int step = 0; step < kPairs; ++step) {
        const unsigned *early = &pairs[0][2 * step], *late = &pairs[1][2 * step];
        visit(load * kPairs + step,
              {early[0], kTransposed ? early[1] : late[0], kTransposed ? late[0] : early[1], late[1]});
      }
    }
    return flags;
  }

 private:
  // The order of the four matrices puts 16-bit words in the registers where the operand wants them.
  XQA_INLINE static constexpr int tokenHalf(int matrix) { return kTransposed ? matrix / 2 : matrix % 2; }
  XQA_INLINE static constexpr int byteHalf(int matrix) { return kTransposed ? matrix % 2 : matrix / 2; }

  XQA_INLINE static void scale(const Stage<1>& stage, int load, int exponent, unsigned (&pairs)[2][2 * kPairs],
                               unsigned& flags) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int token = 8 * half + (kTransposed ? laneIndex() % 4 * 2 : laneIndex() / 4);
      unsigned multipliers[2];
      TileScales<Side>(stage).multipliers(token, token + (kTransposed ? 1 : 0), channelOf(load, 0), exponent,
                                          multipliers, flags);
#pragma unroll
      for (int i = 0; i < 2 * kPairs; ++i)
        pairs[half][i] = multiplyFloat16Pairs(pairs[half][i], multipliers[i / kPairs]);
    }
  }

  // The row that this lane names to ldmatrix.
  unsigned origin_ = Stage<1>::PanelsOf<Side>::origin(laneIndex() % 8 + 8 * tokenHalf(laneIndex() / 8),
                                                      sliceIndex() * kLoadBytes + 16 * byteHalf(laneIndex() / 8));
};

}  // namespace xqa::detail

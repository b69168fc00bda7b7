// Attention for 64 rows over a whole stage, on wgmma. The tensor cores read queries, keys and values straight from
// shared memory, once for a warpgroup's four warps, and the weights never leave the registers. Latent attention has two
// warpgroups, each with half of the channels of both products.
#pragma once

#include "kernels/logits.cuh"
#include "kernels/ptx_hopper.cuh"
#include "kernels/softmax.cuh"

namespace xqa::detail {

struct WgmmaLayout {
  static constexpr int kRows = 2;
  static constexpr int kTokens = 4;
  static constexpr int kRowLanes = 4, kRowLaneStride = 1;  // the lanes that share a row

  XQA_INLINE static int row(int i) { return firstRowOfWarp() + laneIndex() / 4 + 8 * i; }
  XQA_INLINE static int token(int j) { return j / 2 * 8 + laneIndex() % 4 * 2 + j % 2; }
};

class WgmmaAttention {
 public:
  static constexpr int kTiles = kGeometry.stageTiles();

  // Every computing warp must call this.
  XQA_INLINE WgmmaAttention(const Problem& problem, const Piece& piece)
      : logits_(problem, piece), scale_(logitScale(problem) * problem.cache.k.factor.of(piece.unit.kvHead)) {
    copyQueries(problem, piece.unit);
  }

  XQA_INLINE void attend(const Stage<kTiles>& stage, const int (&firstPlaces)[kTiles]) {
    Scores scores = {};
    multiplyKeys(stage.panels<Keys>(), scores);
    if constexpr (kSlices > 1) addOtherSlice(scores);
#pragma unroll
    for (auto& row : scores) {
#pragma unroll
      for (float& score : row) score = __fmul_rn(score, scale_);
    }
#pragma unroll
    for (int tile = 0; tile < kTiles; ++tile) logits_.convert(scores, tile, stage, firstPlaces[tile]);
    softmax_.weigh(scores, [&](int row, float factor) {
#pragma unroll
      for (float& sum : sums_[row]) sum *= factor;
    });
    multiplyValues(stage.panels<Values>(), scores);
  }

  XQA_INLINE void finish() {}

  XQA_INLINE void store(const ScratchRows& scratch, bool faulty) const {
    if (sliceIndex() == 0) softmax_.store(scratch, faulty);
#pragma unroll
    for (int i = 0; i < WgmmaLayout::kRows; ++i) {
      if (!scratch.holds(WgmmaLayout::row(i))) continue;
#pragma unroll
      for (int j = 0; j < kSliceChannels / 4; j += 2) {
        scratch.store<2>(WgmmaLayout::row(i), sliceIndex() * kSliceChannels + WgmmaLayout::token(j), &sums_[i][j]);
      }
    }
  }

 private:
  static constexpr int kScoreColumns = kTiles * WgmmaLayout::kTokens, kSliceChannels = kValueDim / kSlices;
  using Scores = float[2][kScoreColumns];
  using QueryPanels = Panels<Keys::kStoredBytes, kRowTile>;

  // Rows past the unit's own are zeros.
  XQA_INLINE static void copyQueries(const Problem& problem, const Unit& unit) {
    const int byte = threadIdx.x % 8 * 16;
#pragma unroll 1
    for (int row = threadIdx.x / 8; row < kRowTile; row += kComputeThreads / 8) {
      const char* from = addressOf(problem.q, unit, rowOf(problem, unit, lesser(row, unit.rows - 1))) + byte;
      const unsigned to = QueryPanels::origin(row, byte) + kQueryOffset;
#pragma unroll
      for (int panel = 0; panel < QueryPanels::kCount; ++panel) {
        copyAsync<16>(to + panel * QueryPanels::kPanelBytes, from + panel * QueryPanels::kWidth, row < unit.rows);
      }
    }
    commitCopies();
    waitForCopies<0>();
    fenceAsyncProxy();
    syncComputeWarps();
  }

  // Slices take turns at steps of 16 channels.
  XQA_INLINE static void multiplyKeys(const Stage<kTiles>::PanelsOf<Keys>& keys, Scores& scores) {
    const Descriptor queries(sharedAddress(kQueryOffset + sliceIndex() * kLoadBytes));
    const Descriptor tokens(sharedAddress(keys.panelOffset(0) + sliceIndex() * kLoadBytes));
    pinRegisters(scores);
    wgmmaFence();
#pragma unroll
    for (int byte = 0; byte < Keys::kBytes; byte += kSlices * kLoadBytes) {
      const int panel = byte / keys.kWidth, within = byte % keys.kWidth;
      wgmma<kQueryType>(scores, queries + (panel * QueryPanels::kPanelBytes + within),
                        tokens + (panel * keys.kPanelBytes + within));
    }
    wgmmaCommitAndWait();
    pinRegisters(scores);
  }

  // Both slices end with the same sums, and so the same softmax. They use two buffers in turn, to need one barrier.
  XQA_INLINE void addOtherSlice(Scores& scores) {
    float4* buffer = &sharedAt<float4>(kExchangeOffset) + turn_ * kScoreColumns / 2 * kComputeThreads;
    turn_ ^= 1;
#pragma unroll
    for (int j = 0; j < kScoreColumns; j += 2) {
      buffer[j / 2 * kComputeThreads + threadIdx.x] = {scores[0][j], scores[0][j + 1], scores[1][j], scores[1][j + 1]};
    }
    syncSlices();
#pragma unroll
    for (int j = 0; j < kScoreColumns; j += 2) {
      const float4 other = buffer[j / 2 * kComputeThreads + (threadIdx.x ^ kComputeThreads / 2)];
      scores[0][j] += other.x, scores[0][j + 1] += other.y, scores[1][j] += other.z, scores[1][j + 1] += other.w;
    }
  }

  XQA_INLINE void multiplyValues(const Stage<kTiles>::PanelsOf<Values>& values, const Scores& weights) {
    constexpr int kPanels = kSliceChannels / 64;
    unsigned operands[kTiles][4];
#pragma unroll
    for (int tile = 0; tile < kTiles; ++tile) {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const float* pair = &weights[i % 2][4 * tile + i / 2 * 2];
        operands[tile][i] = kept(packPair(kQueryType, pair[0], pair[1]));  // made before the fence
      }
    }
    const Descriptor first(sharedAddress(values.panelOffset(sliceIndex() * kPanels)));
    pinRegisters(sums_);
    wgmmaFence();
#pragma unroll
    for (int tile = 0; tile < kTiles; ++tile) {
#pragma unroll
      for (int panel = 0; panel < kPanels; ++panel) {
        wgmmaTransposed<kQueryType>(sums_[0] + 16 * panel, sums_[1] + 16 * panel, operands[tile],
                                    first + (panel * values.kPanelBytes + tile * kTileTokens * values.kWidth));
      }
    }
    wgmmaCommitAndWait();
    pinRegisters(sums_);
  }

  Logits<WgmmaLayout> logits_;
  OnlineSoftmax<WgmmaLayout> softmax_;
  float sums_[2][kSliceChannels / 4] = {};
  float scale_;
  int turn_ = 0;
};

}  // namespace xqa::detail

// Attention for 64 rows over a whole stage, on wgmma. The tensor cores read queries, keys and values straight from
// shared memory, once for a warpgroup's four warps. Each stage's values are multiplied a turn late:
//
//   tensor cores   │ Q K' of stage n │ P V of stage n - 1 │ Q K' of stage n + 1 │ P V of stage n │
//   warps                            │ softmax of stage n │                     │ softmax, n + 1 │
//
// Latent attention has two warpgroups, each with half of the channels of both products and half of the softmax's rows.
#pragma once

#include "kernels/logits.cuh"
#include "kernels/ptx_hopper.cuh"
#include "kernels/softmax.cuh"

namespace xqa::detail {

// The second slice has a lane's two rows the other way round, so that each slice takes the softmax of its first.
template <int kFirstRows>
struct WgmmaLayout {
  static constexpr int kRows = kFirstRows;
  static constexpr int kTokens = 4;
  static constexpr int kRowLanes = 4, kRowLaneStride = 1;  // the lanes that share a row

  XQA_INLINE static int row(int i) { return firstRowOfWarp() + laneIndex() / 4 + 8 * (i ^ sliceIndex()); }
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

  // The stage stays in use until the next call, or `finish`, has returned.
  XQA_INLINE void attend(const Stage<kTiles>& stage, const int (&firstPlaces)[kTiles]) {
    const int values = stage.panels<Values>().panelOffset(slice_ * kSliceChannels / 64);
    if (turns_ == 0) values_ = values;
    Scores scores;
    beginProducts();
    multiplyKeys(stage.panels<Keys>(), scores);
    multiplyValues();
    wgmmaWait<1>();
    pinRegisters(scores);

    float factors[2] = {1, 1};  // for what was summed before
    if constexpr (kSlices > 1) addOtherSlice(scores);
    weigh(stage, firstPlaces, scores, factors);
    if constexpr (kSlices > 1) shareWeights(scores, factors);

    // The branch, which a whole warpgroup takes alike, only keeps ptxas from moving the wait ahead of the softmax.
    pinRegisters(scores);
    if (turns_ == 0) {
      awaitValues();
      rescale(factors);
    }
    awaitValues();
    if (anyLane(factors[0] != 1 || factors[1] != 1)) rescale(factors);
    packWeights(scores);
    values_ = values;
    ++turns_;
  }

  XQA_INLINE void finish() {
    if (turns_ == 0) return;
    beginProducts();
    multiplyValues();
    awaitValues();
  }

  template <typename Results>
  XQA_INLINE void store(const Results& results, bool faulty) const {
    softmax_.store(results, faulty);
    results.template storeSums<Layout, 2>(sums_,
                                          [](int j) { return sliceIndex() * kSliceChannels + Layout::token(j); });
  }

 private:
  using Layout = WgmmaLayout<2>;
  using OwnRows = WgmmaLayout<2 / kSlices>;
  using QueryPanels = Panels<Keys::kStoredBytes, kRowTile>;
  static constexpr int kColumns = kTiles * Layout::kTokens, kSliceChannels = kValueDim / kSlices;
  using Scores = float[2][kColumns];

  // Slices take turns at steps of 16 channels. Rows past the unit's own are zeros.
  XQA_INLINE static void copyQueries(const Problem& problem, const Unit& unit) {
    const int byte = threadIdx.x % 8 * 16, slice = byte / kLoadBytes % kSlices;
#pragma unroll 1
    for (int row = threadIdx.x / 8; row < kRowTile; row += kComputeThreads / 8) {
      const char* from = addressOf(problem.q, unit, rowOf(problem, unit, lesser(row, unit.rows - 1))) + byte;
      const unsigned to = QueryPanels::origin(row ^ 8 * slice, byte) + kQueryOffset;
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

  XQA_INLINE void beginProducts() {
    pinRegisters(sums_);
    wgmmaFence();
  }

  XQA_INLINE void multiplyKeys(const Stage<kTiles>::PanelsOf<Keys>& keys, Scores& scores) const {
    const Descriptor queries(sharedAddress(kQueryOffset + slice_ * kLoadBytes));
    const Descriptor tokens(sharedAddress(keys.panelOffset(0) + slice_ * kLoadBytes));
#pragma unroll
    for (int byte = 0; byte < Keys::kBytes; byte += kSlices * kLoadBytes) {
      const int panel = byte / keys.kWidth, within = byte % keys.kWidth;
      wgmma<kQueryType>(scores, queries + (panel * QueryPanels::kPanelBytes + within),
                        tokens + (panel * keys.kPanelBytes + within), byte > 0);
    }
    wgmmaCommit();
  }

  // Those of the stage that was weighed last. Behind a branch, ptxas would await each wgmma at once. So the first turn
  // multiplies too, and the second overwrites what it left.
  XQA_INLINE void multiplyValues() {
    using ValuePanels = Stage<kTiles>::PanelsOf<Values>;
    const Descriptor first(sharedAddress(values_));
#pragma unroll
    for (int tile = 0; tile < kTiles; ++tile) {
#pragma unroll
      for (int panel = 0; panel < kSliceChannels / 64; ++panel) {
        const int bytes = panel * ValuePanels::kPanelBytes + tile * kTileTokens * ValuePanels::kWidth;
        wgmmaTransposed<kQueryType>(sums_[0] + 16 * panel, sums_[1] + 16 * panel, weights_[tile], first + bytes,
                                    tile > 0 || turns_ > 1);
      }
    }
    wgmmaCommit();
  }

  XQA_INLINE void awaitValues() {
    wgmmaWait<0>();
    pinRegisters(sums_);
  }

  // Each thread has a row's room in the exchange. It gets the other slice's products there, and leaves its weights.
  XQA_INLINE static int otherThread() { return threadIdx.x ^ kComputeThreads / 2; }
  XQA_INLINE static float4& quadOf(int thread, int column) {
    return (&sharedAt<float4>(kExchangeOffset))[column / 4 * kComputeThreads + thread];
  }
  XQA_INLINE static float& factorOf(int thread) { return (&quadOf(0, kColumns).x)[thread]; }

  XQA_INLINE static void pass(const float (&row)[kColumns], int to, int from, float (&received)[kColumns]) {
#pragma unroll
    for (int j = 0; j < kColumns; j += 4) quadOf(to, j) = {row[j], row[j + 1], row[j + 2], row[j + 3]};
    syncSlices();
#pragma unroll
    for (int j = 0; j < kColumns; j += 4) {
      const float4 quad = quadOf(from, j);
      received[j] = quad.x, received[j + 1] = quad.y, received[j + 2] = quad.z, received[j + 3] = quad.w;
    }
  }

  XQA_INLINE static void addOtherSlice(Scores& products) {
    float more[kColumns];
    pass(products[1], otherThread(), threadIdx.x, more);
#pragma unroll
    for (int j = 0; j < kColumns; ++j) products[0][j] += more[j];
  }

  XQA_INLINE static void shareWeights(Scores& weights, float (&factors)[2]) {
    factorOf(threadIdx.x) = factors[0];
    pass(weights[0], threadIdx.x, otherThread(), weights[1]);
    factors[1] = factorOf(otherThread());
  }

  XQA_INLINE void weigh(const Stage<kTiles>& stage, const int (&firstPlaces)[kTiles], Scores& scores,
                        float (&factors)[2]) {
    auto& own = reinterpret_cast<float (&)[OwnRows::kRows][kColumns]>(scores);
#pragma unroll
    for (auto& row : own) {
#pragma unroll
      for (float& score : row) score = __fmul_rn(score, scale_);
    }
#pragma unroll
    for (int tile = 0; tile < kTiles; ++tile) logits_.convert(own, tile, stage, firstPlaces[tile]);
    softmax_.weigh(own, [&](int row, float factor) { factors[row] = factor; });
  }

  XQA_INLINE void rescale(const float (&factors)[2]) {
#pragma unroll
    for (int i = 0; i < 2; ++i) {
#pragma unroll
      for (float& sum : sums_[i]) sum *= factors[i];
    }
  }

  XQA_INLINE void packWeights(const Scores& weights) {
#pragma unroll
    for (int k = 0; k < 4 * kTiles; ++k) {
      const float* pair = &weights[k % 2][k / 2 * 2];
      weights_[k / 4][k % 4] = kept(packPair(kQueryType, pair[0], pair[1]));  // made before the fence
    }
  }

  Logits<OwnRows> logits_;
  OnlineSoftmax<OwnRows> softmax_;
  float sums_[2][kSliceChannels / 4] = {};
  unsigned weights_[kTiles][4] = {};
  int values_ = 0;  // where those lie that the weights are for
  int turns_ = 0;
  float scale_;
  // The shuffle shows the compiler that a warp's descriptors are uniform, which is how wgmma takes them.
  const int slice_ = kSlices == 1 ? 0 : shuffle(sliceIndex(), 0);
};

}  // namespace xqa::detail

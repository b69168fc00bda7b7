// A warp's attention over one tile at a time, on mma.sync.
#pragma once

#include "kernels/mma_products.cuh"
#include "kernels/softmax.cuh"

namespace xqa::detail {

// Slices have products over their own channels only. They add them up in shared memory, each for one block of eight
// rows, and share that block's weights. So K Q' is computed once, and so is the softmax.
class SliceExchange {
 public:
  // What a lane holds of its slice's block.
  struct Layout : MmaLayout {
    static constexpr int kRows = 2;
    XQA_INLINE static int row(int i) { return MmaLayout::row(i) + 8 * sliceIndex(); }
  };

  struct alignas(16) Weighed {
    Weights weights;
    float factors[2];  // for what was summed before
  };

  XQA_INLINE static bool hasBlock() { return sliceIndex() < kRowBlocks; }

  XQA_INLINE void giveProducts(const Scores& scores) const {
#pragma unroll
    for (int i = 0; i < MmaLayout::kRows; i += 2) {
      at<float4>(sliceIndex(), i / 2) = {scores[i][0], scores[i][1], scores[i + 1][0], scores[i + 1][1]};
    }
    syncSlices();
  }

  XQA_INLINE void takeSums(float (&sums)[2][2]) const {
    float4 sum = at<float4>(0, sliceIndex());
#pragma unroll
    for (int slice = 1; slice < kSlices; ++slice) {
      const float4 more = at<float4>(slice, sliceIndex());
      sum = {sum.x + more.x, sum.y + more.y, sum.z + more.z, sum.w + more.w};
    }
    sums[0][0] = sum.x, sums[0][1] = sum.y, sums[1][0] = sum.z, sums[1][1] = sum.w;
  }

  XQA_INLINE Weighed& weighed(int block) const { return at<Weighed>(kSlices, block); }

 private:
  static constexpr int kBlockBytes = 16 * kWarpSize, kGroupBytes = (kSlices + 1) * kRowBlocks * kBlockBytes;

  template <typename T>
  XQA_INLINE T& at(int slice, int block) const {
    return sharedAt<T>(origin_ + (slice * kRowBlocks + block) * kBlockBytes);
  }

  int origin_ = kExchangeOffset + sliceGroupIndex() * kGroupBytes + 16 * laneIndex();
};

// The first half, which scores share.
class MmaLogits {
 protected:
  using Layout = Either<kSlices == 1, MmaLayout, SliceExchange::Layout>;

  XQA_INLINE MmaLogits(const Problem& problem, const Piece& piece)
      : keyProducts_(problem, piece.unit),
        valueProducts_(problem, piece.unit),
        logits_(problem, piece),
        hasRows_(kRowGroups == 1 || firstRowOfWarp() < piece.unit.rows) {}

  template <int kStageTiles>
  XQA_INLINE void multiply(const Stage<kStageTiles>& stage, Scores& products) const {
    keyProducts_.score(stage, products);
    valueProducts_.score(stage, products);
  }

  DotProducts<Keys> keyProducts_;
  Either<has(kQv), DotProducts<Values>, NoProducts> valueProducts_;
  Logits<Layout> logits_;
  bool hasRows_;
};

class MmaAttention : MmaLogits {
 public:
  static constexpr int kTiles = 1;

  // Every computing warp must call this.
  XQA_INLINE MmaAttention(const Problem& problem, const Piece& piece) : MmaLogits(problem, piece) {}

  template <int kStageTiles>
  XQA_INLINE void attend(const Stage<kStageTiles>& stage, const int (&firstPlaces)[kTiles]) {
    if (!hasRows_) return;
    Scores scores;
    multiply(stage, scores);
    Weights weights[kRowBlocks];
    weigh(stage, firstPlaces[0], scores, weights);
    values_.add(stage, weights);
  }

  XQA_INLINE void finish() { values_.finish(); }

  template <typename Results>
  XQA_INLINE void store(const Results& results, bool faulty) const {
    if (!hasRows_) return;
    if (SliceExchange::hasBlock()) softmax_.store(results, faulty);
    values_.store(results);
  }

 private:
  template <int kStageTiles>
  XQA_INLINE void weigh(const Stage<kStageTiles>& stage, int firstPlace, Scores& scores,
                        Weights (&weights)[kRowBlocks]) {
    if constexpr (kSlices == 1 && kStageTiles > 0) {
      weighOwnRows(stage, firstPlace, scores, [&](int row, float factor) { values_.rescale(row, factor); });
#pragma unroll
      for (int block = 0; block < kRowBlocks; ++block)
        weights[block] = Weights::of(scores[2 * block], scores[2 * block + 1]);
    } else {
      const SliceExchange exchange{};
      exchange.giveProducts(scores);
      if (exchange.hasBlock()) {
        float sums[2][2], factors[2] = {1, 1};
        exchange.takeSums(sums);
        weighOwnRows(stage, firstPlace, sums, [&](int row, float factor) { factors[row] = factor; });
        exchange.weighed(sliceIndex()) = {Weights::of(sums[0], sums[1]), {factors[0], factors[1]}};
      }
      syncSlices();
#pragma unroll
      for (int block = 0; block < kRowBlocks; ++block) {
        const SliceExchange::Weighed weighed = exchange.weighed(block);
        weights[block] = weighed.weights;
        if (!anyLane(weighed.factors[0] != 1 || weighed.factors[1] != 1)) continue;
        values_.rescale(2 * block, weighed.factors[0]);
        values_.rescale(2 * block + 1, weighed.factors[1]);
      }
    }
  }

  template <int kStageTiles, typename Products, typename Rescale>
  XQA_INLINE void weighOwnRows(const Stage<kStageTiles>& stage, int firstPlace, Products& products, Rescale rescale) {
    logits_.convert(products, 0, stage, firstPlace);
    softmax_.weigh(products, rescale);
    values_.admit(stage, products);
  }

  OnlineSoftmax<Layout> softmax_;
  WeightedValues values_;
};

}  // namespace xqa::detail

// The two matrix products, for one KV head and one tile.
//
// Scores and weights are [quad][kTileTokens / kSpan] vectors, each of a quad of rows by kSpan tokens.
#pragma once

#include "cpu/kernel/tile.h"
#include "cpu/kernel/vector.h"

namespace xqa::detail::cpu {

template <typename Math>
class Products {
  using Floats = typename Math::Floats;
  static constexpr int kLanes = Math::kLanes, kSpan = kLanes / kQuad;
  static constexpr int kOperandBytes = bytesOf(Math::kOperand), kPerWord = kWord / kOperandBytes;
  static constexpr int kSums = Math::kRegisters / 2;    // vectors that a product keeps in registers
  static constexpr int kSlab = kSums / kQuad * kLanes;  // value channels in one pass over a tile
  static constexpr int kQuadScores = kQuad * kTileTokens;

 public:
  XQA_INLINE Products(const Problem& problem, const Task& task, Scratch& scratch, Prefetcher& prefetcher)
      : scratch_(scratch),
        prefetcher_(prefetcher),
        cache_(problem.cache),
        quads_(task.paddedRows() / kQuad),
        dim_(problem.dim),
        valueDim_(problem.valueDim),
        steps_(ceilDiv(dim_, kSpan * kPerWord)),
        stageKeys_(cache_.type != Math::kOperand || dim_ % (kSpan * kPerWord) != 0),
        stageValues_(cache_.type != Math::kOperand || valueDim_ % (2 * kLanes) != 0) {
    packQueries(task.heads * task.paddedRows());
  }

  // How often one head's products step the prefetcher in a whole tile.
  XQA_INLINE int prefetchSteps() const {
    const int slabs = ceilDiv(valueDim_, kSlab);
    return kTileTokens / kBlockTokens * (ceilDiv(quads_, 2) + stageKeys_ + slabs * (quads_ + stageValues_));
  }

  // scores = queries x keys
  void score(const Tile& tile, int head) {
    const char* keys[kTileTokens];
    addressHead(tile.keys, tile.paddedCount, head * cache_.k.headStride, keys);
    const float* queries = scratch_.packedQueries + head * quads_ * steps_ * kLanes;

    for (int token = 0; token < tile.paddedCount; token += kBlockTokens) {
      if (stageKeys_) stage(keys + token, kBlockTokens, 0, dim_, keys + token);
      for (int quad = 0; quad < quads_; quad += 2) {
        prefetcher_.step();
        const float* quadQueries = queries + quad * steps_ * kLanes;
        float* scores = scratch_.scores + quad * kQuadScores + token * kQuad;
        if (quad + 1 == quads_) {
          scoreBlock<1, kBlockTokens>(quadQueries, keys + token, scores);
          continue;
        }
        for (int part = 0; part < kBlockTokens; part += kSums / 2) {
          scoreBlock<2, kSums / 2>(quadQueries, keys + token + part, scores + part * kQuad);
        }
      }
    }
  }

  // out = out * decay + weights x values, where `decay` has a vector for each quad
  void accumulate(const Tile& tile, int head, const Floats* decay, float* out) {
    const char *values[kTileTokens], *staged[kTileTokens];
    addressHead(tile.values, tile.paddedCount, head * cache_.v.headStride, values);
    const int outStride = roundUp(valueDim_, kChannelStep);

    for (int channel = 0; channel < valueDim_; channel += kSlab) {
      const int channels = lesser(kSlab, valueDim_ - channel);
      if (stageValues_) stage(values, tile.paddedCount, channel, channels, staged);
      const Slab slab{stageValues_ ? staged : values, stageValues_ ? 0 : channel * kOperandBytes, tile.paddedCount};
      for (int quad = 0; quad < quads_; ++quad) {
        float* quadOut = out + quad * kQuad * outStride + channel;
        if (channels > 2 * kLanes) {
          accumulateBlock<kSlab / kLanes>(slab, quad, decay + quad, quadOut, outStride);
        } else {
          accumulateBlock<2>(slab, quad, decay + quad, quadOut, outStride);
        }
      }
    }
  }

 private:
  struct Slab {
    const char* const* tokens;
    Int64 offset;
    int count;
  };

  // Into [quad][step] vectors, each of a quad of rows by a span of words.
  void packQueries(int rows) {
    const int stride = roundUp(dim_, kChannelStep), steps = steps_;
    for (int row = 0; row < rows; ++row) {
      char operands[kMaxHeadDim * kOperandBytes];
      for (int channel = 0; channel < stride; channel += kLanes) {
        Math::storeOperands(operands + channel * kOperandBytes,
                            load<Floats>(scratch_.queries + row * stride + channel));
      }
      float* packed = scratch_.packedQueries + row / kQuad * steps * kLanes + row % kQuad * kSpan;
      for (int step = 0; step < steps; ++step) {
        __builtin_memcpy(packed + step * kLanes, operands + step * kSpan * kWord, kSpan * kWord);
      }
    }
  }

  // A token that must not be read stands as zeros: a weight of 0 would not cancel a NaN.
  static XQA_INLINE void addressHead(const char* const* tokens, int count, Int64 offset, const char** addresses) {
    alignas(kCacheLine) static constexpr char kZeros[kMaxHeadDim * kWord] = {};
    for (int index = 0; index < count; ++index) {
      addresses[index] = tokens[index] != nullptr ? tokens[index] + offset : kZeros;
    }
  }

  // Copies some channels of each token into scratch as zero-padded operands, and gives the copies' addresses.
  void stage(const char* const* tokens, int count, int firstChannel, int channels, const char** staged) {
    withElement(cache_.type, [&](auto tag) {
      constexpr Element kType = decltype(tag)::kType;
      constexpr int kBytes = bytesOf(kType), kStep = Math::kWidenStep;
      const int whole = channels / kStep * kStep, padded = roundUp(channels, greater(kStep, 2 * kLanes));
      char* to = reinterpret_cast<char*>(scratch_.staged);
      for (int token = 0; token < count; ++token, to += padded * kOperandBytes) {
        if (token % kBlockTokens == 0) prefetcher_.step();
        const char* from = tokens[token] + firstChannel * kBytes;
        for (int channel = 0; channel < whole; channel += kStep) {
          Math::template widenOperands<kType>(from + channel * kBytes, to + channel * kOperandBytes);
        }
        for (int channel = whole; channel < padded; channel += kStep) {
          char rest[kStep * kBytes] = {};
          if (channel < channels) __builtin_memcpy(rest, from + channel * kBytes, (channels - channel) * kBytes);
          Math::template widenOperands<kType>(rest, to + channel * kOperandBytes);
        }
        staged[token] = to;
      }
    });
  }

  // Each key is broadcast a span at a time against a quad of rows, which leaves only a span's lanes to add up.
  template <int kQuads, int kTokens>
  XQA_INLINE void scoreBlock(const float* queries, const char* const* keys, float* scores) const {
    const Int64 steps = steps_;
    Floats sums[kQuads][kTokens] = {};
    for (Int64 step = 0; step < steps; ++step) {
      Floats query[kQuads];
      XQA_UNROLL for (int quad = 0; quad < kQuads; ++quad) {
        query[quad] = load<Floats>(queries + (quad * steps + step) * kLanes);
      }
      XQA_UNROLL for (int token = 0; token < kTokens; ++token) {
        const Floats key = Math::splatSpan(keys[token] + step * kSpan * kWord);
        XQA_UNROLL for (int quad = 0; quad < kQuads; ++quad) {
          sums[quad][token] = Math::multiplyAdd(query[quad], key, sums[quad][token]);
        }
      }
    }
    XQA_UNROLL for (int quad = 0; quad < kQuads; ++quad) {
      XQA_UNROLL for (int token = 0; token < kTokens; token += kSpan) {
        store(scores + quad * kQuadScores + token * kQuad, Vector<Math>::transposeSums(sums[quad] + token));
      }
    }
  }

  template <int kVectors>
  XQA_INLINE void accumulateBlock(const Slab& slab, int quad, const Floats* decay, float* out, int outStride) {
    const char* weights = reinterpret_cast<const char*>(scratch_.weights) + quad * kQuadScores * kOperandBytes;
    Floats sums[kQuad][kVectors] = {};
    for (int block = 0; block < slab.count; block += kBlockTokens, weights += kBlockTokens * kQuad * kOperandBytes) {
      prefetcher_.step();
      XQA_UNROLL for (int token = 0; token < kBlockTokens; token += kPerWord) {
        Floats values[kVectors];
        XQA_UNROLL for (int vector = 0; vector < kVectors; vector += 2) {
          Math::loadValues(slab.tokens + block + token, slab.offset + vector * kLanes * kOperandBytes, values + vector);
        }
        XQA_UNROLL for (int row = 0; row < kQuad; ++row) {
          const int index = token / kSpan * kLanes + row * kSpan + token % kSpan;
          const Floats weight = Math::splat(weights + index * kOperandBytes);
          XQA_UNROLL for (int vector = 0; vector < kVectors; ++vector) {
            sums[row][vector] = Math::multiplyAdd(weight, values[vector], sums[row][vector]);
          }
        }
      }
    }
    XQA_UNROLL for (int row = 0; row < kQuad; ++row) {
      const Floats factor = Math::splat(reinterpret_cast<const float*>(decay) + row * kSpan);
      XQA_UNROLL for (int vector = 0; vector < kVectors; ++vector) {
        float* address = out + row * outStride + vector * kLanes;
        store(address, Math::fma(load<Floats>(address), factor, sums[row][vector]));
      }
    }
  }

  Scratch& scratch_;
  Prefetcher& prefetcher_;
  const Cache& cache_;
  const int quads_, dim_, valueDim_;
  const int steps_;  // spans of words in a key
  const bool stageKeys_, stageValues_;
};

}  // namespace xqa::detail::cpu

// The two matrix products, for one KV head and one tile.
//
// Scores and weights are [quad][kTileTokens / kSpan] vectors, each of a quad of rows by kSpan tokens.
#pragma once

#include "cpu/kernel/prefetch.h"
#include "cpu/kernel/vector.h"

namespace xqa::detail::cpu {

template <typename Math>
class Products {
  using Floats = typename Math::Floats;
  static constexpr int kLanes = Math::kLanes, kSpan = kLanes / kQuad;
  static constexpr int kOperandBytes = bytesOf(Math::kOperand), kPerWord = kWord / kOperandBytes;
  static constexpr int kSums = Math::kRegisters / 2;    // vectors that a product keeps in registers
  static constexpr int kSlab = kSums / kQuad * kLanes;  // value channels in one pass over a tile
  static constexpr int kSpanBytes = kSpan * kWord;
  static constexpr int kQuadScores = kQuad * kTileTokens;
  static constexpr int kTokensPerStagingStep = 4;
  static_assert(kStagedChannels % kSlab == 0 && kStagedChannels % Math::kWidenStep == 0);

 public:
  XQA_INLINE Products(const Problem& problem, const Task& task, Scratch& scratch)
      : scratch_(scratch),
        cache_(problem.cache),
        order_(cache_.k, problem.dim * bytesOf(cache_.type)),
        firstHead_(task.firstHead),
        quads_(task.paddedRows() / kQuad),
        dim_(problem.dim),
        valueDim_(problem.valueDim),
        steps_(ceilDiv(dim_, kSpan * kPerWord)),
        stageKeys_(cache_.type != Math::kOperand || dim_ % (kSpan * kPerWord) != 0),
        stageValues_(cache_.type != Math::kOperand || valueDim_ % (2 * kLanes) != 0),
        refetchValues_(quads_ == 1 && bytesOf(cache_.type) > 1) {
    packQueries(task.heads * task.paddedRows());
  }

  // How often one head's products step the prefetcher in a whole tile.
  XQA_INLINE int prefetchSteps(int tokens) const {
    const int scoreBlocks = quads_ / 2 * tokens / (kSums / 2) + quads_ % 2 * tokens / kBlockTokens;
    const int valuePasses = ceilDiv(valueDim_, kSlab) * quads_;
    const int stagingPasses = stageKeys_ * (dim_ / Math::kWidenStep) + stageValues_ * (valueDim_ / Math::kWidenStep);
    return scoreBlocks * steps_ + valuePasses * tokens / kPerWord + stagingPasses * tokens / kTokensPerStagingStep;
  }

  // scores = queries x keys. It also finds the values, for the `accumulate` that follows.
  void score(const Tile& tile, int head, Prefetcher& prefetcher) {
    const char* keys[kTileTokens + kBlockTokens];
    tile.address(cache_.k, firstHead_ + head, keys);
    tile.address(cache_.v, firstHead_ + head, values_);
    const float* queries = scratch_.packedQueries + head * quads_ * steps_ * kLanes;

    for (int done = 0; done < tile.paddedCount; done += kBlockTokens) {
      const int token = order_.next(done, tile.paddedCount);
      if (refetchValues_) prefetchBlock(values_ + token, valueDim_ * bytesOf(cache_.type));
      if (stageKeys_) stage(keys + token, kBlockTokens, 0, dim_, keys + token, prefetcher);
      for (int quad = 0; quad < quads_; quad += 2) {
        const float* quadQueries = queries + quad * steps_ * kLanes;
        float* scores = scratch_.scores + quad * kQuadScores + token * kQuad;
        if (quad + 1 == quads_) {
          scoreBlock<1, kBlockTokens>(quadQueries, keys + token, scores, prefetcher);
          continue;
        }
        for (int part = 0; part < kBlockTokens; part += kSums / 2) {
          scoreBlock<2, kSums / 2>(quadQueries, keys + token + part, scores + part * kQuad, prefetcher);
        }
      }
    }
  }

  // out = out * decay + weights x values, where `decay` has a vector for each quad
  void accumulate(const Tile& tile, const Floats* decay, float* out, Prefetcher& prefetcher) {
    const char* staged[kTileTokens];
    const int outStride = roundUp(valueDim_, kChannelStep);

    for (int channel = 0; channel < valueDim_; channel += kSlab) {
      const int channels = lesser(kSlab, valueDim_ - channel), intoStaged = channel % kStagedChannels;
      if (stageValues_ && intoStaged == 0) {
        stage(values_, tile.paddedCount, channel, lesser(kStagedChannels, valueDim_ - channel), staged, prefetcher);
      }
      const Slab slab{stageValues_ ? staged : values_, (stageValues_ ? intoStaged : channel) * kOperandBytes,
                      tile.paddedCount};
      for (int quad = 0; quad < quads_; ++quad) {
        float* quadOut = out + quad * kQuad * outStride + channel;
        if (channels > 2 * kLanes) {
          accumulateBlock<kSlab / kLanes>(slab, quad, decay + quad, quadOut, outStride, prefetcher);
        } else {
          accumulateBlock<2>(slab, quad, decay + quad, quadOut, outStride, prefetcher);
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

  // Into [pair of quads][step][quad] vectors, each of a quad of rows by a span of words.
  void packQueries(int rows) {
    const int stride = roundUp(dim_, kChannelStep), steps = steps_;
    for (int row = 0; row < rows; ++row) {
      char operands[kMaxHeadDim * kOperandBytes];
      for (int channel = 0; channel < stride; channel += kLanes) {
        Math::storeOperands(operands + channel * kOperandBytes,
                            load<Floats>(scratch_.queries + row * stride + channel));
      }
      const int quad = row / kQuad, place = quad % quads_ % 2;
      const int together = quad % quads_ - place + 1 < quads_ ? 2 : 1;
      float* packed = scratch_.packedQueries + ((quad - place) * steps + place) * kLanes + row % kQuad * kSpan;
      for (int step = 0; step < steps; ++step) {
        __builtin_memcpy(packed + step * together * kLanes, operands + step * kSpanBytes, kSpanBytes);
      }
    }
  }

  // Copies some channels of each token into scratch as zero-padded operands, and gives the copies' addresses.
  void stage(const char* const* tokens, int count, int firstChannel, int channels, const char** staged,
             Prefetcher& shared) {
    char* const copies = reinterpret_cast<char*>(scratch_.staged);
    const int padded = roundUp(channels, greater(Math::kWidenStep, 2 * kLanes));
    const Int64 stride = padded * kOperandBytes;
    withElement(cache_.type, [=, &shared, order = order_](auto tag) {
      constexpr Element kType = decltype(tag)::kType;
      constexpr int kBytes = bytesOf(kType), kStep = Math::kWidenStep;
      Prefetcher prefetcher = shared;
      int channel = 0;
      for (; channel + kStep <= channels; channel += kStep) {
        const Int64 offset = (firstChannel + channel) * kBytes;
        for (int done = 0; done < count; done += kBlockTokens) {
          const Int64 block = order.next(done, count);
          char* to = copies + block * stride + channel * kOperandBytes;
          XQA_UNROLL for (int token = 0; token < kBlockTokens; ++token, to += stride) {
            if (token % kTokensPerStagingStep == 0) prefetcher.step();
            Math::template widenOperands<kType>(tokens[block + token] + offset, to);
          }
        }
      }
      shared = prefetcher;
      for (; channel < padded; channel += kStep) {
        const Int64 offset = (firstChannel + channel) * kBytes, bytes = (channels - channel) * kBytes;
        char rest[kStep * kBytes] = {};
        for (int token = 0; token < count; ++token) {
          if (bytes > 0) __builtin_memcpy(rest, tokens[token] + offset, bytes);
          Math::template widenOperands<kType>(rest, copies + token * stride + channel * kOperandBytes);
        }
      }
    });
    for (int token = 0; token < count; ++token) staged[token] = copies + token * stride;
  }

  // Each key is broadcast a span at a time against a quad of rows, which leaves only a span's lanes to add up.
  template <int kQuads, int kTokens>
  XQA_INLINE void scoreBlock(const float* queries, const char* const* keys, float* scores, Prefetcher& shared) const {
    Prefetcher prefetcher = shared;
    Floats sums[kQuads][kTokens] = {};
    // One counter indexes everything, or the keys' addresses would not all fit in registers.
    Int64 offset = steps_ * kSpanBytes;
    do {
      offset -= kSpanBytes;
      prefetcher.step();
      Floats query[kQuads];
      XQA_UNROLL for (int quad = 0; quad < kQuads; ++quad) {
        query[quad] = load<Floats>(queries + offset * kQuads + quad * kLanes);
      }
      XQA_UNROLL for (int token = 0; token < kTokens; ++token) {
        const Floats key = Math::splatSpan(keys[token] + offset);
        XQA_UNROLL for (int quad = 0; quad < kQuads; ++quad) {
          sums[quad][token] = Math::multiplyAdd(query[quad], key, sums[quad][token]);
        }
      }
    } while (offset != 0);
    shared = prefetcher;
    XQA_UNROLL for (int quad = 0; quad < kQuads; ++quad) {
      XQA_UNROLL for (int token = 0; token < kTokens; token += kSpan) {
        store(scores + quad * kQuadScores + token * kQuad, Vector<Math>::transposeSums(sums[quad] + token));
      }
    }
  }

  template <int kVectors>
  XQA_INLINE void accumulateBlock(const Slab& slab, int quad, const Floats* decay, float* out, int outStride,
                                  Prefetcher& shared) {
    Prefetcher prefetcher = shared;
    const char* weights = reinterpret_cast<const char*>(scratch_.weights) + quad * kQuadScores * kOperandBytes;
    Floats sums[kQuad][kVectors] = {};
    for (int done = 0; done < slab.count; done += kBlockTokens) {
      const Int64 block = order_.next(done, slab.count);
      XQA_UNROLL for (int token = 0; token < kBlockTokens; token += kPerWord) {
        prefetcher.step();
        Floats values[kVectors];
        XQA_UNROLL for (int vector = 0; vector < kVectors; vector += 2) {
          Math::loadValues(slab.tokens + block + token, slab.offset + vector * kLanes * kOperandBytes, values + vector);
        }
        XQA_UNROLL for (int row = 0; row < kQuad; ++row) {
          const Int64 index = block * kQuad + token / kSpan * kLanes + row * kSpan + token % kSpan;
          const Floats weight = Math::splat(weights + index * kOperandBytes);
          XQA_UNROLL for (int vector = 0; vector < kVectors; ++vector) {
            sums[row][vector] = Math::multiplyAdd(weight, values[vector], sums[row][vector]);
          }
        }
      }
    }
    shared = prefetcher;
    XQA_UNROLL for (int row = 0; row < kQuad; ++row) {
      const Floats factor = Math::splat(reinterpret_cast<const float*>(decay) + row * kSpan);
      XQA_UNROLL for (int vector = 0; vector < kVectors; ++vector) {
        float* address = out + row * outStride + vector * kLanes;
        store(address, Math::fma(load<Floats>(address), factor, sums[row][vector]));
      }
    }
  }

  Scratch& scratch_;
  const Cache& cache_;
  const BlockOrder order_;
  const int firstHead_, quads_, dim_, valueDim_;
  const int steps_;  // spans of words in a key
  const bool stageKeys_, stageValues_;
  // With this little arithmetic the prefetcher outruns memory and loses some lines, so they are asked for again.
  const bool refetchValues_;
  const char* values_[kTileTokens + kBlockTokens];
};

}  // namespace xqa::detail::cpu

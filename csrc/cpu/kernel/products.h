// The inner loops of the two matrix products, for one KV head and one tile.
//
// Scores and weights are [quad][kTileTokens / kSpan] vectors, each of a quad of rows by kSpan tokens.
#pragma once

#include <type_traits>

#include "cpu/kernel/prefetch.h"
#include "cpu/kernel/readers.h"

namespace xqa::detail::cpu {

// Channels [first, end) of a tile's keys or values: a whole number of reads.
struct Stretch {
  const char* const* vectors;  // for each token, where its channel 0 is or would be
  const char* const* scales;
  const void* table;
  unsigned first, end;
  unsigned tokens;
};

// Where the dot products of a quad of rows go.
struct Scores {
  float* scores;
  const float* factors;  // for each token
  bool adds;             // to those of earlier channels
};

// What the weighted values are added to: out = out * decay + weights x values.
struct Sums {
  char* weights;
  const float* decay;  // a vector for each quad
  float* out;
  int stride, quads;
};

template <typename Math>
struct Products {
  using V = Vector<Math>;
  using Floats = typename Math::Floats;
  static constexpr int kLanes = Math::kLanes, kSpan = kLanes / kQuad, kSpanBytes = kSpan * kWord;
  static constexpr int kOperandBytes = Format<Math::kOperand>::kTraits.bytesFor(1), kPerWord = kWord / kOperandBytes;
  static constexpr int kSpanChannels = kSpan * kPerWord, kVectorChannels = kLanes * kPerWord;
  static constexpr int kWeightSpan = greater(kSpan, kPerWord);  // a word of weights must be of one row
  static constexpr int kSums = Math::kRegisters / 2;            // vectors that a product keeps in registers
  static constexpr int kStagingWork = 3;  // multiplications that take as long as widening and storing a vector

  // As ProductsOf::score takes a head's queries.
  static XQA_INLINE void packQuery(const char* operands, int row, int dim, float* packed) {
    const Int64 spans = dim / kSpanChannels;
    packed += row / kQuad * spans * kLanes;
    for (Int64 first = 0; first < spans; first += kQuad, packed += kQuad * kLanes, operands += kQuad * kSpanBytes) {
      XQA_UNROLL for (int span = 0; span < kQuad; ++span) {
        __builtin_memcpy(packed + (span ^ row % kQuad) * kLanes + span * kSpan, operands + span * kSpanBytes,
                         kSpanBytes);
      }
    }
  }

  static XQA_INLINE void put(const Scores& to, Int64 token, Floats products) {
    Floats scores = products * Math::splatSpan(to.factors + token);
    if (to.adds) scores += load<Floats>(to.scores + token * kQuad);
    store(to.scores + token * kQuad, scores);
  }

  static XQA_INLINE Floats addWeighted(const char* weights, int row, Floats values, Floats sum) {
    if constexpr (Math::kMultipliesByLane) {
      return Math::multiplyAddLane(load<Floats>(weights), row, values, sum);
    } else {
      return Math::multiplyAdd(Math::splat(weights + row * kWeightSpan * kOperandBytes), values, sum);
    }
  }

  static XQA_INLINE const char* weightsOf(const char* quad, uint64_t token) {
    return quad + (token / kWeightSpan * kWeightSpan * kQuad + token % kWeightSpan) * kOperandBytes;
  }

  template <int kVectors>
  static XQA_INLINE void addToRow(float* out, const float* decay, const Floats (&sums)[kVectors]) {
    const Floats factor = Math::splat(decay);
    XQA_UNROLL for (int vector = 0; vector < kVectors; ++vector) {
      store(out + vector * kLanes, Math::fma(load<Floats>(out + vector * kLanes), factor, sums[vector]));
    }
  }

  // Adds kVectors * kLanes channels for a quad. `values(token, vectors)` loads them for the tokens of one word.
  template <int kVectors, typename Values>
  static XQA_INLINE void weigh(const Values& values, const Stretch& stretch, unsigned channel, int quad, const Sums& to,
                               Prefetcher& prefetcher) {
    const char* weights = to.weights + quad * kQuadScores * kOperandBytes;
    Floats sums[kQuad][kVectors] = {};
    for (Int64 block = 0; block < stretch.tokens; block += kBlockTokens) {
      prefetcher.advance(kBlockTokens / kPerWord * kQuad * kVectors);
      XQA_UNROLL for (int token = 0; token < kBlockTokens; token += kPerWord) {
        Floats vectors[kVectors];
        values(block + token, vectors);
        const char* ofToken = weightsOf(weights + block * kQuad * kOperandBytes, token);
        XQA_UNROLL for (int row = 0; row < kQuad; ++row) {
          XQA_UNROLL for (int vector = 0; vector < kVectors; ++vector) {
            sums[row][vector] = addWeighted(ofToken, row, vectors[vector], sums[row][vector]);
          }
        }
      }
    }
    float* out = to.out + quad * kQuad * to.stride + channel;
    const Int64 stride = to.stride;
    const float* decay = to.decay + quad * kLanes;
    XQA_UNROLL for (int row = 0; row < kQuad; ++row) addToRow(out + row * stride, decay + row * kSpan, sums[row]);
  }
};

// The loops that read the cache, once for each format. Keys and values each choose theirs.
template <typename Math, Element kType, typename Reader>
struct ProductsOf : Products<Math> {
  using P = Products<Math>;
  using Floats = typename Math::Floats;
  using P::kLanes, P::kPerWord, P::kSpan, P::kVectorChannels;
  static constexpr int kVectors = Reader::kVectors, kChannels = kVectors * kVectorChannels;
  static_assert(kChannelStep % kChannels == 0 && kChannels % (2 * kLanes) == 0);

  // Reads are counted from channel 0.
  static XQA_INLINE void read(const Stretch& stretch, Int64 token, Int64 number, Floats* operands) {
    constexpr int kBytes = Format<kType>::kTraits.bytesFor(kChannels), kGroup = groupOf(Reader::kScaling);
    constexpr int kScaleBytes = Reader::kScaling == Scaling::kFloats ? sizeof(float) : 1;
    const Int64 group =
        kChannels >= kGroup ? number * (kChannels / kGroup) : number / (kGroup / lesser(kChannels, kGroup));
    const char* scales = Reader::kScaling == Scaling::kNone ? nullptr : stretch.scales[token] + group * kScaleBytes;
    Reader::read({stretch.vectors[token] + number * kBytes, scales, stretch.table}, operands);
  }

  // For a tile's keys and one quad. A whole vector of a key meets four of the queries', in the `j`-th of which
  // span `s` is that of row `s ^ j`. A row that is alone needs one, and its scores fill the quad. It waits for memory,
  // which answers a few streams sooner than one, so it takes a token from each quarter of the tile.
  template <int kRows>
  static void score(const Stretch& shared, const float* queries, const Scores& to, Prefetcher& prefetcher) {
    constexpr int kTokens = kRows == 1 ? kQuad : P::kSums / kQuad;
    const Stretch stretch = shared;
    const Int64 apart = kRows == 1 ? stretch.tokens / kTokens : 1;
    Floats spans[kTileTokens];
#pragma GCC unroll 1
    for (Int64 first = 0; first < (kRows == 1 ? apart : stretch.tokens); first += kRows == 1 ? 1 : kTokens) {
      prefetcher.advance((stretch.end - stretch.first) / kVectorChannels * kTokens * kQuad);
      std::conditional_t<Reader::kIntegers, typename Math::Ints, Floats> sums[kTokens][kRows] = {};
      Int64 number = stretch.first / kChannels;
      do {
        Floats keys[kTokens][kVectors];
        XQA_UNROLL for (int token = 0; token < kTokens; ++token)
            read(stretch, first + token * apart, number, keys[token]);
        XQA_UNROLL for (int vector = 0; vector < kVectors; ++vector) {
          XQA_UNROLL for (int row = 0; row < kRows; ++row) {
            const float* from = queries + ((number * kVectors + vector) * kRows + row) * kLanes;
            // A load that is folded into each of its uses saves an instruction, as long as the ports have room.
            const bool folds = kTokens == 2 && (vector % 2 == 1 || Reader::kIntegers);
            const auto query = folds ? load<Floats>(from) : P::V::loadOnce(from);
            XQA_UNROLL for (int token = 0; token < kTokens; ++token) {
              sums[token][row] = Math::multiplyAdd(query, keys[token][vector], sums[token][row]);
            }
          }
        }
      } while (++number != stretch.end / kChannels);
      XQA_UNROLL for (int token = 0; token < kTokens; ++token) {
        if constexpr (Reader::kIntegers) {
          spans[first + token] = Reader::gatherRows(sums[token], queries);
        } else {
          spans[first + token * apart] = kRows == 1 ? sums[token][0] : P::V::template gatherRows<kRows>(sums[token]);
        }
      }
    }
    // A pass of its own: each step waits for the last, which would hold up the next tokens' products.
    const Scores into = to;
    for (Int64 token = 0; token < stretch.tokens; token += kSpan) {
      const Floats products = P::V::transposeSums(spans + token);
      P::put(into, token, kRows == 1 ? P::V::template gatherRows<1>(&products) : products);
    }
  }

  // Widens a block of keys into rows of kMaxHeadDim operands.
  static void stageKeys(const Stretch& shared, unsigned block, float* staged, Prefetcher& prefetcher) {
    const Stretch stretch = shared;
    prefetcher.advance((stretch.end - stretch.first) / kVectorChannels * kBlockTokens * P::kStagingWork);
    for (Int64 number = stretch.first / kChannels; number < stretch.end / kChannels; ++number) {
      auto* to = reinterpret_cast<Floats*>(staged) + number * kVectors;
      XQA_UNROLL for (Int64 token = 0; token < kBlockTokens; ++token) {
        read(stretch, block + token, number, to + token * (kMaxHeadDim / kVectorChannels));
      }
    }
  }

  template <int kCount>
  struct Values {
    const Stretch& stretch;
    Int64 number;
    XQA_INLINE void operator()(Int64 first, Floats* mixed) const {
      XQA_UNROLL for (int done = 0; done < kCount * kLanes / kChannels; ++done) {
        Floats operands[kPerWord][kVectors];
        XQA_UNROLL for (int token = 0; token < kPerWord; ++token) {
          read(stretch, first + token, number + done, operands[token]);
        }
        XQA_UNROLL for (int vector = 0; vector < kVectors; ++vector, mixed += kPerWord) {
          const Floats tokens[] = {operands[0][vector], operands[kPerWord - 1][vector]};
          Math::mixTokens(tokens, mixed);
        }
      }
    }
  };

  static void weighQuads(const Stretch& shared, const Sums& to, Prefetcher& prefetcher) {
    constexpr int kLeast = kChannels / kLanes, kMost = lesser(P::kSums / kQuad, kChannelStep / kLanes);
    const Stretch stretch = shared;
    for (unsigned channel = stretch.first; channel < stretch.end;) {
      const bool most = kLeast == kMost || stretch.end - channel >= kMost * kLanes;
      const Int64 number = channel / kChannels;
      for (int quad = 0; quad < to.quads; ++quad) {
        if (most) {
          P::template weigh<kMost>(Values<kMost>{stretch, number}, stretch, channel, quad, to, prefetcher);
        } else {
          P::template weigh<kLeast>(Values<kLeast>{stretch, number}, stretch, channel, quad, to, prefetcher);
        }
      }
      channel += (most ? kMost : kLeast) * kLanes;
    }
  }

  // Reads the tile's quarters side by side, as `score` does, and each from end to end. So the sums lie in memory.
  static void weighLoneRow(const Stretch& shared, const Sums& to, Prefetcher& prefetcher) {
    constexpr int kCount = kChannels / kLanes;
    const Stretch stretch = shared;
    const Int64 apart = stretch.tokens / kQuad, begin = stretch.first / kChannels, end = stretch.end / kChannels;
    Floats sums[kMaxHeadDim / kChannels][kCount];
    for (Int64 number = begin; number < end; ++number) XQA_UNROLL for (Floats& sum : sums[number]) sum = Floats{};
    for (Int64 first = 0; first < apart; first += kPerWord) {
      prefetcher.advance((end - begin) * kCount * kQuad * kQuad);
      Floats weights[kQuad];
      XQA_UNROLL for (int part = 0; part < kQuad; ++part) {
        weights[part] = Math::splat(P::weightsOf(to.weights, first + part * apart));
      }
      for (Int64 number = begin; number < end; ++number) {
        Floats added[kCount], vectors[kCount];
        XQA_UNROLL for (int vector = 0; vector < kCount; ++vector) added[vector] = sums[number][vector];
        XQA_UNROLL for (int part = 0; part < kQuad; ++part) {
          Values<kCount>{stretch, number}(first + part * apart, vectors);
          XQA_UNROLL for (int vector = 0; vector < kCount; ++vector) {
            added[vector] = Math::multiplyAdd(weights[part], vectors[vector], added[vector]);
          }
        }
        XQA_UNROLL for (int vector = 0; vector < kCount; ++vector) sums[number][vector] = added[vector];
      }
    }
    for (Int64 number = begin; number < end; ++number) P::addToRow(to.out + number * kChannels, to.decay, sums[number]);
  }

  // Widens up to kChannelStep channels of every token: few enough to stay in the L1 cache.
  static void stageValues(const Stretch& shared, float* staged, Prefetcher& prefetcher) {
    const Stretch stretch = shared;
    const unsigned firstRead = stretch.first / kChannels, reads = (stretch.end - stretch.first) / kChannels;
    for (Int64 block = 0; block < stretch.tokens; block += kBlockTokens) {
      prefetcher.advance(kBlockTokens * kVectors * P::kStagingWork * reads);
      for (unsigned done = 0; done < reads; ++done) {
        const Values<kChannels / kLanes> values{stretch, firstRead + done};
        float* to = staged + block * (kChannelStep / kPerWord) + done * kChannels;
        XQA_UNROLL for (int token = 0; token < kBlockTokens; token += kPerWord) {
          values(block + token, reinterpret_cast<Floats*>(to + token * (kChannelStep / kPerWord)));
        }
      }
    }
  }

  using VectorsOfRead = std::make_integer_sequence<int, kChannels / kLanes>;

  // Gives a row of queries the order of the operands.
  static void arrange(const float* from, int count, float* to) {
    for (int index = 0; index < count; index += kChannels) {
      P::V::template reorder<Arranged>(from + index, to + index, VectorsOfRead{});
    }
  }

  // Gives rows of sums the order and the size of the real values.
  static void restore(float* channels, int count) {
    for (int index = 0; index < count; index += kChannels) {
      P::V::template reorder<Restored>(channels + index, channels + index, VectorsOfRead{});
      for (int lane = index; lane < index + kChannels; ++lane) channels[lane] *= Reader::kFactor;
    }
  }

  struct Arranged {
    static constexpr int source(int place) { return Reader::channelAt(place); }
  };

  struct Restored {
    static constexpr int source(int channel) {
      int place = 0;
      while (Reader::channelAt(place) != channel) ++place;
      return Math::mixedPlace(place);
    }
  };
};

}  // namespace xqa::detail::cpu

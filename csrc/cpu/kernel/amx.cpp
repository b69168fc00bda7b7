// bfloat16 queries on AMX, whose one instruction multiplies 16 rows by 16 tokens by 32 channels.
#include "cpu/kernel/attend.h"
#include "cpu/kernel/avx512_bf16.h"
#include "cpu/kernel/matrix_unit.h"
#include "cpu/kernel/rows.h"

namespace xqa::detail::cpu {
namespace {

struct AmxMath : BFloat16Math {};

}  // namespace

// Rows go in bands of 16. Those that a band lacks hold anything, and spoil only results that nobody reads.
template <>
class ManyRows<AmxMath> {
  using P = Products<AmxMath>;
  using Unit = MatrixUnit;
  static constexpr int kLines = Unit::kLines, kBandQuads = kLines / kQuad;
  static constexpr int kDepth = 32;  // channels or tokens that one instruction sums over
  static constexpr int kWeightsStride = kTileTokens * P::kOperandBytes, kValuesStride = kChannelStep * kWord;
  static constexpr int kWorkPerBand = 3;

 public:
  static constexpr bool kServesAll = true;
  static constexpr int kKeyTokens = kTileTokens, kKeyChannels = kDepth;
  static constexpr float kSlack = 2;

  static XQA_INLINE int work(int quads) { return ceilDiv(quads, kBandQuads) * kWorkPerBand; }

  // A head's queries are [band][pair of channels][row] words.
  static XQA_INLINE void packQuery(const char* operands, int row, int dim, int quads, float* packed) {
    const int first = row / kLines * kLines, rows = lesser(kLines, quads * kQuad - first), words = dim / 2;
    packed += first * words + row - first;
    for (int word = 0; word < words; ++word) packed[word * rows] = load<float>(operands + word * kWord);
  }

  // A register is loaded from 16 evenly spaced keys.
  static XQA_INLINE bool reaches(const char* const* keys, unsigned tokens) {
    using Addresses = Int64 __attribute__((vector_size(64)));
    if (tokens % kLines != 0) return false;
    for (; tokens > 0; tokens -= kLines, keys += kLines) {
      const Int64 stride = keys[1] - keys[0];
      const auto eight = [=](int first) { return load<Addresses>(static_cast<const void*>(keys + first)); };
      const Addresses uneven = (eight(1) - eight(0) - stride) | (eight(8) - eight(7) - stride);
      if (_mm512_test_epi64_mask(bitCast<__m512i>(uneven), bitCast<__m512i>(uneven)) != 0) return false;
    }
    return true;
  }

  // Computes K x Q^T, for which the keys need no rearranging, and transposes the scores instead.
  XQA_APART static void score(const char* const* keys, const Stretch& stretch, unsigned /*first*/, const float* queries,
                              int dim, int quads, const Scores& to, Prefetcher& prefetcher) {
    Floats products[2][kTileTokens];
    const int bands = ceilDiv(quads, kBandQuads);
    const auto bandAt = [&](int band) {
      return Band{queries + band * kLines * dim / 2, lesser(quads * kQuad - band * kLines, kLines)};
    };
    for (int band = 0; band < bands; band += 2) {
      for (unsigned token = 0; token < stretch.tokens; token += 2 * kLines) {
        const unsigned tokens = lesser<unsigned>(2 * kLines, stretch.tokens - token);
        if (band + 1 < bands) {
          multiplyKeys<2>(keys + token, tokens, stretch, {bandAt(band), bandAt(band + 1)}, products[0] + token,
                          prefetcher);
        } else {
          multiplyKeys<1>(keys + token, tokens, stretch, {bandAt(band)}, products[0] + token, prefetcher);
        }
      }
      // Apart from the products, since a register takes 200 cycles to arrive in memory.
      for (int each = band; each < lesser(band + 2, bands); ++each) {
        putScores(products[each - band], stretch.tokens, quads - each * kBandQuads,
                  {to.scores + each * kBandQuads * kQuadScores, to.factors, to.adds});
      }
    }
  }

  // The weights are [row][kTileTokens].
  static XQA_INLINE void packWeights(Floats low, Floats high, unsigned token, char* quad) {
    const __m512i rows = _mm512_permutexvar_epi64(_mm512_setr_epi64(0, 4, 1, 5, 2, 6, 3, 7),
                                                  bitCast<__m512i>(_mm512_cvtne2ps_pbh(high, low)));
    quad += token * P::kOperandBytes;
    store(quad, _mm512_castsi512_si128(rows));
    store(quad + kWeightsStride, _mm512_extracti32x4_epi32(rows, 1));
    store(quad + 2 * kWeightsStride, _mm512_extracti32x4_epi32(rows, 2));
    store(quad + 3 * kWeightsStride, _mm512_extracti32x4_epi32(rows, 3));
  }

  XQA_APART static void weigh(float* staged, const Stretch& stretch, const Sums& to, Prefetcher& prefetcher) {
    if (stretch.tokens % kDepth != 0) padTokens(staged, stretch.tokens, to);
    const Int64 stride = to.stride, channels = stretch.end - stretch.first;
    for (int quad = 0; quad < to.quads; quad += kBandQuads) {
      const char* weights = to.weights + quad * kQuad * kWeightsStride;
      float* out = to.out + quad * kQuad * stride + stretch.first;
      const int rows = lesser(to.quads - quad, kBandQuads) * kQuad;
      applyDecay(to.decay + quad * P::kLanes, rows, channels, out, stride);
      if (quad == 0 || rows == kLines) {
        multiplyValues(weights, staged, stretch.tokens, channels, out, stride, prefetcher);
        continue;
      }
      // A last band that is shorter than the registers would overrun `out`.
      alignas(kCacheLine) float copy[kLines * kChannelStep];
      copyRows(out, stride, copy, kChannelStep, rows, channels);
      multiplyValues(weights, staged, stretch.tokens, channels, copy, kChannelStep, prefetcher);
      copyRows(copy, kChannelStep, out, stride, rows, channels);
    }
  }

 private:
  struct Band {
    const float* queries;
    Int64 rows;
  };

  // For up to 32 keys. One band makes do with the registers that always have 16 lines.
  template <int kBands>
  static XQA_INLINE void multiplyKeys(const char* const* keys, unsigned tokens, const Stretch& stretch,
                                      const Band (&bands)[kBands], Floats* products, Prefetcher& prefetcher) {
    constexpr int kLateKeys = kBands == 1 ? 6 : 4;
    const char* const* late = tokens > kLines ? keys + kLines : keys;
    const char *earlyKey = keys[0], *lateKey = late[0];
    const Int64 earlyStride = keys[1] - earlyKey, lateStride = late[1] - lateKey;
    Unit::zero<2, 3>();
    if constexpr (kBands == 2) Unit::zero<0, 1>();
    for (Int64 channel = stretch.first, end = stretch.end; channel < end; channel += kDepth) {
      Unit::stream<6>(earlyKey + channel * P::kOperandBytes, earlyStride);
      Unit::load<7>(bands[0].queries + channel / 2 * bands[0].rows, bands[0].rows * kWord);
      Unit::multiplyAdd<2, 6, 7>();
      if constexpr (kBands == 2) {
        Unit::load<5>(bands[1].queries + channel / 2 * bands[1].rows, bands[1].rows * kWord);
        Unit::multiplyAdd<0, 6, 5>();
      }
      Unit::stream<kLateKeys>(lateKey + channel * P::kOperandBytes, lateStride);
      Unit::multiplyAdd<3, kLateKeys, 7>();
      if constexpr (kBands == 2) Unit::multiplyAdd<1, kLateKeys, 5>();
      prefetcher.advance(tokens * kBands * kWorkPerBand);
    }
    Unit::store<2>(products, sizeof(Floats));
    Unit::store<3>(products + kLines, sizeof(Floats));
    if constexpr (kBands == 2) {
      Unit::store<0>(products + kTileTokens, sizeof(Floats));
      Unit::store<1>(products + kTileTokens + kLines, sizeof(Floats));
    }
  }

  // From a vector of a band's rows for each token.
  static XQA_INLINE void putScores(const Floats* products, unsigned tokens, int quads, Scores to) {
    for (unsigned token = 0; token < tokens; token += kQuad) {
      Floats vectors[] = {products[token], products[token + 1], products[token + 2], products[token + 3]};
      P::V::transposeQuad<1>(vectors);
      XQA_UNROLL for (int quad = 0; quad < kBandQuads; ++quad) {
        if (quad < quads) P::put({to.scores + quad * kQuadScores, to.factors, to.adds}, token, vectors[quad]);
      }
    }
  }

  // Both factors are zeroed, since either might hold a NaN.
  static void padTokens(float* staged, unsigned tokens, const Sums& to) {
    const unsigned missing = roundUp<unsigned>(tokens, kDepth) - tokens;
    __builtin_memset(staged + tokens / 2 * kChannelStep, 0, missing / 2 * kValuesStride);
    for (int row = 0; row < to.quads * kQuad; ++row) {
      __builtin_memset(to.weights + row * kWeightsStride + tokens * P::kOperandBytes, 0, missing * P::kOperandBytes);
    }
  }

  // Thanks to kSlack there is seldom any.
  static XQA_INLINE void applyDecay(const float* decay, int rows, Int64 channels, float* out, Int64 stride) {
    for (int quad = 0; quad < rows / kQuad; ++quad) {
      if (_mm512_cmpneq_ps_mask(load<Floats>(decay + quad * P::kLanes), P::V::all(1)) == 0) continue;
      for (int row = quad * kQuad; row < (quad + 1) * kQuad; ++row) {
        const Floats factor = AmxMath::splat(decay + row * P::kSpan);
        for (float* at = out + row * stride; at < out + row * stride + channels; at += P::kLanes) {
          store(at, load<Floats>(at) * factor);
        }
      }
    }
  }

  static void copyRows(const float* from, Int64 fromStride, float* to, Int64 toStride, int rows, Int64 channels) {
    for (int row = 0; row < rows; ++row)
      __builtin_memcpy(to + row * toStride, from + row * fromStride, channels * kWord);
  }

  // The weights stay in registers 4 and 5, and two registers of sums take turns.
  static XQA_INLINE void multiplyValues(const char* weights, const float* staged, unsigned tokens, Int64 channels,
                                        float* out, Int64 stride, Prefetcher& prefetcher) {
    const bool deep = tokens > kDepth;
    Unit::load<4>(weights, kWeightsStride);
    if (deep) Unit::load<5>(weights + kDepth * P::kOperandBytes, kWeightsStride);
    for (Int64 channel = 0; channel < channels; channel += 2 * kLines) {
      addValues<0>(staged + channel, deep, out + channel, stride);
      if (channel > 0) Unit::store<1>(out + channel - kLines, stride * kWord);
      addValues<1>(staged + channel + kLines, deep, out + channel + kLines, stride);
      Unit::store<0>(out + channel, stride * kWord);
      prefetcher.advance(tokens * kWorkPerBand);
    }
    Unit::store<1>(out + channels - kLines, stride * kWord);
  }

  template <int kSums>
  static XQA_INLINE void addValues(const float* values, bool deep, const float* sums, Int64 stride) {
    Unit::load<kSums>(sums, stride * kWord);
    Unit::load<6>(values, kValuesStride);
    Unit::multiplyAdd<kSums, 4, 6>();
    if (!deep) return;
    Unit::load<7>(values + kLines * kChannelStep, kValuesStride);
    Unit::multiplyAdd<kSums, 5, 7>();
  }
};

namespace {

void attendOnAmx(const Problem& problem, const Task& task, int begin, int end, Scratch& scratch,
                 const Partial& partial) {
  // One quad is multiplied in registers sooner than its values are laid out for the unit.
  if (task.quads() == 1) return kAvx512Kernels.attend(problem, task, begin, end, scratch, partial);
  const MatrixUnit unit(lesser(task.paddedRows(), MatrixUnit::kLines));
  attend<AmxMath>(problem, task, begin, end, scratch, partial);
}

}  // namespace

const Kernels kAmxKernels{attendOnAmx, readRow<AmxMath>, writeRow<AmxMath>};

}  // namespace xqa::detail::cpu

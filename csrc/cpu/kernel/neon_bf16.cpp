// bfloat16 queries on bfdot, which does twice the work of a float32 instruction, and bfmmla and smmla, which do more.
#ifdef __aarch64__  // the linter reads every file

#include "cpu/kernel/attend.h"
#include "cpu/kernel/integer_keys.h"
#include "cpu/kernel/neon.h"
#include "cpu/kernel/rows.h"

namespace xqa::detail::cpu {
namespace {

// The upper halves of a float32 reader's operands, whose lower halves are zero.
template <typename Wide>
struct UpperHalves : Wide {
  static constexpr int kVectors = Wide::kVectors / 2;
  static XQA_INLINE void read(const Cursor& at, float32x4_t* operands) {
    float32x4_t wide[Wide::kVectors];
    Wide::read(at, wide);
    XQA_UNROLL for (int vector = 0; vector < kVectors; ++vector) {
      const auto first = bitCast<uint16x8_t>(wide[2 * vector]), second = bitCast<uint16x8_t>(wide[2 * vector + 1]);
      operands[vector] = bitCast<float32x4_t>(vuzp2q_u16(first, second));
    }
  }
};

struct BFloat16Math : Neon<BFloat16Math> {
  static constexpr Element kOperand = Element::kBFloat16;

  static XQA_INLINE Floats multiplyAdd(Floats a, Floats b, Floats sum) {
    return vbfdotq_f32(sum, bitCast<bfloat16x8_t>(a), bitCast<bfloat16x8_t>(b));
  }

  static XQA_INLINE Floats multiplyAddLane(Floats a, int lane, Floats b, Floats sum) {
    const auto words = bitCast<bfloat16x8_t>(a), pairs = bitCast<bfloat16x8_t>(b);
    return lane == 0   ? vbfdotq_laneq_f32(sum, pairs, words, 0)
           : lane == 1 ? vbfdotq_laneq_f32(sum, pairs, words, 1)
           : lane == 2 ? vbfdotq_laneq_f32(sum, pairs, words, 2)
                       : vbfdotq_laneq_f32(sum, pairs, words, 3);
  }

  static XQA_INLINE void storeOperands(char* to, Floats low, Floats high) {
    store(to, vcvtq_high_bf16_f32(vcvtq_low_bf16_f32(low), high));
  }

  static XQA_INLINE void mixTokens(const Floats* tokens, Floats* mixed) {
    const auto first = bitCast<Shorts>(tokens[0]), second = bitCast<Shorts>(tokens[1]);
    mixed[0] = bitCast<Floats>(vzip1q_u16(first, second));
    mixed[1] = bitCast<Floats>(vzip2q_u16(first, second));
  }
  static constexpr int mixedPlace(int place) { return place; }

  // fitsBFloat16 in isa.cpp keeps the rest away.
  template <Element kType, Scaling kScaling>
  static constexpr auto reader() {
    constexpr FormatTraits kTraits = Format<kType>::kTraits;
    if constexpr (kType == kOperand) {
      return Operands<BFloat16Math, 1>{};
    } else if constexpr (!kTraits.isNarrow() || (kTraits.bits == 4 && kScaling == Scaling::kFloats)) {
      return;
    } else if constexpr (kTraits.bits == 4) {
      return NibblesAsBFloat16<kType, kScaling>{};
    } else {
      return UpperHalves<decltype(Float32Math<Neon>::template reader<kType, kScaling>())>{};
    }
  }
};

struct MatrixMath : BFloat16Math {};
using Out = Products<MatrixMath>;
using Bits = float32x4_t;
constexpr int kDepthBytes = 8, kDepth = 4;  // a matrix is a vector: two rows of so many bytes, or bfloat16 operands

XQA_INLINE void add(Bits a, Bits b, int32x4_t& to) { to = vmmlaq_s32(to, int8x16_t(a), int8x16_t(b)); }
XQA_INLINE void add(Bits a, Bits b, float32x4_t& to) { to = vbfmmlaq_f32(to, bfloat16x8_t(a), bfloat16x8_t(b)); }

// A product for quads of rows and pairs of columns, whose matrices `left` and `right` load by depth and pair.
template <typename Sum, int kQuads, int kPairs>
struct Block {
  Sum sums[kPairs][2 * kQuads] = {};  // 2 x 2 each

  template <typename Left, typename Right>
  XQA_INLINE Block(Int64 first, Int64 end, const Left& left, const Right& right) {
    for (Int64 at = first; at < end; ++at) {
      XQA_UNROLL for (int pair = 0; pair < kPairs; ++pair) {
        XQA_UNROLL for (int rows = 0; rows < 2 * kQuads; ++rows) add(left(at, rows), right(at, pair), sums[pair][rows]);
      }
    }
  }

  XQA_INLINE Sum at(int quad, int column) const {
    return Sum(vuzpq_f32(Bits(sums[column / 2][2 * quad]), Bits(sums[column / 2][2 * quad + 1])).val[column % 2]);
  }
};

// The queries are [depth][pair of rows] matrices of kChannels each.
template <typename Sum, int kQuads, int kChannels>
XQA_INLINE auto timesKeys(const float* queries, const char* const* keys, const Stretch& stretch, Prefetcher& pace) {
  pace.advance((stretch.end - stretch.first) / kChannels * kQuads * kQuad * kQuad);
  const auto left = [=](Int64 depth, int pair) { return vld1q_f32(queries + (depth * 2 * kQuads + pair) * kQuad); };
  const auto key = [=](Int64 depth, int token) { return load<double>(keys[token] + depth * kDepthBytes); };
  const auto right = [=](Int64 at, int pair) { return Bits(float64x2_t{key(at, 2 * pair), key(at, 2 * pair + 1)}); };
  return Block<Sum, kQuads, kBlockTokens / 2>(stretch.first / kChannels, stretch.end / kChannels, left, right);
}

// Loads matrices of weights or staged values, of which a word holds two tokens.
XQA_INLINE auto matricesOf(const float* words, int tokensStride, int quadStride) {
  return [=](Int64 depth, int pair) {
    const float* at = words + depth * 2 * tokensStride + pair / 2 * quadStride;
    return vzipq_f32(vld1q_f32(at), vld1q_f32(at + tokensStride)).val[pair % 2];
  };
}

// smmla multiplies bytes, so a quad's low bytes and its high ones act as two quads.
float packIntegers(const float* query, int member, int dim, float* quad) {
  int16_t values[kMaxHeadDim];
  const float error = IntegerProduct<MatrixMath>::quantize(query, member, dim, quad, values);
  auto* to = reinterpret_cast<int8x8_t*>(quad + kQuad) + member;
  for (int channel = 0; channel < dim; channel += kDepthBytes, to += 2 * kQuad) {
    to[0] = vmovn_s16(vld1q_s16(values + channel));
    to[kQuad] = vrshrn_n_s16(vld1q_s16(values + channel), 8);
  }
  return error;
}

void scoreIntegers(const Stretch& stretch, const float* quad, const Scores& to, Prefetcher& prefetcher) {
  for (Int64 first = 0; first < stretch.tokens; first += kBlockTokens) {
    const auto block = timesKeys<int32x4_t, 2, kDepthBytes>(quad + kQuad, stretch.vectors + first, stretch, prefetcher);
    XQA_UNROLL for (int token = 0; token < kBlockTokens; ++token) {
      const auto products = vfmaq_n_f32(vcvtq_f32_s32(block.at(0, token)), vcvtq_f32_s32(block.at(1, token)), 256);
      Out::put(to, first + token, products * vld1q_f32(quad));
    }
  }
}

}  // namespace

// Two quads share the shuffles that make matrices of keys and values. For one they would take up most of the gain.
template <>
class ManyRows<MatrixMath> : public ManyRows<BFloat16Math> {
 public:
  static XQA_INLINE void packQuery(const char* operands, int row, int dim, int quads, float* packed) {
    const int first = row & ~(2 * kQuad - 1), rows = lesser(2 * kQuad, quads * kQuad - first);
    auto* to = reinterpret_cast<double*>(packed + first * dim / 2) + row - first;
    for (int depth = 0; depth < dim / kDepth; ++depth) to[depth * rows] = load<double>(operands + depth * kDepthBytes);
  }

  template <int kQuads = 2>
  XQA_APART static void score(const char* const* keys, const Stretch& stretch, Int64 first, const float* queries,
                              int dim, int quads, Scores to, Prefetcher& prefetcher) {
    for (; quads >= kQuads; quads -= kQuads, queries += kQuad * dim) {
      const auto block = timesKeys<float32x4_t, kQuads, kDepth>(queries, keys, stretch, prefetcher);
      XQA_UNROLL for (int quad = 0; quad < kQuads; ++quad, to.scores += kQuadScores) {
        XQA_UNROLL for (int key = 0; key < kBlockTokens; ++key) Out::put(to, first + key, block.at(quad, key));
      }
    }
    if (quads > 0) score<1>(keys, stretch, first, queries, dim, quads, to, prefetcher);
  }

  // Computes V^T x P^T, two quads of channels at a time.
  template <int kQuads = 2>
  XQA_APART static void weigh(float* staged, const Stretch& stretch, Sums to, Prefetcher& prefetcher, Int64 quad = 0) {
    for (; quad + kQuads <= to.quads; quad += kQuads) {
      const auto weights =
          matricesOf(reinterpret_cast<float*>(to.weights) + quad * kQuadScores / 2, kQuad, kQuadScores / 2);
      for (Int64 channel = stretch.first; channel < stretch.end; channel += 2 * kQuad) {
        prefetcher.advance(stretch.tokens * kQuads * kQuad);
        const auto values = matricesOf(staged + channel - stretch.first, kChannelStep, kQuad);
        const Block<float32x4_t, 2, 2 * kQuads> block(0, stretch.tokens / kDepth, values, weights);
        XQA_UNROLL for (int row = 0; row < kQuads * kQuad; ++row) {
          auto* out = reinterpret_cast<float32x4_t*>(to.out + (quad * kQuad + row) * to.stride + channel);
          const float decay = to.decay[quad * kQuad + row];
          XQA_UNROLL for (int half : {0, 1}) out[half] = vfmaq_n_f32(block.at(half, row), out[half], decay);
        }
      }
    }
    if (quad < to.quads) weigh<1>(staged, stretch, to, prefetcher, quad);
  }
};

const IntegerKeys kNeonMatrixKeys{kMaxRowsPerHead / kQuad, packIntegers, scoreIntegers};
const Kernels kNeonBFloat16Kernels{attend<MatrixMath>, readRow<BFloat16Math>, writeRow<BFloat16Math>};

}  // namespace xqa::detail::cpu

#endif

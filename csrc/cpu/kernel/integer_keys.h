// Scores INT8 keys without making floats of them, against queries that are scaled to 16-bit integers row by row.
//
// A `Dot` is an `Isa` with:
//   readKeys(from)                2 * kLanes channels, as a vector of operands
//   orderQuery(values, operands)  as many of a query's, from int16
//   dot(sum, query, keys)         adds to each word of `sum` the products of that word's operands
//   toFloats(sum)                 the real value of each word
#pragma once

#include "cpu/kernel/products.h"

namespace xqa::detail::cpu {

template <typename Dot>
class IntegerProduct {
  using Floats = typename Dot::Floats;
  using Ints = typename Dot::Ints;
  static constexpr int kLanes = Dot::kLanes, kChannels = 2 * kLanes;

  struct Math : Dot {
    static constexpr Element kOperand = Element::kFloat16;  // for its size alone
    static XQA_INLINE Ints multiplyAdd(Floats query, Floats keys, Ints sum) {
      return Dot::dot(sum, bitCast<Ints>(query), bitCast<Ints>(keys));
    }
  };

  struct Keys : Reader {
    static constexpr int kVectors = 1;
    static constexpr bool kIntegers = true;
    static XQA_INLINE void read(const Cursor& at, Floats* operands) {
      operands[0] = bitCast<Floats>(Dot::readKeys(at.data));
    }
    static XQA_INLINE Floats gatherRows(const Ints* sums, const float* queries) {
      Floats reals[kQuad];
      XQA_UNROLL for (int row = 0; row < kQuad; ++row) reals[row] = Dot::toFloats(sums[row]);
      return Vector<Dot>::template gatherRows<kQuad>(reals) * load<Floats>(queries - kLanes);
    }
  };

 public:
  static constexpr IntegerKeys upTo(int quads) noexcept { return {quads, packQuery, score}; }

  // A quad is a vector of its rows' scales, and then their operands. Returns the sum of the channels' errors.
  static float quantize(const float* query, int member, int dim, float* quad, int16_t* values) {
    constexpr float kLargest = 127 * 256;  // so that both bytes can be signed
    int largest = 0x0b000000;  // 2^-105, by which kLargest can still be divided; as bits, NaN is the largest magnitude
    for (int channel = 0; channel < dim; ++channel) largest = greater(largest, load<int>(query + channel) & 0x7fffffff);
    // A power of two keeps most channels of a bfloat16 query exact.
    const auto factor = bitCast<float>(bitCast<unsigned>(kLargest / bitCast<float>(largest)) & kInfinityBits);
    Vector<Dot>::setSpan(*quad, member, 1 / factor);

    float errors[kLanes] = {}, error = 0;
    for (int first = 0; first < dim; first += kLanes) {
      for (int lane = 0; lane < kLanes; ++lane) {
        const float exact = query[first + lane] * factor, biased = exact + kRoundingBias;
        values[first + lane] = static_cast<int16_t>(bitCast<int>(biased));
        errors[lane] += __builtin_fabsf(biased - kRoundingBias - exact);
      }
    }
    for (const float each : errors) error += each;
    return error / factor;
  }

 private:
  static float packQuery(const float* query, int member, int dim, float* quad) {
    int16_t values[kMaxHeadDim], operands[kMaxHeadDim];
    const float error = quantize(query, member, dim, quad, values);
    for (int channel = 0; channel < dim; channel += kChannels) Dot::orderQuery(values + channel, operands + channel);
    Products<Math>::packQuery(reinterpret_cast<const char*>(operands), member, dim, quad + kLanes);
    return error;
  }

  static void score(const Stretch& stretch, const float* quad, const Scores& to, Prefetcher& prefetcher) {
    ProductsOf<Math, Element::kInt8, Keys>::template score<kQuad>(stretch, quad + kLanes, to, prefetcher);
  }
};

}  // namespace xqa::detail::cpu

// Arithmetic on an instruction set's vectors.
//
// An `Isa` supplies the compiler's vector types `Floats` and `Ints`, `kLanes`, `kRegisters`, and:
//   fma(a, b, c)        a * b + c
//   splat(address)      the 32-bit word there, in every lane
//   splatSpan(address)  the kLanes / kQuad words there, once for each row of a quad
//   kMultipliesByLane   whether it has four lanes and multiplyAddLane(a, lane, b, sum), which takes one word of `a`
//   kScalesByPowers     whether it has fractionOf(x), which is x - floor(x), and scaleByPower(x, exponent), which is
//                       x * 2^floor(exponent), or zero where that might be subnormal
// readers.h lists what more it may supply.
//
// A vector of queries or scores holds a quad of rows, each in a span of kLanes / kQuad neighbouring lanes.
#pragma once

#include <utility>

#include "cpu/elements.h"
#include "cpu/kernel.h"

#ifdef __SANITIZE_ADDRESS__
#define XQA_UNROLL  // with a check on every load, unrolled loops would take minutes to compile
#else
#define XQA_UNROLL _Pragma("GCC unroll 16")
#endif
#define XQA_APART __attribute__((noinline))       // inlined, its loops would lose registers to the caller
#define XQA_RARE __attribute__((cold, noinline))  // spares the compiler

namespace xqa::detail::cpu {

constexpr int kWord = 4;
constexpr int kQuadScores = kQuad * kTileTokens;

template <typename Isa>
struct Vector {
  using Floats = typename Isa::Floats;
  using Ints = typename Isa::Ints;
  static constexpr int kLanes = Isa::kLanes, kSpan = kLanes / kQuad;

  static XQA_INLINE Floats all(float value) { return Isa::splat(&value); }
  static XQA_INLINE Floats max(Floats a, Floats b) { return a > b ? a : b; }

  // Keeps GCC from folding a load into each of its uses, and from copying a loop's sums for the sake of their later
  // uses.
  static XQA_INLINE Floats pinned(Floats x) {
#ifdef __AVX2__
    asm("" : "+v"(x));
#endif
    return x;
  }
  static XQA_INLINE Floats loadOnce(const float* from) { return pinned(load<Floats>(from)); }

  // Lane `t` of each span becomes the sum of that span in `sums[t]`.
  template <int kCount = kSpan>
  static XQA_INLINE Floats transposeSums(const Floats* sums) {
    if constexpr (kCount == 1) {
      return sums[0];
    } else {
      const Floats a = transposeSums<kCount / 2>(sums), b = transposeSums<kCount / 2>(sums + kCount / 2);
      if constexpr (kSpan == 2) {  // blends are cheaper
        const Floats crossed = shuffle<OddOfSecond>(b, a);
        return shuffle<OddOfSecond>(a, b) + shuffle<Exchange<1>>(crossed, crossed);
      }
      return shuffle<EveryOther<0>>(a, b) + shuffle<EveryOther<1>>(a, b);
    }
  }

  // Span `r` becomes the sum over `j` of span `r ^ j` in `sums[j % kCount]`.
  template <int kCount>
  static XQA_INLINE Floats gatherRows(const Floats* sums) {
    const Floats near = sums[0] + shuffle<Exchange<kSpan>>(sums[1 % kCount], sums[1 % kCount]);
    const Floats far = sums[2 % kCount] + shuffle<Exchange<kSpan>>(sums[3 % kCount], sums[3 % kCount]);
    return near + shuffle<Exchange<2 * kSpan>>(far, far);
  }

  // Place `p` of two or four vectors takes the float at `Order::source(p)`.
  template <typename Order, int... kVector>
  static XQA_INLINE void reorder(const float* from, float* to, std::integer_sequence<int, kVector...> /*vectors*/) {
    const Floats vectors[] = {load<Floats>(from + kVector * kLanes)...};
    (store(to + kVector * kLanes, pick<From<Order, kVector * kLanes>>(vectors)), ...);
  }

  // In pieces of kWidth lanes.
  template <int kWidth = 1>
  static XQA_INLINE void interleave(Floats& a, Floats& b) {
    const Floats low = shuffle<Alternate<kWidth>>(a, b);
    b = shuffle<From<Alternate<kWidth>, kLanes>>(a, b);
    a = low;
  }

  // Takes a piece of kWidth lanes from each of four vectors in turn.
  template <int kWidth>
  static XQA_INLINE void transposeQuad(Floats* vectors) {
    interleave<kWidth>(vectors[0], vectors[2]);
    interleave<kWidth>(vectors[1], vectors[3]);
    interleave<kWidth>(vectors[0], vectors[1]);
    interleave<kWidth>(vectors[2], vectors[3]);
  }

  template <typename Lanes, typename Value>
  static XQA_INLINE void setSpan(Lanes& quad, int row, Value value) {
    Value* span = reinterpret_cast<Value*>(&quad) + row % kQuad * kSpan;
    for (int lane = 0; lane < kSpan; ++lane) span[lane] = value;
  }

  // Every lane becomes the largest of its span.
  template <int kDistance = kSpan / 2>
  static XQA_INLINE Floats spanMax(Floats x) {
    if constexpr (kDistance == 0) {
      return x;
    } else {
      return spanMax<kDistance / 2>(max(x, shuffle<Exchange<kDistance>>(x, x)));
    }
  }

  // For x <= 88. Zero where the result would be subnormal, as for -inf.
  static XQA_INLINE Floats exp(Floats x) {
    if constexpr (Isa::kScalesByPowers) {
      const Floats exponent = x * kLog2e, fraction = Isa::fractionOf(exponent);
      // 2^f for 0 <= f < 1.
      constexpr float kFactors[] = {9.0170303e-3F, 5.5799913e-2F, 2.4016445e-1F, 6.9315131e-1F, 1};
      Floats power = all(1.8671301e-3F);
      XQA_UNROLL for (const float factor : kFactors) power = Isa::fma(power, fraction, all(factor));
      return Isa::scaleByPower(power, exponent);
    } else {
      const Exponential e = split(x);
      return x < all(-87.F) ? Floats{} : Isa::fma(e.power, e.excess, e.power);
    }
  }

  static XQA_INLINE Floats expOfAny(Floats x) { return x > all(88.F) ? all(__builtin_inff()) : exp(x); }

  // Through expm1, to keep its relative accuracy near zero under a large softcap.
  static XQA_INLINE Floats tanh(Floats x) {
    const Floats limit = all(10.F);
    x = x > limit ? limit : x;
    x = x < -limit ? -limit : x;
    const Exponential e = split(x + x);
    const Floats expm1 = Isa::fma(e.power, e.excess, e.power - 1.F);
    return expm1 / (expm1 + 2.F);
  }

 private:
  static constexpr float kLog2e = 1.44269504F;

  // exp(x) = power * (1 + excess), where `power` is a power of two.
  struct Exponential {
    Floats power, excess;
  };

  static XQA_INLINE Exponential split(Floats x) {
    const Floats log2e = all(kLog2e), bias = all(kRoundingBias + 127);
    const Floats exponent = Isa::fma(x, log2e, bias);
    const Floats fraction = Isa::fma(x, log2e, bias - exponent);
    // (2^f - 1) / f for |f| <= 1/2.
    Floats slope = all(1.3390866e-3F);
    slope = Isa::fma(slope, fraction, all(9.6663735e-3F));
    slope = Isa::fma(slope, fraction, all(5.5503571e-2F));
    slope = Isa::fma(slope, fraction, all(2.4022349e-1F));
    slope = Isa::fma(slope, fraction, all(6.9314719e-1F));
    return {bitCast<Floats>(bitCast<Ints>(exponent) << 23), slope * fraction};
  }

  // Each span takes its even or odd lanes from the first vector, then from the second.
  template <int kParity>
  struct EveryOther {
    static constexpr int source(int lane) {
      const int index = 2 * (lane % kSpan) + kParity;
      return index / kSpan * kLanes + lane / kSpan * kSpan + index % kSpan;
    }
  };

  struct OddOfSecond {
    static constexpr int source(int lane) { return lane + lane % 2 * kLanes; }
  };

  template <int kDistance>
  struct Exchange {
    static constexpr int source(int lane) { return lane ^ kDistance; }
  };

  template <int kWidth>
  struct Alternate {
    static constexpr int source(int lane) {
      return lane / (2 * kWidth) * kWidth + lane % kWidth + lane / kWidth % 2 * kLanes;
    }
  };

  template <typename Order, int kFirst>
  struct From {
    static constexpr int source(int lane) { return Order::source(kFirst + lane); }
  };

  template <typename Order>
  struct WithinPair {
    static constexpr int source(int lane) { return Order::source(lane) % (2 * kLanes); }
  };

  template <typename Order>
  struct WhichPair {
    static constexpr int source(int lane) { return Order::source(lane) / (2 * kLanes) * kLanes + lane; }
  };

  template <typename Order, int kCount>
  static XQA_INLINE Floats pick(const Floats (&vectors)[kCount]) {
    static_assert(kCount == 2 || kCount == 4);
    return shuffle<WhichPair<Order>>(shuffle<WithinPair<Order>>(vectors[0], vectors[1]),
                                     shuffle<WithinPair<Order>>(vectors[kCount - 2], vectors[kCount - 1]));
  }

  template <typename Pattern, int... kLane>
  static XQA_INLINE Floats shuffle(Floats a, Floats b, std::integer_sequence<int, kLane...> /*lanes*/) {
#ifdef __clang__
    return __builtin_shufflevector(a, b, Pattern::source(kLane)...);
#else
    constexpr Ints kSources{Pattern::source(kLane)...};
    return __builtin_shuffle(a, b, kSources);
#endif
  }

  template <typename Pattern>
  static XQA_INLINE Floats shuffle(Floats a, Floats b) {
    return shuffle<Pattern>(a, b, std::make_integer_sequence<int, kLanes>{});
  }
};

}  // namespace xqa::detail::cpu

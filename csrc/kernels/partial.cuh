// Attention over some of a row's tokens, and how such parts combine into the output.
#pragma once

#include "kernels/ptx.cuh"
#include "kernels/work.h"

namespace xqa::detail {

// Above no logit but finite, so that the difference of two references is never NaN.
constexpr float kNoReference = -0x1.fffffep127f;

// Four channels of a row. Each token has the weight 2^(logit - reference).
struct Partial {
  float4 values = {0, 0, 0, 0};
  float reference = kNoReference, sum = 0;

  XQA_INLINE static Partial load(const float* row, int valueDim, int channel) {
    const float2 tail = *reinterpret_cast<const float2*>(row + valueDim);
    return {*reinterpret_cast<const float4*>(row + channel), tail.x, tail.y};
  }

  XQA_INLINE void store(float* row, int valueDim, int channel) const {
    *reinterpret_cast<float4*>(row + channel) = values;
    if (channel == 0) *reinterpret_cast<float2*>(row + valueDim) = {reference, sum};
  }

  XQA_INLINE void scaleValues(float4 factors) {
    values = {values.x * factors.x, values.y * factors.y, values.z * factors.z, values.w * factors.w};
  }
  XQA_INLINE void scaleValues(float factor) { scaleValues({factor, factor, factor, factor}); }

  XQA_INLINE void absorb(const Partial& other) {
    const float common = fmaxf(reference, other.reference);
    const float own = fastExp2(reference - common), others = fastExp2(other.reference - common);
    values = {values.x * own + other.values.x * others, values.y * own + other.values.y * others,
              values.z * own + other.values.z * others, values.w * own + other.values.w * others};
    sum = sum * own + other.sum * others;
    reference = common;
  }
};

XQA_INLINE void storeOutput(const Problem& problem, Element queryType, char* to, float value) {
  if (problem.outType == Element::kFloat8E4M3) {
    *to = static_cast<char>(Format<Element::kFloat8E4M3>::narrow(value));
  } else if (problem.outType == Element::kFloat32) {
    *reinterpret_cast<float*>(to) = value;
  } else {
    *reinterpret_cast<unsigned short*>(to) = packPair(queryType, value, value);
  }
}

XQA_INLINE void storeOutput(const Problem& problem, Element queryType, char* to, float4 values) {
  const Int64 stride = problem.out.channelStride;
  if (problem.outType == queryType && stride == 2 && reinterpret_cast<Int64>(to) % 8 == 0) {
    *reinterpret_cast<uint2*>(to) = {packPair(queryType, values.x, values.y), packPair(queryType, values.z, values.w)};
    return;
  }
#pragma unroll 1
  for (int i = 0; i < 4; ++i) {
    storeOutput(problem, queryType, to + i * stride, values.x);
    values = {values.y, values.z, values.w, 0};
  }
}

// `whole` covers all of the row's tokens, so this is where a sink joins, once. Its values become the output's.
XQA_INLINE void normalise(const Problem& problem, const Unit& unit, Row row, bool storesLse, Partial& whole) {
  if (problem.sinks.data != nullptr) whole.absorb({{0, 0, 0, 0}, loadFloat(problem.sinks, 0, row.head) * kLog2E, 1});
  whole.scaleValues(whole.sum == 0 ? 0 : __fdividef(1, whole.sum * problem.outScale.of()));
  if (storesLse && problem.lse.data != nullptr) {
    const float lse = whole.reference + __log2f(whole.sum);
    *reinterpret_cast<float*>(addressOf(problem.lse, unit, row)) =
        problem.storedLse(problem.mask.kind == Mask::Kind::kBias ? biasedFromBase2(lse) : lse * kLn2);
  }
}

// `whole` covers all of the row's tokens in this launch, so this is where the shared prefix joins.
XQA_INLINE void finishRow(const AttentionParams& params, Element type, const Unit& unit, int index, int channel,
                          Partial whole) {
  const Problem& problem = params.problem;
  const Row row = rowOf(problem, unit, index);
  if (params.schedule.prefixResults.data != nullptr) {
    auto* prefix = reinterpret_cast<float*>(addressOf(params.schedule.prefixResults, unit, row));
    if (params.schedule.givesPrefixResults) return whole.store(prefix, problem.valueDim, channel);
    whole.absorb(Partial::load(prefix, problem.valueDim, channel));
  }
  normalise(problem, unit, row, channel == 0, whole);
  storeOutput(problem, type, addressOf(problem.out, unit, row) + channel * problem.out.channelStride, whole.values);
}

}  // namespace xqa::detail

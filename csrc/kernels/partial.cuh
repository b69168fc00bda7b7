// Attention over some of a row's tokens, and how such parts combine into the output.
#pragma once

#include "kernels/numbers.cuh"
#include "kernels/ptx.cuh"
#include "kernels/work.cuh"

namespace xqa::detail {

// Below every logit but finite, so that the difference of two references is never NaN.
constexpr float kNoReference = -3e38f;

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

  XQA_INLINE void scaleValues(float factor) {
    values = {values.x * factor, values.y * factor, values.z * factor, values.w * factor};
  }

  XQA_INLINE void absorb(const Partial& other) {
    const float common = fmaxf(reference, other.reference);
    const float own = fastExp2(reference - common), others = fastExp2(other.reference - common);
    values = {values.x * own + other.values.x * others, values.y * own + other.values.y * others,
              values.z * own + other.values.z * others, values.w * own + other.values.w * others};
    sum = sum * own + other.sum * others;
    reference = common;
  }
};

XQA_INLINE void storeOutput(Element type, char* row, Int64 stride, int channel, float4 values) {
  const uint2 pairs{packPair(type, values.x, values.y), packPair(type, values.z, values.w)};
  char* to = row + channel * stride;
  if (stride == 2 && reinterpret_cast<Int64>(to) % 8 == 0) {
    *reinterpret_cast<uint2*>(to) = pairs;
    return;
  }
  const unsigned elements[] = {pairs.x, pairs.x >> 16, pairs.y, pairs.y >> 16};
#pragma unroll
  for (int i = 0; i < 4; ++i) *reinterpret_cast<unsigned short*>(to + i * stride) = elements[i];
}

// `whole` covers all of the row's tokens, so this is where a learned sink joins, once.
XQA_INLINE void finishRow(const Problem& problem, Element type, const Unit& unit, int index, int channel,
                          Partial whole) {
  const Row row = unit.row(problem, index);
  if (problem.sinks.data != nullptr) whole.absorb({{0, 0, 0, 0}, loadFloat(problem.sinks, 0, row.head) * kLog2E, 1});

  whole.scaleValues(whole.sum == 0 ? 0 : __fdividef(1, whole.sum));
  storeOutput(type, unit.address(problem.out, row), problem.out.channelStride, channel, whole.values);
  if (channel == 0 && problem.lse.data != nullptr) {
    *reinterpret_cast<float*>(unit.address(problem.lse, row)) = (whole.reference + __log2f(whole.sum)) * kLn2;
  }
}

}  // namespace xqa::detail

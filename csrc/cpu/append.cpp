#include "cpu/append.h"

#include <cstring>

#include "cpu/elements.h"
#include "cpu/parallel.h"
#include "cpu/rope.h"

namespace xqa::detail::cpu {
namespace {

constexpr Int64 kElementsWorthThreads = 1 << 16;

// Where one head of a new token comes from, and where it goes.
struct NewVector {
  const char* data;
  Int64 stride;
  int dim;
  int head;
  Location location;
};

void chooseScales(const CacheTensor& tensor, const NewVector& vector, float* channels) {
  const TokenScales& scales = tensor.tokenScales;
  char* to = scales.address(vector.location.row, vector.head, vector.location.slot);
  for (float* group = channels; group < channels + vector.dim; group += scales.group, to += scales.groupStride) {
    float largest = 0;
    for (int channel = 0; channel < scales.group; ++channel) largest = GroupScale::largerOf(largest, group[channel]);
    const GroupScale scale(scales.type, tensor.type, largest);
    for (int channel = 0; channel < scales.group; ++channel) group[channel] = scale.scaled(group[channel]);
    withFormat(scales.type, [&](auto format) { store<typename decltype(format)::Unit>(to, scale.code()); });
  }
}

void storeVector(const Problem& problem, const Kernels& kernels, const CacheTensor& tensor, const NewVector& vector,
                 const Rotation* rotation) {
  char* to = tensor.address(vector.location.row, vector.head, vector.location.slot);
  const int stride = unitBytes(tensor.type);
  const float factor = tensor.factor.of(vector.head);
  const bool unscaled = factor == 1 && !tensor.factor.hasChannels();
  if (rotation == nullptr && unscaled && tensor.type == problem.type && vector.stride == stride) {
    std::memmove(to, vector.data, traitsOf(tensor.type).bytesFor(vector.dim));
    return;
  }
  float channels[kMaxHeadDim];
  kernels.readRow(vector.data, vector.stride, problem.type, vector.dim, channels);
  if (rotation != nullptr) rotation->apply(channels);
  if (tensor.factor.hasChannels()) {
    for (int i = 0; i < vector.dim; ++i) channels[i] = overScale(channels[i], tensor.factor.of(vector.head, i));
  } else if (!unscaled) {
    for (int i = 0; i < vector.dim; ++i) channels[i] = overScale(channels[i], factor);
  }
  if (tensor.tokenScales.group != 0) chooseScales(tensor, vector, channels);
  kernels.writeRow(channels, 1, vector.dim, tensor.type, to, stride);
}

void appendHeads(const Problem& problem, const Kernels& kernels, int firstHead, int endHead) {
  const Cache& cache = problem.cache;
  for (int index = 0; index < problem.batch; ++index) {
    const Request request = loadRequest(problem, index);
    for (int query = 0; query < request.qLen; ++query) {
      const Location location = locateNew(problem, request, query);
      if (!location.isInside(cache)) continue;
      const Rotation rotation(problem, kernels, request, query);
      const int token = request.firstQuery + query;
      for (int head = firstHead; head < endHead; ++head) {
        const TokenTensor &k = problem.newK, &v = problem.newV;
        storeVector(problem, kernels, cache.k,
                    {k.address(index, token, head), k.channelStride, problem.dim, head, location},
                    problem.rope.pairs > 0 ? &rotation : nullptr);
        if (cache.valuesInKeys) continue;
        storeVector(problem, kernels, cache.v,
                    {v.address(index, token, head), v.channelStride, problem.valueDim, head, location}, nullptr);
      }
    }
  }
}

}  // namespace

void append(const Problem& problem, const Kernels& kernels, int threads) {
  // Split by head, so that if two tokens name one slot the later always wins.
  const Int64 heads = problem.kvHeads, elements = heads * problem.tokens * (problem.dim + problem.valueDim);
  const Int64 parts = elements < kElementsWorthThreads ? 1 : lesser<Int64>(threads, heads);
  parallelFor(threads, parts, [&](int /*worker*/, Int64 part) {
    appendHeads(problem, kernels, static_cast<int>(heads * part / parts), static_cast<int>(heads * (part + 1) / parts));
  });
}

}  // namespace xqa::detail::cpu

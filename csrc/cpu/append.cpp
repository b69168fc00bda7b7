#include "cpu/append.h"

#include <cstring>

#include "cpu/parallel.h"
#include "cpu/rope.h"

namespace xqa::detail::cpu {
namespace {

constexpr Int64 kElementsWorthThreads = 1 << 16;

struct NewVector {
  const char* data;
  Int64 stride;
  int dim;
};

void storeVector(const Problem& problem, const Kernels& kernels, const NewVector& vector, const Rotation* rotation,
                 float scale, char* to) {
  const int bytes = bytesOf(problem.cache.type);
  if (rotation == nullptr && scale == 1 && problem.cache.type == problem.type && vector.stride == bytes) {
    std::memmove(to, vector.data, static_cast<size_t>(vector.dim) * bytes);
    return;
  }
  float channels[kMaxHeadDim];
  kernels.readRow(vector.data, vector.stride, problem.type, vector.dim, channels);
  if (rotation != nullptr) rotation->apply(channels);
  for (int channel = 0; scale != 1 && channel < vector.dim; ++channel) channels[channel] /= scale;
  kernels.writeRow(channels, vector.dim, problem.cache.type, to, bytes);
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
        const NewVector key{problem.newK.address(index, token, head), problem.newK.channelStride, problem.dim};
        storeVector(problem, kernels, key, problem.rope.pairs > 0 ? &rotation : nullptr, cache.k.scaleOf(head),
                    cache.k.address(location.row, head, location.slot));
        if (cache.valuesInKeys) continue;
        const NewVector value{problem.newV.address(index, token, head), problem.newV.channelStride, problem.valueDim};
        storeVector(problem, kernels, value, nullptr, cache.v.scaleOf(head),
                    cache.v.address(location.row, head, location.slot));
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

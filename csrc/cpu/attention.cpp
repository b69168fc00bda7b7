#include "cpu/attention.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <memory>

#include "cpu/elements.h"
#include "cpu/parallel.h"
#include "cpu/rope.h"

namespace xqa::detail::cpu {
namespace {

constexpr float kMinusInfinity = -std::numeric_limits<float>::infinity();
constexpr int kFloatsPerLine = kCacheLine / sizeof(float);

struct alignas(kCacheLine) Line {
  float floats[kFloatsPerLine];
};

// Uninitialised, and kept for the calling thread's next call: fresh pages would cost more than a short request does.
template <typename T>
T* reusedArray(size_t count) {
  thread_local std::unique_ptr<T[]> array;
  thread_local size_t capacity = 0;
  if (count > capacity) {
    array.reset(new T[count]);
    capacity = count;
  }
  return array.get();
}

struct Row {
  int query;
  int member;  // of its KV head's group
};

Row rowOf(const Problem& problem, const Task& task, int row) {
  const Int64 index = task.firstRow + row;
  return {static_cast<int>(index / problem.group), static_cast<int>(index % problem.group)};
}

}  // namespace

Attention::Attention(const Problem& problem, const Kernels& kernels, int threads)
    : problem_(problem),
      kernels_(kernels),
      schedule_(makeSchedule(problem, threads)),
      threads_(threads),
      outStride_(roundUp(problem.valueDim, kChannelStep)),
      finishedPartials_(schedule_.partials),
      partialFloats_(roundUp(schedule_.maxRows * (outStride_ + 2), kFloatsPerLine)) {
  const size_t workers = std::min<size_t>(threads, schedule_.shareEnds.size());
  scratch_ = reusedArray<Scratch>(workers);
  const size_t lines = (schedule_.partials + 2 * workers) * partialFloats_ / kFloatsPerLine;
  partials_ = reinterpret_cast<float*>(reusedArray<Line>(lines));
}

void Attention::run() {
  const std::vector<size_t>& ends = schedule_.shareEnds;
  parallelFor(threads_, ends.size(), [&](int worker, size_t share) {
    for (size_t piece = share == 0 ? 0 : ends[share - 1]; piece < ends[share]; ++piece) {
      runPiece(worker, schedule_.pieces[piece]);
    }
  });
  writePaddingTokens();
}

Partial Attention::partial(size_t index) const {
  float* out = partials_ + index * partialFloats_;
  float* max = out + schedule_.maxRows * outStride_;
  return {max, max + schedule_.maxRows, out};
}

void Attention::runPiece(int worker, const Piece& piece) {
  const DivisibleTask& task = schedule_.tasks[piece.task];
  Scratch& scratch = scratch_[worker];
  const int parts = piece.endPart - piece.firstPart;
  const int results = problem_.batchInvariant ? parts : 1, partsEach = parts / results;
  const auto attend = [&](int result, const Partial& into) {
    const int part = piece.firstPart + result * partsEach;
    kernels_.attend(problem_, task, task.partBegin(part), task.partBegin(part + partsEach), scratch, into);
  };
  loadQueries(task, scratch);

  if (piece.partial < 0) {
    const Partial total = partial(schedule_.partials + 2 * worker), next = partial(schedule_.partials + 2 * worker + 1);
    attend(0, total);
    for (int result = 1; result < results; ++result) {
      attend(result, next);
      merge(task, next, total);
    }
    writeResults(task, total);
    return;
  }

  for (int result = 0; result < results; ++result) attend(result, partial(piece.partial + result));
  const int finished = finishedPartials_[task.firstPartial] += results;
  if (finished < task.partials) return;  // the last to finish merges
  const Partial total = partial(task.firstPartial);
  for (int index = 1; index < task.partials; ++index) merge(task, partial(task.firstPartial + index), total);
  writeResults(task, total);
}

void Attention::loadQueries(const Task& task, Scratch& scratch) const {
  const int stride = roundUp(problem_.dim, kChannelStep);
  if (stride != problem_.dim || task.rows != task.paddedRows()) {
    std::fill_n(scratch.queries, task.heads * task.paddedRows() * stride, 0.F);
  }
  for (int index = 0; index < task.rows; ++index) {
    const Row row = rowOf(problem_, task, index);
    const Rotation rotation(problem_, kernels_, task.request, row.query);
    for (int head = 0; head < task.heads; ++head) {
      const char* query = problem_.q.address(task.request.index, task.request.firstQuery + row.query,
                                             (task.firstHead + head) * problem_.group + row.member);
      float* channels = scratch.queries + (head * task.paddedRows() + index) * stride;
      kernels_.readRow(query, problem_.q.channelStride, problem_.type, problem_.dim, channels);
      rotation.apply(channels);
    }
  }
}

void Attention::merge(const Task& task, const Partial& part, const Partial& total) const {
  const int stride = outStride_;
  for (int row = 0; row < task.heads * task.paddedRows(); ++row) {
    const float max = greater(total.max[row], part.max[row]);
    const float totalWeight = std::exp(total.max[row] - max), partWeight = std::exp(part.max[row] - max);
    total.max[row] = max;
    total.sum[row] = total.sum[row] * totalWeight + part.sum[row] * partWeight;
    for (int index = row * stride; index < (row + 1) * stride; ++index) {
      total.out[index] = total.out[index] * totalWeight + part.out[index] * partWeight;
    }
  }
}

void Attention::writeResults(const Task& task, const Partial& total) const {
  const int dim = problem_.valueDim;
  for (int index = 0; index < task.rows; ++index) {
    const Row row = rowOf(problem_, task, index);
    const int token = task.request.firstQuery + row.query;
    for (int head = 0; head < task.heads; ++head) {
      const int state = head * task.paddedRows() + index;
      const int queryHead = (task.firstHead + head) * problem_.group + row.member;
      float max = total.max[state], sum = total.sum[state];
      float factor = problem_.cache.v.scaleOf(task.firstHead + head);
      if (problem_.sinks.data != nullptr) {
        const float sink = loadFloat(problem_.sinks, queryHead);
        max = greater(max, sink);
        const float decay = std::exp(total.max[state] - max);
        sum = sum * decay + std::exp(sink - max);
        factor *= decay;
      }

      float* channels = total.out + state * outStride_;
      if (total.sum[state] == 0) {
        std::fill_n(channels, dim, 0.F);
      } else {
        factor /= sum;
        for (int channel = 0; channel < dim; ++channel) channels[channel] *= factor;
      }
      kernels_.writeRow(channels, dim, problem_.type, problem_.out.address(task.request.index, token, queryHead),
                        problem_.out.channelStride);
      if (problem_.lse.data != nullptr) {
        store(problem_.lse.address(task.request.index, token, queryHead), max + std::log(sum));
      }
    }
  }
}

void Attention::writePaddingTokens() const {
  static constexpr float kZeros[kMaxValueDim] = {};
  for (int token = firstPaddingToken(problem_); token < problem_.tokens; ++token) {
    for (int head = 0; head < problem_.heads; ++head) {
      kernels_.writeRow(kZeros, problem_.valueDim, problem_.type, problem_.out.address(0, token, head),
                        problem_.out.channelStride);
      if (problem_.lse.data != nullptr) store(problem_.lse.address(0, token, head), kMinusInfinity);
    }
  }
}

}  // namespace xqa::detail::cpu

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

void multiplyByChannels(const Scale& factor, int kvHead, int dim, float* channels) {
  if (!factor.hasChannels()) return;
  for (int channel = 0; channel < dim; ++channel) channels[channel] *= factor.of(kvHead, channel);
}

}  // namespace

Attention::Attention(const Problem& problem, const Isa& isa, int threads)
    : problem_(problem),
      kernels_(isa.kernelsFor(problem)),
      integerKeys_(isa.integerKeysFor(problem)),
      schedules_(makeSchedules(problem, threads)),
      threads_(threads),
      outStride_(outStride(problem)),
      maxRows_(greater(schedules_.prefix.schedule.maxRows, schedules_.requests.maxRows)),
      cutPartials_(greater(schedules_.prefix.schedule.partials, schedules_.requests.partials)),
      finishedPartials_(cutPartials_),
      partialFloats_(roundUp(maxRows_ * (outStride_ + 2), kFloatsPerLine)) {
  const size_t shares = greater(schedules_.prefix.schedule.shareEnds.size(), schedules_.requests.shareEnds.size());
  const size_t workers = std::min<size_t>(threads, shares), floats = (cutPartials_ + 2 * workers) * partialFloats_;
  const size_t sharedRows = schedules_.prefix.rows.size() * problem.kvHeads;
  scratch_ = reusedArray<Scratch>(workers);
  const size_t lines = ceilDiv<size_t>(floats + sharedRows * (outStride_ + 2), kFloatsPerLine);
  partials_ = reinterpret_cast<float*>(reusedArray<Line>(lines));
  prefix_.out = partials_ + floats;
  prefix_.max = prefix_.out + sharedRows * outStride_;
  prefix_.sum = prefix_.max + sharedRows;
}

void Attention::run() {
  runSchedule(schedules_.prefix.schedule);
  runSchedule(schedules_.requests);
  writePaddingTokens();
}

void Attention::runSchedule(const Schedule& schedule) {
  const std::vector<size_t>& ends = schedule.shareEnds;
  parallelFor(threads_, ends.size(), [&](int worker, size_t share) {
    for (size_t piece = share == 0 ? 0 : ends[share - 1]; piece < ends[share]; ++piece) {
      runPiece(worker, schedule, schedule.pieces[piece]);
    }
  });
}

Partial Attention::partial(size_t index) const {
  float* out = partials_ + index * partialFloats_;
  float* max = out + maxRows_ * outStride_;
  return {max, max + maxRows_, out};
}

void Attention::runPiece(int worker, const Schedule& schedule, const Piece& piece) {
  const DivisibleTask& task = schedule.tasks[piece.task];
  Scratch& scratch = scratch_[worker];
  scratch.integerKeys = integerKeys_;
  if (givesScores(problem_)) return score(task, piece, scratch);
  const int parts = piece.endPart - piece.firstPart;
  const int results = problem_.batchInvariant ? parts : 1, partsEach = parts / results;
  const auto attend = [&](int result, const Partial& into) {
    const int part = piece.firstPart + result * partsEach;
    if (task.tokens.size() == 0) return clear(task, into);
    kernels_.attend(problem_, task, task.partBegin(part), task.partBegin(part + partsEach), scratch, into);
  };
  listRows(schedule, task, scratch.rows);
  if (task.tokens.size() > 0) loadQueries(task, scratch);

  if (piece.partial < 0) {
    const Partial total = partial(cutPartials_ + 2 * worker), next = partial(cutPartials_ + 2 * worker + 1);
    attend(0, total);
    for (int result = 1; result < results; ++result) {
      attend(result, next);
      merge(task, next, total);
    }
    finish(schedule, task, scratch.rows, total);
    return;
  }

  for (int result = 0; result < results; ++result) attend(result, partial(piece.partial + result));
  std::atomic<int>& finished = finishedPartials_[task.firstPartial];
  if (finished.fetch_add(results) + results < task.partials) return;  // the last to finish merges
  finished = 0;
  const Partial total = partial(task.firstPartial);
  for (int index = 1; index < task.partials; ++index) merge(task, partial(task.firstPartial + index), total);
  finish(schedule, task, scratch.rows, total);
}

// A piece owns the slots from its first token up to the next piece's. It clears them, and the kernel fills in some.
void Attention::score(const DivisibleTask& task, const Piece& piece, Scratch& scratch) const {
  const int begin = task.partBegin(piece.firstPart), end = task.partBegin(piece.endPart), group = problem_.group;
  const int firstSlot = piece.firstPart == 0 ? 0 : task.tokens.place(begin);
  const int endSlot = piece.endPart == task.parts ? problem_.cache.capacity : task.tokens.place(end);
  for (Int64 row = task.firstRow; row < task.firstRow + task.rows; row += group) {
    for (int head = task.firstHead; head < task.firstHead + task.heads; ++head) {
      clearScores(Row{task.request, static_cast<int>(row / group), 0}.in(problem_.scores, head), firstSlot, endSlot);
    }
  }

  // A large group's rows take turns. A list may name a token again, so there they finish one tile before the next.
  const int step = listsTokens(problem_) && group > task.rows ? task.tileTokens : end - begin;
  for (int first = begin; first < end; first += step) {
    DivisibleTask turn = task;
    for (int left = greater(group, task.rows); left > 0; left -= turn.rows, turn.firstRow += turn.rows) {
      turn.rows = lesser(left, task.rows);
      turn.listOwnRows(problem_, scratch.rows);
      loadQueries(turn, scratch);
      kernels_.attend(problem_, turn, first, lesser(first + step, end), scratch, {});
    }
  }
}

void Attention::clearScores(char* scores, int begin, int end) const {
  const float unseen = unseenScore(problem_);
  for (Int64 slot = begin, stride = problem_.scores.channelStride; slot < end; ++slot) {
    store(scores + slot * stride, unseen);
  }
}

void Attention::listRows(const Schedule& schedule, const DivisibleTask& task, Row* rows) const {
  if (&schedule == &schedules_.prefix.schedule) {
    std::copy_n(&schedules_.prefix.rows[task.firstRow], task.rows, rows);
    return;
  }
  task.listOwnRows(problem_, rows);
}

void Attention::loadQueries(const Task& task, Scratch& scratch) const {
  const int stride = queryStride(problem_);
  if (problem_.dim % kChannelStep != 0 || problem_.valueDim % kChannelStep != 0) {
    std::fill_n(scratch.queries, task.heads * task.paddedRows() * stride, 0.F);
  }
  for (int index = 0; index < task.rows; ++index) {
    const Row& row = scratch.rows[index];
    const Rotation rotation(problem_, kernels_, row.request, row.query);
    for (int head = 0; head < task.heads; ++head) {
      const int kvHead = task.firstHead + head;
      const auto read = [&](const TokenTensor& tensor, int dim, float* to) {
        kernels_.readRow(row.in(tensor, kvHead * problem_.group + row.member), tensor.channelStride, problem_.type, dim,
                         to);
      };
      float* channels = scratch.queries + (head * task.paddedRows() + index) * stride;
      read(problem_.q, problem_.dim, channels);
      rotation.apply(channels);
      multiplyByChannels(problem_.cache.k.factor, kvHead, problem_.dim, channels);
      if (problem_.qv.data == nullptr) continue;
      channels += padded(problem_.dim);
      read(problem_.qv, problem_.valueDim, channels);
      multiplyByChannels(problem_.cache.v.factor, kvHead, problem_.valueDim, channels);
    }
  }
}

void Attention::clear(const Task& task, const Partial& total) const {
  const int rows = task.heads * task.paddedRows();
  std::fill_n(total.max, rows, std::numeric_limits<float>::lowest());
  std::fill_n(total.sum, rows, 0.F);
  std::fill_n(total.out, rows * outStride_, 0.F);
}

void Attention::mergeRow(const Partial& part, Int64 from, const Partial& total, int into) const {
  const float max = greater(total.max[into], part.max[from]);
  const float totalWeight = std::exp(total.max[into] - max), partWeight = std::exp(part.max[from] - max);
  total.max[into] = max;
  total.sum[into] = total.sum[into] * totalWeight + part.sum[from] * partWeight;
  float* sums = total.out + into * outStride_;
  const float* added = part.out + from * outStride_;
  for (int channel = 0, dim = problem_.valueDim; channel < dim; ++channel) {
    sums[channel] = sums[channel] * totalWeight + added[channel] * partWeight;
  }
}

void Attention::merge(const Task& task, const Partial& part, const Partial& total) const {
  for (int head = 0; head < task.heads; ++head) {
    const int first = head * task.paddedRows();
    for (int row = first; row < first + task.rows; ++row) mergeRow(part, row, total, row);
  }
}

// The shared prefix's results are kept for the requests' own tasks, which write the output.
void Attention::finish(const Schedule& schedule, const DivisibleTask& task, const Row* rows,
                       const Partial& total) const {
  for (int row = 0; row < task.rows; ++row) {
    for (int head = 0; head < task.heads; ++head) {
      const int index = head * task.paddedRows() + row, kvHead = task.firstHead + head;
      const Int64 shared = (task.firstSharedRow + row) * problem_.kvHeads + kvHead;
      if (&schedule == &schedules_.prefix.schedule) {
        prefix_.max[shared] = total.max[index];
        prefix_.sum[shared] = total.sum[index];
        std::copy_n(total.out + index * outStride_, problem_.valueDim, prefix_.out + shared * outStride_);
        continue;
      }
      if (task.firstSharedRow != kNotShared) mergeRow(prefix_, shared, total, index);
      writeRow(rows[row], kvHead, total, index);
    }
  }
}

void Attention::writeRow(const Row& row, int kvHead, const Partial& total, int index) const {
  const int dim = problem_.valueDim, head = kvHead * problem_.group + row.member;
  const Scale& valueFactor = problem_.cache.v.factor;
  float max = total.max[index], sum = total.sum[index];
  float factor = (valueFactor.hasChannels() ? 1 : valueFactor.of(kvHead)) / problem_.outScale.of();
  if (problem_.sinks.data != nullptr) {
    const float sink = loadFloat(problem_.sinks, 0, head);
    max = greater(max, sink);
    const float decay = std::exp(total.max[index] - max);
    sum = sum * decay + std::exp(sink - max);
    factor *= decay;
  }

  float* channels = total.out + index * outStride_;
  if (total.sum[index] == 0) {
    std::fill_n(channels, dim, 0.F);
    factor = 1;
  } else {
    factor /= sum;
    multiplyByChannels(valueFactor, kvHead, dim, channels);
  }
  kernels_.writeRow(channels, factor, dim, problem_.outType, row.in(problem_.out, head), problem_.out.channelStride);
  if (problem_.lse.data != nullptr) store(row.in(problem_.lse, head), problem_.storedLse(max + std::log(sum)));
}

void Attention::writePaddingTokens() const {
  static constexpr float kZeros[kMaxValueDim] = {};
  for (int token = firstPaddingToken(problem_); token < problem_.tokens; ++token) {
    for (int head = 0; givesScores(problem_) && head < problem_.kvHeads; ++head) {
      clearScores(problem_.scores.address(0, token, head), 0, problem_.cache.capacity);
    }
    for (int head = 0; !givesScores(problem_) && head < problem_.heads; ++head) {
      kernels_.writeRow(kZeros, 1, problem_.valueDim, problem_.outType, problem_.out.address(0, token, head),
                        problem_.out.channelStride);
      if (problem_.lse.data != nullptr) store(problem_.lse.address(0, token, head), problem_.storedLse(kMinusInfinity));
    }
  }
}

}  // namespace xqa::detail::cpu

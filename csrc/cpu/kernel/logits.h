// From scaled products to logits, in place: softcap, ALiBi, the mask, and -inf for what a row does not see.
#pragma once

#include "cpu/kernel/prefetch.h"
#include "cpu/kernel/rows.h"
#include "cpu/kernel/vector.h"

namespace xqa::detail::cpu {

template <typename Math>
class Logits {
  using V = Vector<Math>;
  using Floats = typename Math::Floats;
  using Ints = typename Math::Ints;
  static constexpr int kLanes = V::kLanes, kSpan = V::kSpan;

 public:
  XQA_INLINE Logits(const Problem& problem, const Task& task, const MaskRows& mask, Scratch& scratch)
      : problem_(problem), task_(task), mask_(mask), scratch_(scratch), quads_(task.quads()) {
    if (hasAlibi()) loadSlopes();
  }

  // Works out what all heads share.
  void startTile(const Tile& tile) {
    if (tile.allSeen && !hasAlibi()) return;
    int tokens[kTileTokens], count = 0;
    for (int index = 0; index < tile.runCount; ++index) {
      const Run run = tile.runs[index];
      for (int token = run.token; token < run.token + run.count; ++token) tokens[count++] = token;
    }
    while (count < tile.paddedCount) tokens[count++] = kNoToken;
    for (int index = 0; index < count; ++index) {
      tokenPositions_[index] = positionOf(problem_, task_.request, tokens[index]);
    }
    if (tile.allSeen) return;
    problem_.draftMask.data == nullptr ? hideByRanges(count) : hideByTree(tokens, count);
  }

  XQA_INLINE void adjust(const Tile& tile, int head) {
    if (tile.isMasked && (head == 0 || mask_.differsByHead())) loadBiases(tile, head);
    if (tile.allSeen && !tile.isMasked && !hasAlibi() && problem_.softcap == 0) return;
    for (int quad = 0; quad < quads_; ++quad) adjustQuad(tile, quad, slopes_[head * quads_ + quad]);
  }

 private:
  struct Ranges {
    Ints sinkBegin, sinkEnd, begin, end;
  };

  XQA_INLINE bool hasAlibi() const { return problem_.alibiSlopes.data != nullptr; }

  // Padding rows repeat the last real one.
  XQA_INLINE const Row& rowAt(int index) const { return scratch_.rows[lesser(index, task_.rows - 1)]; }

  XQA_INLINE bool startsQuery(int index) const {
    return index == 0 || (index < task_.rows && rowAt(index).member == 0);
  }

  void loadSlopes() {
    for (int index = 0; index < quads_ * kQuad; ++index) {
      const Row& row = rowAt(index);
      const int quad = index / kQuad;
      V::setSpan(queryPositions_[quad], index, Sight::of(problem_, row.request, row.query).position);
      for (int head = 0; head < task_.heads; ++head) {
        const int queryHead = (task_.firstHead + head) * problem_.group + row.member;
        V::setSpan(slopes_[head * quads_ + quad], index, loadFloat(problem_.alibiSlopes, row.request.index, queryHead));
      }
    }
  }

  // Without a tree a token's position is its index, and a row sees two ranges of them. Lists hold only what is seen.
  void hideByRanges(int count) {
    if (!hasRanges_) loadRanges();
    for (int quad = 0; quad < quads_; ++quad) {
      const Ranges seen = ranges_[quad];
      for (int token = 0; token < count; token += kSpan) {
        const auto at = bitCast<Ints>(Math::splatSpan(tokenPositions_ + token));
        const Ints visible = ((at >= seen.begin) & (at < seen.end)) | ((at >= seen.sinkBegin) & (at < seen.sinkEnd));
        store(scratch_.visible + quad * kQuadScores + token * kQuad, visible);
      }
    }
  }

  void loadRanges() {
    TokenSet seen{0, 0, 0, kMaxTokens, 0, 0, 0};
    for (int index = 0; index < quads_ * kQuad; ++index) {
      const Row& row = rowAt(index);
      if (startsQuery(index) && !listsTokens(problem_))
        seen = TokenSet::of(problem_, row.request, row.query, row.query);
      Ranges& ranges = ranges_[index / kQuad];
      V::setSpan(ranges.sinkBegin, index, seen.sinkBegin);
      V::setSpan(ranges.sinkEnd, index, seen.sinkEnd);
      V::setSpan(ranges.begin, index, seen.begin);
      V::setSpan(ranges.end, index, seen.end);
    }
    hasRanges_ = true;
  }

  void hideByTree(const int* tokens, int count) {
    int visible[kTileTokens];
    for (int index = 0; index < quads_ * kQuad; ++index) {
      const Row& row = rowAt(index);
      if (startsQuery(index)) {
        const Sight sight = Sight::of(problem_, row.request, row.query);
        for (int token = 0; token < count; ++token) {
          visible[token] = sight.sees(problem_, row.request, tokens[token], tokenPositions_[token]);
        }
      }
      int* mask = scratch_.visible + index / kQuad * kQuadScores + index % kQuad * kSpan;
      for (int token = 0; token < count; token += kSpan) {
        __builtin_memcpy(mask + token * kQuad, visible + token, kSpan * sizeof(int));
      }
    }
  }

  void loadBiases(const Tile& tile, int head) {
    alignas(kCacheLine) float rows[kQuad][kTileTokens];
    if (tile.firstToken == kNoToken || tile.count < kTileTokens) __builtin_memset(rows, 0, sizeof rows);
    for (int quad = 0; quad < quads_; ++quad) {
      const float* biases[kQuad];
      for (int row = 0; row < kQuad; ++row) {
        const char* entries = mask_.of(head, quad * kQuad + row);
        const bool repeats = row > 0 && entries == mask_.of(head, quad * kQuad + row - 1);
        biases[row] = repeats ? biases[row - 1] : rows[row];
        if (!repeats) readBiases(tile, entries, rows[row]);
      }
      for (int token = 0; token < tile.paddedCount; token += kLanes) {
        Floats vectors[kQuad];
        XQA_UNROLL for (int row = 0; row < kQuad; ++row) vectors[row] = load<Floats>(biases[row] + token);
        V::template transposeQuad<kSpan>(vectors);
        float* to = scratch_.biases + quad * kQuadScores + token * kQuad;
        XQA_UNROLL for (int vector = 0; vector < kQuad; ++vector) store(to + vector * kLanes, vectors[vector]);
      }
    }
  }

  void readBiases(const Tile& tile, const char* entries, float* biases) const {
    const Mask& mask = problem_.mask;
    const Int64 stride = mask.rows.channelStride;
    tile.forEachRange([&](int index, int first, int count) {
      const char* __restrict from = entries + first * stride;
      // A core follows too few streams by itself. The next tile's first entries have been read already.
      for (Int64 offset = 0; stride <= kWord && offset < count * stride; offset += kCacheLine) {
        __builtin_prefetch(from + 2 * count * stride + offset, 0, kIntoL2);
      }
      if (mask.kind == Mask::Kind::kBias) return readRow<Math>(from, stride, mask.biasType, count, biases + index);
      const auto read = [&, to = biases + index](Int64 step) {
        for (int token = 0; token < count; ++token) to[token] = from[token * step] != 0 ? 0 : -__builtin_inff();
      };
      stride == 1 ? read(1) : read(stride);  // the first vectorises
    });
  }

  void adjustQuad(const Tile& tile, int quad, const Floats& slopes) const {
    const Floats unseen = V::all(-__builtin_inff());
    const float softcap = problem_.softcap;
    const bool alibi = hasAlibi(), biased = tile.isMasked, hides = !tile.allSeen;
    const int first = quad * kQuadScores, count = tile.paddedCount * kQuad;
    Scratch& scratch = scratch_;
    for (int index = 0; index < count; index += kLanes) {
      auto logits = load<Floats>(scratch.scores + first + index);
      if (softcap != 0) logits = V::tanh(logits / softcap) * softcap;
      if (alibi) {
        const Ints distance = queryPositions_[quad] - bitCast<Ints>(Math::splatSpan(tokenPositions_ + index / kQuad));
        logits -= slopes * __builtin_convertvector(distance < 0 ? -distance : distance, Floats);
      }
      if (biased) {
        const auto biases = load<Floats>(scratch.biases + first + index);
        logits = biases == unseen ? unseen : logits + biases;
      }
      if (hides) logits = load<Ints>(scratch.visible + first + index) != 0 ? logits : unseen;
      store(scratch.scores + first + index, logits);
    }
  }

  Floats slopes_[kMaxRows / kQuad];
  Ints queryPositions_[kMaxRowsPerHead / kQuad];
  Ranges ranges_[kMaxRowsPerHead / kQuad];
  int tokenPositions_[kTileTokens];
  bool hasRanges_ = false;
  const Problem& problem_;
  const Task& task_;
  const MaskRows& mask_;
  Scratch& scratch_;
  const int quads_;
};

}  // namespace xqa::detail::cpu

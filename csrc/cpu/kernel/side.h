// The keys or the values of a task: takes each tile through their format's loops.
#pragma once

#include "cpu/kernel/loops.h"

namespace xqa::detail::cpu {

template <typename Math>
class Side {
  using P = Products<Math>;
  using Many = ManyRows<Math>;
  using Floats = typename Math::Floats;
  static constexpr int kLanes = P::kLanes, kSpan = P::kSpan, kPerWord = P::kPerWord;
  static constexpr int kMostQuadsInPlace = kSpan > 1 ? 4 : 1;  // more are worth a compact copy of values as they are

  static constexpr float kMostLogitError = 0x1p-8F;  // that integers may cause: as much as a bfloat16 weight has

  struct ScaleValue {
    float value;
    explicit ScaleValue(float scale = 0) : value(scale) {}
  };

 public:
  // `side` is 0 for the keys and 1 for the values.
  Side(const CacheTensor& tensor, int dim, const Task& task, Scratch& scratch, int side)
      : tensor_(tensor),
        task_(task),
        scratch_(scratch),
        loops_(Loops<Math>::of(tensor, dim, task.rows)),
        integers_(side == 0 ? integersFor(task, scratch.integerKeys) : nullptr),
        traits_(traitsOf(tensor.type)),
        dim_(dim),
        quads_(task.quads()),
        foldedGroup_(scalesEachChannel(tensor, dim) ? 0 : tensor.tokenScales.group),
        inRegisters_(quads_ <= loops_.mostQuads),
        scaleValues_(tensor.tokenScales.group == 0
                         ? nullptr
                         : entriesForScales<ScaleValue, Scaling::kBytePer16>(tensor.tokenScales.type)),
        channelScales_(scratch.channelScales[side]) {}

  // For one head and a whole tile.
  XQA_INLINE int scoringWork() const { return work(inRegisters_ || loops_.isOperand); }
  XQA_INLINE int weighingWork() const { return work(weighsInPlace()); }

  // Lays out the queries that start `offset` floats into each of the kernel's rows, for `score`.
  void packQueries(int stride, int offset) {
    const int dim = padded(dim_);
    queries_ = scratch_.packedQueries + task_.heads * task_.paddedRows() * offset / kPerWord;
    const int rows = loops_.forOneRow ? 1 : task_.paddedRows();
    for (int head = 0; head < task_.heads; ++head) {
      for (int row = 0; row < rows; ++row) {
        const int first = head * task_.paddedRows();
        alignas(kCacheLine) char operands[kMaxHeadDim * P::kOperandBytes];
        float* packed = queries_ + first * rowWords();
        const float* query = row < task_.rows ? scratch_.queries + (first + row) * stride + offset
                                              : reinterpret_cast<const float*>(Tile::zeros());
        if (integers_ != nullptr) {
          const float error = integers_->packQuery(query, row % kQuad, dim, integerQueries(head, row / kQuad));
          queryErrors_[head] = row == 0 ? error : GroupScale::largerOf(error, queryErrors_[head]);
        }
        makeOperands(query, loops_.forOneRow ? reinterpret_cast<char*>(packed) : operands);
        if (!inRegisters_) {
          Many::packQuery(operands, row, dim, quads_, packed);
        } else if (!loops_.forOneRow) {
          P::packQuery(operands, row, dim, packed);
        }
      }
    }
  }

  // Turns to one of the task's heads in a tile.
  void locate(const Tile& tile, int head) {
    tile_ = &tile;
    head_ = head;
    tokens_ = tile.paddedCount;
    tile.address(tensor_, task_.firstHead + head, vectors_);
    if (loops_.scaling == Scaling::kNone) return;
    tile.address(tensor_.tokenScales, task_.firstHead + head, scales_);
    // The zeros have no room for scales that lie far apart, so a token that is not read borrows another's.
    if (!tile.allSeen) lendScales();
    if (!readsScalesInPlace()) copyScales();
  }

  // Sets the scores to scale x queries x these vectors, or adds that to them.
  void score(float scale, bool adds, Prefetcher& prefetcher) {
    if (!tensor_.factor.hasChannels()) scale *= tensor_.factor.of(task_.firstHead + head_);
    const int dim = padded(dim_), quadFloats = kQuad * rowWords();
    const float* queries = queries_ + head_ * quads_ * quadFloats;
    const bool inPlace = loops_.isOperand && !inRegisters_;
    const char* staged[Many::kKeyTokens];
    for (int token = 0; token < Many::kKeyTokens; ++token) staged[token] = reinterpret_cast<char*>(stagedKey(token));

    forEachStretch(inPlace ? Many::kKeyChannels : loops_.channels, [&](const Stretch& stretch) {
      loadFactors(stretch, scale * loops_.factor);
      const Scores to{scratch_.scores, factors_, adds || stretch.first > 0};
      const bool inIntegers = integers_ != nullptr && integersSuffice();
      if (inRegisters_ || inIntegers) {
        for (int quad = 0; quad < quads_; ++quad) {
          const Scores ofQuad{to.scores + quad * kQuadScores, to.factors, to.adds};
          inIntegers ? integers_->score(stretch, integerQueries(head_, quad), ofQuad, prefetcher)
                     : loops_.score(stretch, queries + quad * quadFloats, ofQuad, prefetcher);
        }
        return;
      }
      for (unsigned block = 0; block < stretch.tokens; block += Many::kKeyTokens) {
        const unsigned tokens = lesser<unsigned>(Many::kKeyTokens, stretch.tokens - block);
        const bool stages = !inPlace || !Many::reaches(stretch.vectors + block, tokens);
        for (unsigned token = 0; stages && token < tokens; token += kBlockTokens) {
          loops_.stageKeys(stretch, block + token, stagedKey(token), prefetcher);
        }
        Many::score(stages ? staged : stretch.vectors + block, stretch, block, queries, dim, quads_, to, prefetcher);
      }
    });
  }

  // out = out * decay + weights x these vectors, where the softmax has left the weights in place of the scores.
  void weigh(const Floats* decay, float* out, int stride, Prefetcher& prefetcher) {
    const bool asTheyAre = foldedGroup_ == 0 && Math::kOperand == Element::kFloat32;
    const Sums to{reinterpret_cast<char*>(asTheyAre ? scratch_.scores : scratch_.weights),
                  reinterpret_cast<const float*>(decay), out, stride, quads_};
    forEachStretch(loops_.channels, [&](const Stretch& stretch) {
      if (!asTheyAre) prepareWeights(stretch);
      if (weighsInPlace()) return loops_.weigh(stretch, to, prefetcher);
      for (Stretch part = stretch; part.first < stretch.end; part.first = part.end) {
        part.end = lesser(part.first + kChannelStep, stretch.end);
        loops_.stageValues(part, scratch_.staged, prefetcher);
        Many::weigh(scratch_.staged, part, to, prefetcher);
      }
    });
  }

  // Makes real values of what `weigh` has added up, but for the tensor's factor.
  XQA_INLINE void restore(float* out, int stride) const {
    for (int head = 0; loops_.restore != nullptr && head < task_.heads; ++head) {
      for (int row = 0; row < task_.rows; ++row)
        loops_.restore(out + (head * task_.paddedRows() + row) * stride, padded(dim_));
    }
  }

 private:
  static XQA_INLINE const IntegerKeys* integersFor(const Task& task, const IntegerKeys* given) {
    return given != nullptr && task.rows > 1 && task.quads() <= given->mostQuads && !Many::kServesAll ? given : nullptr;
  }

  XQA_INLINE float* integerQueries(int head, int quad) const {
    return scratch_.integerQueries + (head * quads_ + quad) * (kLanes + kQuad * padded(dim_) / 2);
  }

  // Whatever the keys' codes, with these factors.
  XQA_INLINE bool integersSuffice() const {
    int largest = 0;  // as bits, among which NaN is the largest magnitude
    for (unsigned token = 0; token < tokens_; ++token)
      largest = greater(largest, load<int>(factors_ + token) & 0x7fffffff);
    return queryErrors_[head_] * 128 * bitCast<float>(largest) <= kMostLogitError;
  }

  XQA_INLINE int work(bool inPlace) const {
    if (integers_ != nullptr) return task_.tileTokens * ceilDiv(dim_, 2 * kLanes) * Many::work(quads_);
    return task_.tileTokens * ceilDiv(dim_, loops_.vectorChannels) *
           (Many::work(quads_) + (inPlace ? 0 : P::kStagingWork));
  }

  XQA_INLINE void makeOperands(const float* query, char* operands) const {
    alignas(kCacheLine) float arranged[kMaxHeadDim];
    if (loops_.arrange != nullptr) loops_.arrange(query, padded(dim_), arranged);
    const float* channels = loops_.arrange != nullptr ? arranged : query;
    for (int channel = 0; channel < padded(dim_); channel += 2 * kLanes) {
      Math::storeOperands(operands + channel * P::kOperandBytes, load<Floats>(channels + channel),
                          load<Floats>(channels + channel + kLanes));
    }
  }

  XQA_INLINE bool weighsInPlace() const {
    return inRegisters_ || (loops_.isOperand && loops_.weigh != nullptr && quads_ <= kMostQuadsInPlace);
  }

  XQA_INLINE float* stagedKey(unsigned token) const { return scratch_.staged + token * (kMaxHeadDim / kPerWord); }
  XQA_INLINE int rowWords() const { return padded(dim_) / kPerWord; }
  XQA_INLINE int vectorBytes() const { return traits_.bytesFor(dim_); }

  // A stretch ends with each folded group. Channels past the last whole `step` are read from a zero-padded copy.
  template <typename Function>
  XQA_INLINE void forEachStretch(unsigned step, const Function& function) {
    const unsigned dim = dim_, whole = dim & ~(step - 1);
    Stretch stretch{vectors_, scales_, loops_.table, 0, 0, tokens_};
    for (; stretch.first < dim; stretch.first = stretch.end) {
      if (stretch.first < whole) {
        stretch.end = foldedGroup_ == 0 ? whole : lesser(stretch.first + foldedGroup_, whole);
      } else {
        stretch.end = whole + step;
        stretch.vectors = copyRaggedEnds(traits_.bytesFor(whole), traits_.bytesFor(step));
      }
      function(stretch);
    }
  }

  const char* const* copyRaggedEnds(int offset, int bytes) {
    const int rest = vectorBytes() - offset;
    char* copy = reinterpret_cast<char*>(scratch_.raggedEnds);
    __builtin_memset(copy, 0, tokens_ * bytes);
    for (unsigned token = 0; token < tokens_; ++token, copy += bytes) {
      __builtin_memcpy(copy, vectors_[token] + offset, rest);
      copies_[token] = copy - offset;
    }
    return copies_;
  }

  XQA_RARE void lendScales() {
    const char* lent = nullptr;
    for (unsigned token = 0; token < tokens_; ++token) lent = scales_[token] == Tile::zeros() ? lent : scales_[token];
    for (unsigned token = 0; token < tokens_; ++token) {
      if (scales_[token] == Tile::zeros()) scales_[token] = lent;
    }
  }

  XQA_INLINE bool readsScalesInPlace() const {
    const TokenScales& scales = tensor_.tokenScales;
    const bool floats = loops_.scaling == Scaling::kFloats;
    return floats == (scales.type == Element::kFloat32) && scales.groupStride == traitsOf(scales.type).bytesFor(1) &&
           scales.group == groupOf(loops_.scaling) && dim_ % loops_.channels == 0;
  }

  // Gives the reader the scales as it needs them: side by side, one for each kScaleStep channels.
  void copyScales() {
    const TokenScales& scales = tensor_.tokenScales;
    const unsigned tokens = tokens_;
    for (int step = 0; step < padded(dim_) / kScaleStep; ++step) {
      const Int64 offset = lesser(step * kScaleStep, dim_ - 1) / scales.group * scales.groupStride;
      for (unsigned token = 0; token < tokens; ++token) {
        const char* scale = scales_[token] + offset;
        float* copies = channelScales_[token];
        if (loops_.scaling != Scaling::kFloats) {
          reinterpret_cast<char*>(copies)[step] = *scale;
        } else {
          copies[step] = scaleValues_ == nullptr ? load<float>(scale) : scaleValues_[load<uint8_t>(scale)].value;
        }
      }
    }
    for (unsigned token = 0; token < tokens; ++token) scales_[token] = reinterpret_cast<char*>(channelScales_[token]);
  }

  // Each token's scale for the stretch, if it is folded, times `factor`.
  void loadFactors(const Stretch& stretch, float factor) {
    if (foldedGroup_ == 0) {
      for (int token = 0; token < kTileTokens; token += kLanes) store(factors_ + token, P::V::all(factor));
      return;
    }
    const TokenScales& scales = tensor_.tokenScales;
    const Int64 offset = stretch.first / foldedGroup_ * scales.groupStride, stride = scales.slotStride;
    float* __restrict to = factors_;
    for (const Run *run = tile_->runs, *end = run + tile_->runCount; run < end; to += run++->count) {
      const char* from = run->token == kNoToken ? Tile::zeros()
                                                : scales.address(run->row, task_.firstHead + head_, run->slot) + offset;
      int token = 0;
      for (; scaleValues_ == nullptr && stride == kWord && token + kLanes <= run->count; token += kLanes) {
        store(to + token, load<Floats>(from + token * kWord) * factor);
      }
      for (; token < run->count; ++token) {
        const char* scale = from + token * stride;
        to[token] = (scaleValues_ == nullptr ? load<float>(scale) : scaleValues_[load<uint8_t>(scale)].value) * factor;
      }
    }
    while (to < factors_ + tokens_) *to++ = 0;
  }

  void prepareWeights(const Stretch& stretch) {
    if (foldedGroup_ != 0) loadFactors(stretch, 1);
    const unsigned tokens = tokens_;
    for (int quad = 0; quad < quads_; ++quad) {
      const float* from = scratch_.scores + quad * kQuadScores;
      char* to = reinterpret_cast<char*>(scratch_.weights) + quad * kQuadScores * P::kOperandBytes;
      for (unsigned token = 0; token < tokens; token += 2 * kSpan) {
        auto low = load<Floats>(from + token * kQuad), high = load<Floats>(from + token * kQuad + kLanes);
        if (foldedGroup_ != 0) {
          low *= Math::splatSpan(factors_ + token);
          high *= Math::splatSpan(factors_ + token + kSpan);
        }
        Many::packWeights(low, high, token, to);
      }
    }
  }

  alignas(kCacheLine) float factors_[kTileTokens];
  const char* vectors_[kTileTokens + kBlockTokens];
  const char* scales_[kTileTokens + kBlockTokens];
  const char* copies_[kTileTokens];
  const CacheTensor& tensor_;
  const Task& task_;
  Scratch& scratch_;
  const Loops<Math> loops_;
  const IntegerKeys* const integers_;
  const FormatTraits traits_;
  const int dim_, quads_;
  const int foldedGroup_;  // channels that share a token scale which multiplies scores and weights; 0 for none
  const bool inRegisters_;
  const ScaleValue* const scaleValues_;  // of each code, if the token scales have one byte
  float (*const channelScales_)[kMaxHeadDim / kScaleStep];
  float queryErrors_[kMaxRows / kQuad];  // of each head's integers
  const Tile* tile_ = nullptr;
  float* queries_ = nullptr;
  int head_ = 0;
  unsigned tokens_ = 0;
};

}  // namespace xqa::detail::cpu

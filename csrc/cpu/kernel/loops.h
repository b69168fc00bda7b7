// The choice of a reader, and of the loops built on it, for keys or values.
#pragma once

#include <type_traits>

#include "cpu/kernel/many_rows.h"

namespace xqa::detail::cpu {

// A reader's traits and loops, as run-time values. `Math` keeps each instruction set's copy apart.
template <typename Math>
struct Loops {
  int channels, vectorChannels, mostQuads;
  float factor;
  bool isOperand, forOneRow;
  Scaling scaling;
  const void* table;
  void (*score)(const Stretch&, const float* queries, const Scores&, Prefetcher&);
  void (*weigh)(const Stretch&, const Sums&, Prefetcher&);
  void (*stageKeys)(const Stretch&, unsigned block, float* staged, Prefetcher&);
  void (*stageValues)(const Stretch&, float* staged, Prefetcher&);
  void (*arrange)(const float*, int, float*);  // this and the next are null if they would do nothing
  void (*restore)(float*, int);

  static Loops of(const CacheTensor& tensor, int dim, int rows) {
    const TokenScales& scales = tensor.tokenScales;
    return withFormat(tensor.type, [&](auto format) {
      constexpr Element kType = decltype(format)::kType;
      constexpr FormatTraits kTraits = Format<kType>::kTraits;
      const bool scaled = scalesEachChannel(tensor, dim);
      if constexpr (kTraits.bits == 4) {
        if (scaled && scales.type != Element::kFloat32) {
          const bool per32 = scales.group == 32 && scales.groupStride == 1;
          return per32 ? of<kType, Scaling::kBytePer32>(scales.type, rows)
                       : of<kType, Scaling::kBytePer16>(scales.type, rows);
        }
      }
      if constexpr (kTraits.isNarrow()) {
        if (scaled) return of<kType, Scaling::kFloats>(scales.type, rows);
      }
      return of<kType, Scaling::kNone>(scales.type, rows);
    });
  }

 private:
  template <Element kType, Scaling kScaling>
  static Loops of(Element scaleType, int rows) {
    using Reader = decltype(Math::template reader<kType, kScaling>());
    Loops loops{};
    if constexpr (!std::is_void_v<Reader>) {
      using P = ProductsOf<Math, kType, Reader>;
      loops.channels = P::kChannels;
      loops.vectorChannels = P::kVectorChannels;
      constexpr int kMostQuads = ManyRows<Math>::kServesAll ? 0 : Reader::kMostQuads;
      loops.mostQuads = kMostQuads;
      loops.factor = Reader::kFactor;
      loops.isOperand = Reader::kIsOperand;
      loops.scaling = Reader::kScaling;
      loops.table = Reader::table(scaleType);
      if constexpr (kMostQuads > 0) {
        loops.score = P::template score<kQuad>;
        loops.weigh = P::weighQuads;
      }
      if constexpr (kMostQuads > 0 && kScaling != Scaling::kFloats) {
        loops.forOneRow = rows == 1;
        if (loops.forOneRow) loops.score = P::template score<1>;
        if (loops.forOneRow) loops.weigh = P::weighLoneRow;
      }
      loops.stageKeys = P::stageKeys;
      loops.stageValues = P::stageValues;
      if constexpr (!Reader::kInOrder) loops.arrange = P::arrange;
      if constexpr (!Reader::kInOrder || Reader::kFactor != 1 || P::kPerWord > 1) loops.restore = P::restore;
    }
    return loops;
  }
};

}  // namespace xqa::detail::cpu

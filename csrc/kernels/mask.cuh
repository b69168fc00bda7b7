// The caller's `mask`. It is read twice: ahead of the copies, to find the tiles that it hides, and for the logits.
#pragma once

#include "kernels/schedule.cuh"
#include "kernels/tile.cuh"

namespace xqa::detail {

constexpr int kMaskBytes = has(kBias32) ? 4 : has(kBias16) ? 2 : 1;
using MaskEntry = Either<has(kBias32), unsigned, Either<has(kBias16), unsigned short, unsigned char>>;
constexpr Element kBiasType = has(kBias32) ? Element::kFloat32 : kQueryType;

// The entries of one of a unit's rows.
class MaskRow {
 public:
  MaskRow() = default;
  XQA_INLINE MaskRow(const Problem& problem, const Unit& unit, int row)
      : entries_(kept(addressOf(problem.mask.rows, unit, rowOf(problem, unit, lesser(row, unit.rows - 1))))) {}

  // Any token will do, even kNoToken: one that the request lacks is unseen, whatever this gives.
  XQA_INLINE float applied(const Mask& mask, int token, float logit) const {
    const unsigned entry = at(mask, lesser<unsigned>(token, mask.length - 1));
    if constexpr (!has(kBias)) return entry != 0 ? logit : -infinity();
    float bias = widenFloat(kBiasType, entry);
    if (kBiasType == Element::kBFloat16) asm("cvt.f32.bf16 %0, %1;" : "=f"(bias) : "h"(static_cast<short>(entry)));
    return logit + bias;
  }

  // A bit for each token of the tile at `first` that the row does not hide. Rows may begin anywhere, so it loads the
  // aligned chunks around the tile, unless they would leave the row.
  XQA_INLINE unsigned shownTokens(const Mask& mask, int first) const {
    const int skew = (reinterpret_cast<Int64>(entries_) & 15) / kMaskBytes;
    const int begin = first - skew, end = begin + kTileTokens + (skew > 0 ? kChunkEntries : 0);
    unsigned shown = 0;
    if (mask.rows.channelStride != kMaskBytes || begin < 0 || end > mask.length) {
#pragma unroll 4
      for (int i = 0; i < kTileTokens; ++i) shown |= (at(mask, lesser(first + i, mask.length - 1)) != kHidden) << i;
      return shown;
    }
    const uint4* chunks = reinterpret_cast<const uint4*>(entries_ + Int64{begin} * kMaskBytes);
    uint4 loaded[kMaskBytes];
#pragma unroll
    for (int i = 0; i < kMaskBytes; ++i) loaded[i] = chunks[i];
    if (skew > 0) shown = shiftedIn(chunks[kMaskBytes], shown);
#pragma unroll
    for (int i = kMaskBytes - 1; i >= 0; --i) shown = shiftedIn(loaded[i], shown);
    return shown >> skew & (1 << kTileTokens) - 1;
  }

 private:
  static constexpr int kWordEntries = 4 / kMaskBytes, kChunkEntries = 4 * kWordEntries;
  // False, or -inf.
  static constexpr unsigned kHidden = !has(kBias)                      ? 0
                                      : kBiasType == Element::kFloat32 ? 0xff800000
                                      : kBiasType == Element::kFloat16 ? 0xfc00
                                                                       : 0xff80;

  XQA_INLINE unsigned at(const Mask& mask, unsigned token) const {
    const unsigned stride = mask.rows.channelStride;  // the plan has seen to it that it fits
    const MaskEntry* entry;
    asm("mad.wide.u32 %0, %1, %2, %3;" : "=l"(entry) : "r"(token), "r"(stride), "l"(entries_));
    return *entry;
  }

  // Puts a bit for each of the chunk's entries below those of `shown`.
  XQA_INLINE static unsigned shiftedIn(uint4 chunk, unsigned shown) {
    constexpr unsigned kOnes = 0xffffffffu / static_cast<MaskEntry>(-1), kTops = kOnes << (8 * kMaskBytes - 1);
    constexpr unsigned kGathersTops = kMaskBytes == 1 ? 0x00204081 : kMaskBytes == 2 ? 0x8001 : 1;
    const unsigned words[] = {chunk.w, chunk.z, chunk.y, chunk.x};
#pragma unroll
    for (const unsigned word : words) {
      const unsigned differences = word ^ kHidden * kOnes;
      const unsigned tops = ((differences & ~kTops) + ~kTops | differences) & kTops;  // of the entries that differ
      shown = __funnelshift_l(tops * kGathersTops, shown, kWordEntries);
    }
    return shown;
  }

  const char* entries_;
};

// From the unit's first row, `entries`, goes on to the first that shows any of the tile's tokens. 0 if none does.
XQA_INLINE unsigned scanMask(const Problem& problem, const Unit& unit, MaskRow entries, int first) {
  const TokenTensor& rows = problem.mask.rows;
  const int step = rows.headStride != 0 ? 1 : problem.group;
  const int last = has(kSharedMask) || (rows.headStride == 0 && rows.tokenStride == 0) ? 0 : unit.rows - 1;
#pragma unroll 1
  for (int row = 0;; entries = MaskRow(problem, unit, row)) {
    const unsigned shown = entries.shownTokens(problem.mask, first);
    if (shown != 0 || row == last) return shown;
    row = lesser(row + step, last);
  }
}

}  // namespace xqa::detail

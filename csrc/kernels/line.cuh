// The line of work: all of a launch's requests end to end, each as long as it costs, and shared out equally.
// Places on it are floats. They need not be exact, only the same for every block and in order.
#pragma once

#include "kernels/ptx.cuh"
#include "kernels/work.h"

namespace xqa::detail {

struct LineTotals {
  unsigned cost, items;
};

// The blocks at work and their runs. A gang of siblings counts as one block.
class Line {
 public:
  XQA_INLINE Line(const Schedule& schedule, LineTotals totals) {
    const Spread& spread = schedule.spread;
    const float items = totals.items, cost = __fmul_rn(totals.cost, spread.tilesPerCost);
    const bool small = cost < spread.largeCost;
    const float wanted = fmaxf(items, __fmul_rn(cost, small ? spread.perSmallRun : spread.perLargeRun));
    const float quickest = __fmul_rn(__fmaf_rn(items, -kPieceOverhead, cost), spread.perShortestRun);
    float blocks = floorf(fminf(small ? fmaxf(wanted, quickest) : wanted, spread.smCount));
    if (wanted >= spread.grid) blocks = spread.grid;

    // On short runs a second piece costs more than a few idle blocks, so the cuts fall between equal items.
    const float run = fastDivide(cost, blocks), aligned = floorf(fastDivide(blocks + 0.5f, items)) * items;
    const bool isShort = run < kShortRun;
    if (isShort && aligned >= kFewestAligned * blocks) blocks = aligned;

    blocks_ = blocks;
    run_ = fastDivide(totals.cost, blocks);
    overhead_ = isShort ? 0 : kPieceOverhead;
  }

  XQA_INLINE float blocks() const { return blocks_; }
  XQA_INLINE float beginOf(float block) const { return block < blocks_ ? __fmul_rn(block, run_) : infinity(); }

  // The tile at which `item` is cut by a run that begins `at` so many items into their request. A unit's overhead
  // comes after its tiles, but on short runs it would leave blocks without any.
  XQA_INLINE int cut(float at, int item, int tiles) const {
    const int tile = __float2int_rn(__fmul_rn(__saturatef(at - item), tiles + overhead_));
    return lesser(tile, tiles);
  }

 private:
  static constexpr float kShortRun = 8 * kPieceOverhead, kFewestAligned = 0.9f;

  float blocks_, run_;
  int overhead_;
};

// One request's stretch of the line.
struct Stretch {
  float begin, end, items;

  // How many of its items lie before `place`, rounded so that an error in the last bits makes no piece.
  XQA_INLINE float itemsBefore(float place) const {
    constexpr float kKeeps16Bits = 128;
    const float share = __saturatef(fastDivide(place - begin, end - begin));
    return place >= end ? items : __fmaf_rn(share, items, kKeeps16Bits) - kKeeps16Bits;
  }
};

}  // namespace xqa::detail

// The line of work: all of a launch's requests end to end, each as long as it costs, and shared out equally.
// Places on it are floats. They need not be exact, only the same for every block and in order.
#pragma once

#include "kernels/ptx.cuh"
#include "kernels/work.h"

namespace xqa::detail {

struct LineTotals {
  unsigned cost, items;
};

// The blocks at work and their runs.
class Line {
 public:
  XQA_INLINE Line(const Schedule& schedule, LineTotals totals) {
    const Spread& spread = schedule.spread;
    const float items = totals.items, cost = totals.cost * __uint_as_float((127 + schedule.costShift) << 23);
    const bool small = cost < spread.largeCost;
    const float wanted = fmaxf(items, fastDivide(cost, small ? spread.smallRun : spread.largeRun));
    const float quickest = small ? fastDivide(cost - items * kPieceOverhead + 0.5f, spread.shortestRun) : 0;
    float blocks = floorf(fminf(fmaxf(wanted, quickest), spread.smCount));
    if (wanted >= gridDim.x) blocks = gridDim.x;

    // On short runs a second piece costs more than a few idle blocks, so the cuts fall between equal items.
    const float run = fastDivide(cost, blocks), aligned = floorf(fastDivide(blocks + 0.5f, items)) * items;
    const bool isShort = run < kShortRun;
    if (isShort && aligned >= kFewestAligned * blocks) blocks = aligned;

    blocks_ = blocks;
    run_ = fastDivide(totals.cost, blocks);
    overhead_ = isShort ? 0 : kPieceOverhead;
    sliver_ = fminf(run, spread.largeRun) / 8;
  }

  XQA_INLINE int blocks() const { return blocks_; }
  XQA_INLINE float beginOf(int block) const { return block < blocks_ ? __fmul_rn(block, run_) : infinity(); }

  // The tile at which `item` is cut by a run that begins `at` so many items into their request. A unit's overhead
  // comes after its tiles, but on short runs it would leave blocks without any.
  XQA_INLINE int cut(float at, int item, int tiles) const {
    const int tile = __float2int_rn(__fmul_rn(__saturatef(at - item), tiles + overhead_));
    const int sliver = lesser(sliver_, (tiles - 1) >> 1);
    return tile <= sliver ? 0 : tile >= tiles - sliver ? tiles : tile;
  }

 private:
  static constexpr float kShortRun = 8 * kPieceOverhead, kFewestAligned = 0.9f;

  int blocks_;
  float run_;
  int overhead_;
  int sliver_;  // a piece this short is not worth its partial result
};

// One request's stretch of the line.
struct Stretch {
  float begin, end, items;

  // How many of its items lie before `place`, rounded so that an error in the last bits makes no piece.
  XQA_INLINE float itemsBefore(float place) const {
    constexpr float kKeeps16Bits = 128;
    const float exact = fastDivide(__fmul_rn(place - begin, items), end - begin);
    return place >= end ? items : fminf(fmaxf(__fadd_rn(exact, kKeeps16Bits) - kKeeps16Bits, 0), items);
  }
};

}  // namespace xqa::detail

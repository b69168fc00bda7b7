// The ring of stages between the Hopper type's producer and its consumers. Each side keeps its own place in it.
#pragma once

#include "kernels/ptx_hopper.cuh"
#include "kernels/schedule.cuh"
#include "kernels/tile.cuh"

namespace xqa::detail {

constexpr int kStageTiles = kGeometry.stageTiles();
using HopperStage = Stage<kStageTiles>;

class Pipeline {
 public:
  // One thread calls this, before a barrier of the whole block. TMA signals through the generic proxy: no fence.
  XQA_INLINE static void create() {
#pragma unroll
    for (int slot = 0; slot < kStages; ++slot) {
      control().filled[slot].init(1);
      control().drained[slot].init(kComputeWarps);
    }
  }

  XQA_INLINE HopperStage stage() const { return HopperStage::at(slot_); }

  XQA_INLINE void advance() {
    if (++slot_ < kStages) return;
    slot_ = 0;
    lap_ ^= 1;
  }

  // A new barrier counts the phase before its first as over, so the first lap does not wait.
  XQA_INLINE void waitUntilDrained() const { control().drained[slot_].wait(lap_ ^ 1); }

  // One thread calls this, and then copies the whole stage. `lostTiles`: a bit for each whose row is out of range.
  XQA_INLINE Mbarrier& beginFilling(unsigned lostTiles) const {
    control().lostTiles[slot_] = lostTiles;
    control().filled[slot_].arriveExpecting(HopperStage::kBytes);
    return control().filled[slot_];
  }

  // Returns the stage's `lostTiles`.
  XQA_INLINE unsigned waitUntilFilled() const {
    control().filled[slot_].wait(lap_);
    return control().lostTiles[slot_];
  }

  XQA_INLINE void release() const {
    __syncwarp();
    if (laneIndex() == 0) control().drained[slot_].arrive();
  }

 private:
  struct Control {
    Mbarrier filled[kStages], drained[kStages];
    unsigned lostTiles[kStages];
  };
  static_assert(sizeof(Control) <= kPipelineBytes);
  static constexpr int kOffset = kGeometry.pipelineOffset();

  XQA_INLINE static Control& control() { return sharedAt<Control>(kOffset); }

  int slot_ = 0;
  unsigned lap_ = 0;
};

}  // namespace xqa::detail

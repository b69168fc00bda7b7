// What the Hopper type's producer hands to its consumers, through two rings: pieces of work, and stages of their tiles.
#pragma once

#include "kernels/ptx_hopper.cuh"
#include "kernels/schedule.cuh"
#include "kernels/tile.cuh"

namespace xqa::detail {

// Slots in shared memory, each with a note from the producer. Each side keeps its own place among them.
template <typename Note, int kSlots, int kOffset>
class Ring {
  struct Control {
    Mbarrier filled[kSlots], drained[kSlots];
    Note notes[kSlots];
  };

 public:
  static constexpr int kEnd = kOffset + roundUp<int>(sizeof(Control), 16);

  // One thread calls this, before a barrier with all that use it. TMA signals through the generic proxy: no fence.
  XQA_INLINE static void create() {
#pragma unroll
    for (int slot = 0; slot < kSlots; ++slot) {
      control().filled[slot].init(1);
      control().drained[slot].init(kComputeWarps);
    }
  }

  XQA_INLINE int slot() const { return slot_; }

  XQA_INLINE void advance() {
    if (++slot_ < kSlots) return;
    slot_ = 0;
    lap_ ^= 1;
  }

  // A new barrier counts the phase before its first as over, so the first lap does not wait.
  XQA_INLINE void waitUntilDrained() const { control().drained[slot_].wait(lap_ ^ 1); }

  // One thread calls this. The slot is filled once TMA has brought `bytes`, and told the barrier that this returns.
  XQA_INLINE Mbarrier& fill(const Note& note, int bytes) const {
    control().notes[slot_] = note;
    control().filled[slot_].arriveExpecting(bytes);
    return control().filled[slot_];
  }

  XQA_INLINE const Note& waitUntilFilled() const {
    control().filled[slot_].wait(lap_);
    return control().notes[slot_];
  }

  XQA_INLINE void release() {
    __syncwarp();
    if (laneIndex() == 0) control().drained[slot_].arrive();
    advance();
  }

 private:
  XQA_INLINE static Control& control() { return sharedAt<Control>(kOffset); }

  int slot_ = 0;
  unsigned lap_ = 0;
};

constexpr int kStageTiles = kGeometry.stageTiles();
using HopperStage = Stage<kStageTiles>;

// A stage's note has a bit for each tile whose row is out of range. A piece without rows ends the run.
using StageRing = Ring<unsigned, kStages, kGeometry.controlOffset()>;
using PieceRing = Ring<Piece, 4, StageRing::kEnd>;
static_assert(PieceRing::kEnd <= kGeometry.sharedBytes());

}  // namespace xqa::detail

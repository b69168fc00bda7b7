// How an attention kernel divides its warps and its shared memory. The host sizes launches from the same arithmetic.
#pragma once

#include "common/problem.h"

namespace xqa::detail {

constexpr int kWarpSize = 32;
constexpr int kTileTokens = 16;  // the grain of the schedule, of a copy and of one tensor-core step
constexpr int kStepBytes = 32;   // one ldmatrix reads this much of each of a tile's tokens
constexpr int kMaxWarps = 9;     // eight that compute and one that loads
constexpr int kMaxStages = 16;
constexpr int kControlBytes = 512;  // the schedule's sums and the pipeline's barriers
constexpr int kHelperWarps = 4;     // per block of the merge and append kernels

// The part of a call that chooses its attention kernel. Lengths, block size and window are run-time values.
struct AttentionShape {
  Element type = Element::kBFloat16, cacheType = Element::kBFloat16;
  int dim = 128, valueDim = 128;
  int rows = 8;        // query heads per KV head x new tokens
  int alignment = 16;  // of every cached vector's first byte and size, up to 16
  bool valuesInKeys = false;
  bool draftMask = false, softcap = false, alibi = false;
};

// Shared memory holds cached vectors in swizzled panels of this width, the two that TMA and wgmma also know.
XQA_INLINE constexpr int panelBytesFor(int vectorBytes) { return roundUp(vectorBytes, 64) % 128 == 0 ? 128 : 64; }
XQA_INLINE constexpr int storedBytesFor(int vectorBytes) { return roundUp(vectorBytes, 64); }

// A block's computing warps form `teams` teams. Teams take different tokens; a team's warps take different rows.
struct Geometry {
  AttentionShape shape;  // `rows` is the size of the row tile
  bool hopper;
  int teams, stages;

  XQA_INLINE constexpr int keyBytes() const { return shape.dim * bytesOf(shape.cacheType); }
  XQA_INLINE constexpr int valueBytes() const { return shape.valueDim * bytesOf(shape.cacheType); }
  XQA_INLINE constexpr bool widens() const { return bytesOf(shape.cacheType) == 1; }

  // wgmma needs 64 rows and 16-bit operands; past 128 channels its accumulators crowd out the queries.
  XQA_INLINE constexpr bool usesWgmma() const {
    return hopper && shape.rows == 64 && !widens() && shape.dim % 64 == 0 && shape.valueDim % 64 == 0 &&
           greater(shape.dim, shape.valueDim) <= 128;
  }

  // A warp keeps its rows' queries and outputs in registers.
  XQA_INLINE constexpr int warpRows() const {
    return shape.rows >= 16 && greater(shape.dim, shape.valueDim) <= 128 ? 16 : 8;
  }
  XQA_INLINE constexpr int teamWarps() const { return shape.rows / warpRows(); }
  XQA_INLINE constexpr int computeWarps() const { return teams * teamWarps(); }
  XQA_INLINE constexpr int threads() const { return (computeWarps() + (hopper ? 1 : 0)) * kWarpSize; }

  XQA_INLINE constexpr int tileBytes() const {
    return kTileTokens * (storedBytesFor(keyBytes()) + (shape.valuesInKeys ? 0 : storedBytesFor(valueBytes())));
  }
  XQA_INLINE constexpr int stageTiles() const { return usesWgmma() ? 4 : teams; }
  XQA_INLINE constexpr int stageBytes() const { return stageTiles() * tileBytes(); }

  // Queries enter and outputs leave through scratch, `roundRows` at a time. The pitches avoid bank conflicts.
  XQA_INLINE constexpr int paddedDim() const { return roundUp(shape.dim, widens() ? 32 : 16); }
  XQA_INLINE constexpr int queryPitch() const { return 2 * paddedDim() + (widens() ? 32 : 16); }
  XQA_INLINE constexpr int outputPitch() const { return 4 * shape.valueDim + (usesWgmma() ? 32 : 16); }
  XQA_INLINE constexpr int scratchPerRow() const { return greater(queryPitch(), teams * outputPitch()); }
  XQA_INLINE constexpr int roundRows() const {
    int rows = shape.rows;
    while (rows > warpRows() && rows * scratchPerRow() > 36 * 1024) rows /= 2;
    return rows;
  }
  XQA_INLINE constexpr int scratchBytes() const { return roundRows() * scratchPerRow(); }

  // The Ampere type's ring is idle while scratch is in use. The Hopper type's producer runs ahead and keeps it full.
  XQA_INLINE constexpr int scratchOffset() const { return hopper ? stages * stageBytes() : 0; }
  XQA_INLINE constexpr int controlOffset() const {
    return greater(stages * stageBytes(), scratchOffset() + scratchBytes());
  }
  XQA_INLINE constexpr int sharedBytes() const { return controlOffset() + kControlBytes; }
};

}  // namespace xqa::detail

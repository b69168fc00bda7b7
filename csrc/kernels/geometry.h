// How an attention kernel divides its warps and its shared memory. The host sizes launches from the same arithmetic.
#pragma once

#include "common/request.h"

namespace xqa::detail {

constexpr int kWarpSize = 32;
constexpr int kTileTokens = 16;  // the grain of the schedule, of a copy and of one tensor-core step
constexpr int kLoadBytes = 32;   // one ldmatrix reads this much of each of a tile's tokens
constexpr int kMaxComputeWarps = 8;
constexpr int kMaxStages = 16;
constexpr int kStagedRequests = 256;
constexpr int kLineBytes = 256, kRingsBytes = 1024, kStashBytes = 160, kCrossingBytes = 144;

enum class KernelKind : int { kAmpere, kHopper, kMerge, kAppend, kBlank };

// They continue Option, for what only the CUDA kernels are specialised on.
enum KernelOption : unsigned {
  kSoftcap = 1 << 5,
  kAlibi = 1 << 6,
  kQv = 1 << 7,
  kValuesInKeys = 1 << 8,
  kChannelScales = 1 << 9,
  kSharedMask = 1 << 10,  // of bools, the same for all of a unit's rows; never with lists
  kRowMask = 1 << 11,     // of bools
  kBias16 = 1 << 12,
  kBias32 = 1 << 13,
  kIndexScores = 1 << 14,
  kAttentionScores = 1 << 15,

  kBias = kBias16 | kBias32,
  kMask = kSharedMask | kRowMask | kBias,
  kScores = kIndexScores | kAttentionScores,
};

// A cached key, or value.
struct VectorShape {
  Element type = Element::kBFloat16;
  int dim = 128;
  Element scaleType{};
  int scaleGroup = 0;      // 0 without token scales
  int scaleAlignment = 0;  // so many bytes of a token's scales can be copied at once

  XQA_INLINE constexpr bool isNarrow() const { return traitsOf(type).isNarrow(); }
  XQA_INLINE constexpr int bytes() const { return traitsOf(type).bytesFor(dim); }
  XQA_INLINE constexpr int loadChannels() const { return 8 * kLoadBytes / traitsOf(type).bits; }
  XQA_INLINE constexpr int scaleCount() const { return scaleGroup == 0 ? 0 : dim / scaleGroup; }
  XQA_INLINE constexpr int scaleBytes() const { return traitsOf(scaleType).bytesFor(scaleCount()); }
};

// The part of a call that chooses its attention kernel. Lengths, block size and window are run-time values.
struct AttentionShape {
  Element type = Element::kBFloat16;
  VectorShape keys, values;
  int rows = 8;          // query heads per KV head x new tokens
  int alignment = 16;    // of every cached vector's first byte and size, up to 16
  unsigned options = 0;  // of Option and KernelOption
  int groupFactor = 1;   // with scores: the largest power of two, up to 32, that divides the group

  XQA_INLINE constexpr bool has(unsigned option) const { return (options & option) != 0; }
  XQA_INLINE constexpr int widest() const { return greater(keys.dim + (has(kQv) ? values.dim : 0), values.dim); }
};

// Shared memory holds cached vectors in swizzled panels of this width, one of the two that TMA and wgmma also know.
XQA_INLINE constexpr int panelBytesFor(int storedBytes) { return storedBytes % 128 == 0 ? 128 : 64; }

// A block's computing warps form `teams` teams, which take different tokens. A team's warps take different rows, and
// where vectors are too wide for one warp's registers, different slices of the channels.
struct Geometry {
  AttentionShape shape;  // `rows` is the size of the row tile
  KernelKind kind;
  int teams, stages;

  XQA_INLINE constexpr bool isHopper() const { return kind == KernelKind::kHopper; }
  XQA_INLINE constexpr bool isSliced() const { return shape.widest() > 256; }

  // wgmma needs 64 rows, and operands that it can take from shared memory as they are, in whole panels.
  XQA_INLINE constexpr bool usesWgmma() const {
    if (!isHopper() || shape.rows != 64 || shape.has(kQv | kChannelScales)) return false;
    if (shape.keys.isNarrow() || shape.values.isNarrow() || shape.keys.dim % 64 != 0) return false;
    return isSliced() ? shape.has(kValuesInKeys) && shape.values.dim % 128 == 0
                      : shape.widest() <= 128 && shape.values.dim % 64 == 0;
  }
  XQA_INLINE constexpr int slices() const { return !isSliced() ? 1 : usesWgmma() ? 2 : 4; }

  // On mma.sync a warp keeps its part of the queries and of the outputs in registers.
  XQA_INLINE constexpr int loadsOf(const VectorShape& vector) const {
    return ceilDiv(vector.dim, vector.loadChannels() * slices());
  }
  XQA_INLINE constexpr int warpChannels(const VectorShape& vector) const {
    return loadsOf(vector) * vector.loadChannels();
  }
  XQA_INLINE constexpr int warpQueryChannels() const {
    return warpChannels(shape.keys) + (shape.has(kQv) ? warpChannels(shape.values) : 0);
  }
  XQA_INLINE constexpr int warpRows() const {
    if (usesWgmma()) return 16;
    if (shape.has(kScores) && shape.widest() <= 128) return lesser(shape.rows, 32);  // they have no outputs
    return lesser(shape.rows, isSliced() ? (warpQueryChannels() <= 160 ? 32 : 16) : shape.widest() <= 128 ? 16 : 8);
  }
  XQA_INLINE constexpr int teamWarps() const { return shape.rows / warpRows() * slices(); }
  XQA_INLINE constexpr int computeWarps() const { return teams * teamWarps(); }
  // Registers change hands by the warpgroup, so a producer that gives its own away comes with three idle warps.
  XQA_INLINE constexpr bool tradesRegisters() const { return usesWgmma() && isSliced(); }
  XQA_INLINE constexpr int warps() const { return computeWarps() + (tradesRegisters() ? 4 : isHopper() ? 1 : 0); }

  XQA_INLINE constexpr int storedBytes(const VectorShape& vector) const {
    return roundUp(vector.bytes(), isSliced() ? 128 : 64);
  }
  XQA_INLINE constexpr int tileBytes() const {
    return kTileTokens * (storedBytes(shape.keys) + (shape.has(kValuesInKeys) ? 0 : storedBytes(shape.values)));
  }
  XQA_INLINE constexpr int stageTiles() const { return usesWgmma() ? 4 / slices() : teams; }
  XQA_INLINE constexpr int stageBytes() const { return stageTiles() * tileBytes(); }

  // A tile's notes: its keys' scales, its values', and with lists its tokens, or else with a mask a ShownTile.
  XQA_INLINE constexpr int noteBytes() const {
    const int scales = shape.keys.scaleBytes() + (shape.has(kValuesInKeys) ? 0 : shape.values.scaleBytes());
    return kTileTokens * (scales + (shape.has(kLists) ? 4 : shape.has(kMask) ? 1 : 0));
  }

  // wgmma reads the queries from shared memory, and on mma.sync teams share them there. The pitch avoids bank
  // conflicts.
  XQA_INLINE constexpr int queryPitch(const VectorShape& vector) const {
    return 2 * slices() * warpChannels(vector) + (usesWgmma() ? 0 : vector.loadChannels());
  }
  XQA_INLINE constexpr int queryBytes() const {
    if (!usesWgmma() && teams == 1) return 0;
    return shape.rows * (queryPitch(shape.keys) + (shape.has(kQv) ? queryPitch(shape.values) : 0));
  }
  // Beside the outputs of 32 rows, only 112 channels of queries fit in registers. The last steps of q, of 16 channels
  // each, are parked in shared memory.
  XQA_INLINE constexpr int parkedSteps() const {
    return isSliced() && warpRows() == 32 ? clamped(warpQueryChannels() - 112, 0, warpChannels(shape.keys)) / 16 : 0;
  }
  XQA_INLINE constexpr int parkedBytes() const { return computeWarps() * warpRows() * parkedSteps() * 32; }
  // Where the slices add up their products, and hand back the weights.
  XQA_INLINE constexpr int exchangeBytes() const {
    if (!isSliced()) return 0;
    return 4 * shape.rows * (usesWgmma() ? stageTiles() * kTileTokens + 4 : teams * kTileTokens * (slices() + 1));
  }

  // For scores a warp sums spans of rows, and the spans of a group meet in shared memory.
  XQA_INLINE constexpr int spanRows() const { return lesser(shape.groupFactor, isSliced() ? 8 : warpRows()); }
  XQA_INLINE constexpr int spanBytes() const {
    return shape.has(kScores) ? 4 * teams * shape.rows / spanRows() * kTileTokens : 0;
  }

  // A lone team with many outputs stores them from its registers, with 64 channels of each warp's rows in scratch.
  XQA_INLINE constexpr bool storesFromRegisters() const {
    if (teams > 1 || shape.values.isNarrow() || shape.has(kChannelScales)) return false;
    return (isSliced() || usesWgmma()) && shape.values.dim % (64 * slices()) == 0;
  }

  // Other outputs leave through scratch, `roundRows` at a time. The pitch avoids bank conflicts.
  XQA_INLINE constexpr int outputPitch() const { return 4 * shape.values.dim + (usesWgmma() ? 32 : 16); }
  XQA_INLINE constexpr int roundRows() const {
    int rows = shape.rows;
    while (rows > 8 && rows * teams * outputPitch() > greater(36 * 1024, queryBytes())) rows /= 2;
    return rows;
  }
  XQA_INLINE constexpr int scratchBytes() const {
    return greater(greater(roundRows() * teams * outputPitch(), 4 * StoredRequest::kFields * kStagedRequests),
                   storesFromRegisters() ? shape.rows * (slices() * kCrossingBytes + 8) : 0);
  }

  // Scratch overlays what is idle at the end of a piece: on the Ampere type the ring, and on the Hopper type, whose
  // producer runs ahead and keeps the ring full, the queries.
  XQA_INLINE constexpr int ringBytes() const { return stages * stageBytes(); }
  XQA_INLINE constexpr int scratchOffset() const { return isHopper() ? ringBytes() : 0; }
  XQA_INLINE constexpr int queryOffset() const { return ringBytes(); }
  XQA_INLINE constexpr int exchangeOffset() const {
    return greater(queryOffset() + queryBytes(), scratchOffset() + scratchBytes());
  }
  XQA_INLINE constexpr int parkedOffset() const { return exchangeOffset() + exchangeBytes(); }
  XQA_INLINE constexpr int spanOffset() const { return parkedOffset() + parkedBytes(); }
  XQA_INLINE constexpr int noteOffset() const { return spanOffset() + spanBytes(); }
  XQA_INLINE constexpr int lineOffset() const { return noteOffset() + stages * stageTiles() * noteBytes(); }
  XQA_INLINE constexpr int controlOffset() const { return lineOffset() + kLineBytes; }
  XQA_INLINE constexpr int sharedBytes() const {
    return controlOffset() + (isHopper() ? kRingsBytes : isSliced() ? warps() * kStashBytes : 0);
  }
};

// Any field of a Geometry. The host hands one to the compiler as these, so that no list of its fields needs keeping up.
struct GeometryWord {
  int bits;

  XQA_INLINE constexpr operator int() const { return bits; }
  XQA_INLINE constexpr operator unsigned() const { return bits; }
  XQA_INLINE constexpr operator Element() const { return static_cast<Element>(bits); }
  XQA_INLINE constexpr operator KernelKind() const { return static_cast<KernelKind>(bits); }
};

}  // namespace xqa::detail

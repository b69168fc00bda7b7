// The kernels' arguments, as both the host and the device lay them out.
#pragma once

#include "common/problem.h"

namespace xqa::detail {

// Starting and finishing a piece of work takes about as long as this many tiles.
constexpr int kPieceOverhead = 6;
// Fixed cuts: no part is planned shorter than this many tiles, and only requests with few new tokens are cut.
constexpr int kMinFixedPart = 32;
constexpr int kMaxFixedCutQueries = 8;

enum class Cuts : int {
  kEven,   // wherever gives every block the same cost
  kFixed,  // at places that follow from the request alone
};

// A unit of work that was cut, and so needs merging. Fewer than two parts means that there is none.
struct alignas(16) Split {
  int request, unit;
  int rows;  // no fewer than the unit has
  int parts;
};

// A partial result's row: the unnormalised values, then the softmax's reference and sum, in whole sectors.
XQA_INLINE constexpr int partialPitch(int valueDim) { return valueDim + 8; }

// The merge kernel takes a row in stretches of four channels per lane.
constexpr int kMergeStretch = 128;
constexpr int kPartsInFlight = 4;  // per warp
XQA_INLINE constexpr int mergeStretches(int valueDim) { return ceilDiv<unsigned>(valueDim, kMergeStretch); }

struct Schedule {
  int rowTile;
  int minRun;  // in tiles; fewer blocks work rather than any getting less
  Cuts cuts;
  int maxParts, unitsPerRequest;  // fixed cuts: the most for any unit, and for any request that is cut

  // Where partial results go. Even cuts use two slots per block; fixed ones `maxParts` for each unit.
  int slotRows;
  float* partials;
  Split* splits;  // even cuts: one per block
};

struct AttentionParams {
  Problem problem;
  Schedule schedule;
};

struct alignas(128) TensorMap {
  unsigned char opaque[128];
};

struct HopperParams {
  TensorMap keys, values;  // [row, head, slot, channel], copied a panel of one tile at a time
  AttentionParams attention;
};

XQA_INLINE bool rotatesQueries(const Problem& problem) { return problem.attends && problem.rope.pairs > 0; }

// What the append kernel writes for each new token: to the cache, and in all.
XQA_INLINE int cachedVectors(const Problem& problem) { return problem.kvHeads * (problem.cache.valuesInKeys ? 1 : 2); }
XQA_INLINE int appendedVectors(const Problem& problem) {
  return cachedVectors(problem) + (rotatesQueries(problem) ? problem.heads : 0);
}

struct AppendParams {
  Problem problem;
  TokenTensor rotatedQ;
};

}  // namespace xqa::detail

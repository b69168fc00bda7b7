// The kernels' arguments, as both the host and the device lay them out.
#pragma once

#include "common/problem.h"

namespace xqa::detail {

// Starting and finishing a piece of work takes about as long as this many tiles.
constexpr int kPieceOverhead = 6;
// Fixed cuts: no part is planned shorter than this many tiles, and only requests with few new tokens are cut.
constexpr int kMinFixedPart = 32;
// Every request reserves scratch for so many, which is why large groups get fewer.
XQA_INLINE constexpr bool takesFixedCuts(int queries, int group) {
  return queries == 1 || (queries <= 8 && queries * group <= 64);
}

enum class Cuts : int {
  kEven,   // wherever gives every block the same cost
  kFixed,  // at places that follow from the request alone
};

// A row is one query head of one new token, and a unit is a tile of the rows that share a request and a KV head.
struct Unit {
  int request, firstQuery;
  int kvHead;
  int firstRow, rows;
};

// A unit that was cut, and so needs merging. Fewer than two parts means that there is none.
struct alignas(16) Split {
  Unit unit;
  int first;  // even cuts: the block with its first part; fixed cuts: that part's slot
  int parts;
};

// A partial result's row: the unnormalised values, then the softmax's reference and sum, in whole sectors.
XQA_INLINE constexpr int partialPitch(int valueDim) { return valueDim + 8; }

constexpr int kMergeThreads = 128;
constexpr int kPartsInFlight = 4;  // for each of them

// How many of the grid's gangs are worth using, which only the device can tell. Runs are in tiles, and given as their
// reciprocals.
struct Spread {
  float tilesPerCost;
  float largeCost;                 // from so many tiles on the memory bus is the limit, and below it latency
  float perLargeRun, perSmallRun;  // the whole grid works if each block gets such a run
  float perShortestRun;            // failing that, a small call gives each SM one block, if it gets such a run
  float grid, smCount;             // the latter at most the former
};

// One attention launch, and its merge.
struct Schedule {
  int rowTile;
  int fewestQueries, mostQueries;   // it serves the requests with so many new tokens
  unsigned firstRequest, requests;  // among these, which with fixed cuts may be a wave of the batch
  bool answersEmpty;                // and writes the results of all of length 0
  bool isPlain;                     // nothing irregular, at most 32 requests, one unit for each KV head, no fixed parts
  bool hasPlainOutput;              // of the queries' type, with contiguous channels and rows aligned to 16 bytes
  bool followsOwnLaunch;            // which began when all earlier work had finished, and writes no index or mask

  // So many row tiles that read the same tokens take one place on the line, and a gang of adjacent blocks one run.
  Divisor siblings;
  Cuts cuts;
  int maxParts, unitsPerRequest;  // fixed cuts: the most for any unit, and for any request that is cut
  int costShift;                  // costs lose so many bits, so that their sum fits 31
  Spread spread;

  // Where partial results go. Even cuts use two slots per block; fixed ones `maxParts` for each unit.
  int slotRows;
  float* partials;
  Split* splits;  // even cuts: one for each slot

  // The shared prefix's partial result for every row, which one launch gives and the others take.
  TokenTensor prefixResults;
  bool givesPrefixResults;

  // For scores: the sums so far, by place, of a group that takes several row tiles; and a flag for each request.
  TokenTensor runningScores;
  int* lostTokens;
};

struct AttentionParams {
  Problem problem;
  Schedule schedule;
};

struct alignas(128) TensorMap {
  unsigned char opaque[128];
};

constexpr int kMapElementBytes = 2;  // whatever the format

struct HopperParams {
  TensorMap keys, values;  // [row, head, slot, channel], copied a panel of one tile at a time
  AttentionParams attention;
};

constexpr int kBlankThreads = 128, kBlankSlots = 8192;  // a block fills so many slots of a row at a time

struct BlankParams {
  Problem problem;
  int* lostTokens;
  bool isAfterwards;
};

// A thread of the append kernel takes four channels, and a vector whole warps.
constexpr int kAppendWarpChannels = 128;
constexpr int kAppendWarps = (kMaxHeadDim + kAppendWarpChannels - 1) / kAppendWarpChannels;

// What the append kernel moves for each new token: so many vectors from `from`, to the cache or else to scratch.
struct Move {
  int vectors, channels;
  bool turns;
  TokenTensor from, scratch;
  CacheTensor cache;
};

struct AppendParams {
  Problem problem;
  Move moves[4];  // keys, values, q, qv
  int vectors, warpsPerVector;
  int* dropped;  // in host memory: set if a token has no valid place, where no NaN result would show it. May be null.
};

}  // namespace xqa::detail

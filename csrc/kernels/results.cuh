// Where a warp's registers go at the end of a piece. Each place takes the softmax's `storeTail`, then `storeSums`.
// There `sums[i][j]` is of row `Layout::row(i)` and channel `channelOf(j)`, and `kAdjacent` in turn are neighbours.
#pragma once

#include "kernels/partial.cuh"
#include "kernels/tile.cuh"

namespace xqa::detail {

constexpr int kRoundRows = kGeometry.roundRows(), kScratchOffset = kGeometry.scratchOffset();

// One team's results for a round of the unit's rows.
struct InScratch {
  static constexpr int kPitch = kGeometry.outputPitch() / 4;
  static constexpr float factor = 1;
  int team, firstRow;

  XQA_INLINE bool holds(int row) const { return kRoundRows == kRowTile || (row & -kRoundRows) == firstRow; }
  XQA_INLINE float* at(int row) const {
    return &sharedAt<float>(kScratchOffset + 4 * (team * kRoundRows + row - firstRow) * kPitch);
  }
};

// A block's only team's, for the merge.
struct InSlot {
  static constexpr int kPitch = partialPitch(kValueDim);
  float* first;
  int rows;
  float factor;

  XQA_INLINE bool holds(int row) const { return row < rows; }
  XQA_INLINE float* at(int row) const { return first + row * kPitch; }
};

// Rows in the form that Partial::load reads.
template <typename Place>
struct PartialRows {
  Place place;

  XQA_INLINE void storeTail(int row, float reference, float sum) const {
    if (place.holds(row)) *reinterpret_cast<float2*>(place.at(row) + kValueDim) = {reference, sum};
  }

  template <typename Layout, int kAdjacent, int kChannels, typename ChannelOf>
  XQA_INLINE void storeSums(const float (&sums)[Layout::kRows][kChannels], ChannelOf channelOf) const {
    constexpr bool kHasPadding = kChannels * Layout::kRowLanes * kSlices > kValueDim;
    float* const first = place.at(Layout::row(0)) + channelOf(0);
#pragma unroll
    for (int i = 0; i < Layout::kRows; ++i) {
      if (!place.holds(Layout::row(i))) continue;
#pragma unroll
      for (int j = 0; j < kChannels; j += kAdjacent) {
        if (kHasPadding && channelOf(j) >= kValueDim) continue;
        float* to = first + (Layout::row(i) - Layout::row(0)) * Place::kPitch + (channelOf(j) - channelOf(0));
        if constexpr (kAdjacent == 1) *to = sums[i][j] * place.factor;
        if constexpr (kAdjacent == 2) {
          *reinterpret_cast<float2*>(to) = make_float2(sums[i][j] * place.factor, sums[i][j + 1] * place.factor);
        }
      }
    }
  }
};

// A block's only team's, as the 16-bit output. A lane has one or two of every eight channels, which would fill no
// sector. So 64 channels at a time cross the warp's own rows of scratch, where ldmatrix turns them into runs of eight.
struct OutputRows {
  const Problem& problem;
  Unit unit;
  float valueFactor;

  XQA_INLINE void storeTail(int row, float reference, float sum) const { tail(row) = {reference, sum}; }

  template <typename Layout, int kAdjacent, int kChannels, typename ChannelOf>
  XQA_INLINE void storeSums(const float (&sums)[Layout::kRows][kChannels], ChannelOf channelOf) const {
    syncSlices();
    if (laneIndex() < kWarpRows) route(firstRowOfWarp() + laneIndex());
    __syncwarp();
    Crossing* const rows = &crossing(sliceIndex(), Layout::row(0));
    float factors[Layout::kRows];
#pragma unroll
    for (int i = 0; i < Layout::kRows; ++i) factors[i] = rows[Layout::row(i) - Layout::row(0)].factor;
    char* const out = kept(problem.out.data + channelOf(laneIndex() / 4 * kAdjacent) / 8 * 16);
    char* outputs[kTurns];
#pragma unroll
    for (int turn = 0; turn < kTurns; ++turn)
      outputs[turn] = out + (&crossing(sliceIndex(), ownRow()))[rowOfTurn(turn)].offset;

#pragma unroll
    for (int first = 0; first < kChannels; first += 8 * kAdjacent) {
#pragma unroll
      for (int k = 0; k < Layout::kRows * kAdjacent; ++k) {
        const int i = k / kAdjacent, neighbour = k % kAdjacent;
        rows[Layout::row(i) - Layout::row(0)].cells[channelOf(0) % 8 + neighbour] =
            packEight<kAdjacent>(&sums[i][first + neighbour], factors[i]);
      }
      __syncwarp();
      writeOut(outputs, 2 * (channelOf(first) - channelOf(0)));
      __syncwarp();
    }
  }

 private:
  // A turn writes every other one of eight rows, and a lane 16 bytes of one of those.
  static constexpr int kTurns = kWarpRows / 4;
  XQA_INLINE static int ownRow() { return firstRowOfWarp() + laneIndex() % 4 * 2; }
  XQA_INLINE static constexpr int rowOfTurn(int turn) { return turn / 2 * 8 + turn % 2; }

  // What one slice has of one row. Its size puts the cells that are used together in different banks.
  struct Crossing {
    uint4 cells[8];  // the nth has channels n, n + 8 and so on
    Int64 offset;    // of the row in the output
    float factor;
  };
  static_assert(sizeof(Crossing) == kCrossingBytes);

  XQA_INLINE static Crossing& crossing(int slice, int row) {
    return (&sharedAt<Crossing>(kScratchOffset))[slice * kRowTile + row];
  }
  XQA_INLINE static float2& tail(int row) { return reinterpret_cast<float2*>(&crossing(kSlices, 0))[row]; }

  XQA_INLINE void route(int index) const {
    const Row row = rowOf(problem, unit, lesser(index, unit.rows - 1));
    Partial whole{{valueFactor}, tail(index).x, tail(index).y};
    normalise(problem, unit, row, sliceIndex() == 0 && index < unit.rows, whole);
    crossing(sliceIndex(), index).offset = addressOf(problem.out, unit, row) - problem.out.data;
    crossing(sliceIndex(), index).factor = whole.values.x;
  }

  template <int kStride>
  XQA_INLINE static uint4 packEight(const float* sums, float factor) {
    const auto pair = [&](int at) {
      return packPair(kQueryType, sums[at * kStride] * factor, sums[(at + 1) * kStride] * factor);
    };
    return {pair(0), pair(2), pair(4), pair(6)};
  }

  XQA_INLINE void writeOut(char* const (&outputs)[kTurns], int byte) const {
    const Crossing& named = crossing(sliceIndex(), firstRowOfWarp() + laneIndex() % 8 / 2 * 2);
    const unsigned cell = __cvta_generic_to_shared(&named.cells[laneIndex() / 8 * 2 + laneIndex() % 2]);
#pragma unroll
    for (int turn = 0; turn < kTurns; ++turn) {
      unsigned pairs[4];
      loadMatrices<true>(pairs, cell + rowOfTurn(turn) * kCrossingBytes);
      if (rowOfTurn(turn) < unit.rows - ownRow()) storeGlobal(outputs[turn] + byte, pairs);
    }
  }
};

}  // namespace xqa::detail

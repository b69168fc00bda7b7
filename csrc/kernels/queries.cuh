// A warp's queries, held in registers as tensor-core operands for as long as it works on a piece.
#pragma once

#include "kernels/config.cuh"
#include "kernels/work.cuh"

namespace xqa::detail {

class Queries {
 public:
  static constexpr int kBlocks = kWarpRows / 8;
  static constexpr int kSteps = kGeometry.paddedDim() / 16;

  // A lane holds four of each step's 16 channels, for row `lane / 4` of each block of eight rows.
  unsigned pairs[kBlocks][kSteps][2];
  float scales[kBlocks];  // pair x scale = query

  // Every computing warp must call this. The first `rows` are loaded; those past the unit's own are zeros.
  XQA_INLINE Queries(const Problem& problem, const Unit& unit, int rows) : scales{} {
#pragma unroll 1
    for (int first = 0; first < kRowTile; first += kRoundRows) {
      if (first >= rows) break;
      copyToScratch(problem, unit, first, lesser(rows - first, kRoundRows));
      syncComputeWarps();
      const int row = firstRowOfWarp() - first;
      if (row >= 0 && row < kRoundRows && firstRowOfWarp() < rows) readFromScratch(row);
      syncComputeWarps();
    }
  }

 private:
  static constexpr int kPitch = kGeometry.queryPitch();
  static constexpr int kChunks = 2 * kSteps;  // of eight channels

  XQA_INLINE static void copyToScratch(const Problem& problem, const Unit& unit, int firstRow, int rows) {
#pragma unroll 1
    for (unsigned index = threadIdx.x; index < rows * kChunks; index += kComputeThreads) {
      const int row = index / kChunks, channel = index % kChunks * 8;
      const bool present = firstRow + row < unit.rows && channel < kDim;
      const Int64 stride = problem.q.channelStride;
      const char* from = problem.q.data;
      if (present) from = unit.address(problem.q, unit.row(problem, firstRow + row)) + channel * stride;
      const int to = kScratchOffset + row * kPitch + 2 * channel;

      if (stride == 2 && reinterpret_cast<Int64>(from) % 16 == 0) {
        copyAsync<16>(sharedAddress(to), from, present);
        continue;
      }
#pragma unroll 1
      for (int i = 0; i < 8; ++i) {
        sharedAt<short>(to + 2 * i) = present ? *reinterpret_cast<const short*>(from + i * stride) : 0;
      }
    }
    commitCopies();
    waitForCopies<0>();
  }

  XQA_INLINE void readFromScratch(int firstRow) {
#pragma unroll
    for (int block = 0; block < kBlocks; ++block) {
      const int row = kScratchOffset + (firstRow + 8 * block + laneIndex() / 4) * kPitch;
#pragma unroll
      for (int step = 0; step < kSteps; ++step) {
        unsigned (&pair)[2] = pairs[block][step];
        if constexpr (kWidens) {
          // A lane gets four adjacent channels of an 8-bit key. Matching that here spares shuffling every key.
          const uint2 four = sharedAt<uint2>(row + 32 * step + laneIndex() % 4 * 8);
          pair[0] = four.x;
          pair[1] = four.y;
        } else {
          pair[0] = sharedAt<unsigned>(row + 32 * step + laneIndex() % 4 * 4);
          pair[1] = sharedAt<unsigned>(row + 32 * step + laneIndex() % 4 * 4 + 16);
        }
      }
      if constexpr (kMathType != kQueryType) scales[block] = toFloat16(pairs[block]);
    }
  }

  // Scales a bfloat16 row by a power of two that brings its largest element near 2^14. Every element within 2^-31 of
  // that one is then exact in float16.
  XQA_INLINE static float toFloat16(unsigned (&row)[kSteps][2]) {
    unsigned largest = 0;
#pragma unroll
    for (auto& step : row) {
#pragma unroll
      for (unsigned pair : step) asm("max.bf16x2 %0, %0, %1;" : "+r"(largest) : "r"(pair & 0x7fff7fffu));
    }
    largest = greater(largest >> 16, largest & 0xffffu);
    largest = greater(largest, __shfl_xor_sync(kAllLanes, largest, 1));
    largest = greater(largest, __shfl_xor_sync(kAllLanes, largest, 2));
    const unsigned exponent = clamped(largest >> 7, 15u, 254u);

    const float factor = __uint_as_float((2 * 127 + 14 - exponent) << 23);
#pragma unroll
    for (auto& step : row) {
#pragma unroll
      for (unsigned& pair : step) {
        pair = packPair(Element::kFloat16, lowBFloat16(pair) * factor, highBFloat16(pair) * factor);
      }
    }
    return __uint_as_float((exponent - 14) << 23);
  }
};

}  // namespace xqa::detail

#include "instructions/fragments.h"

namespace ptxsim {
namespace {

// Of the low 16 bits.
float widenBf16(u32 bits) { return bitCast<float>(bits << 16); }

float widenF16(u32 bits) {
  const u32 magnitude = (bits & 0x7FFF) << 13;
  const u32 special = magnitude >= 0x7C00 << 13 ? 0x7F800000 : 0;
  return bitCast<float>(bitCast<u32>(bitCast<float>(magnitude) * 0x1p112F) | special | (bits & 0x8000) << 16);
}

// A row of the result. Its even columns come first, since they and the odd ones go to different registers.
using Row = float __attribute__((vector_size(8 * sizeof(float))));

// Gives each pair of k a Row's worth of words.
PerLane<u32> byPairOfK(const Matrix& b) {
  const auto words = bitCast<PerLane<u32>>(b);
  PerLane<u32> sorted;
#pragma GCC unroll 32
  for (int i = 0; i < kWarpSize; ++i) sorted[i] = words[4 * (i % 4 * 2 + i / 4 % 2) + i / 8];
  return sorted;
}

}  // namespace

Matrix transposed(const Matrix& matrix) {
  Matrix result;
  for (int row = 0; row < 8; ++row) {
#pragma GCC unroll 8
    for (int column = 0; column < 8; ++column) result[column][row] = matrix[row][column];
  }
  return result;
}

LeftTile::LeftTile(const Matrix* matrices, int count, bool is_bf16, float sign) : count_(count), is_bf16_(is_bf16) {
  for (int i = 0; i < count; ++i) values_[i] = widen(bitCast<PerLane<u32>>(matrices[i]), sign);
}

inline LeftTile::Widened LeftTile::widen(const PerLane<u32>& words, float sign) const {
  Widened values;
  for (int half = 0; half < 2; ++half) {
    if (is_bf16_) {
      for (int lane = 0; lane < kWarpSize; ++lane) values[half][lane] = sign * widenBf16(words[lane] >> 16 * half);
    } else {
      for (int lane = 0; lane < kWarpSize; ++lane) values[half][lane] = sign * widenF16(words[lane] >> 16 * half);
    }
  }
  return values;
}

void LeftTile::multiply(const Warp& warp, const Matrix* b, const Reg* c, const Reg* d) const {
  std::array<Widened, 2> right;
  for (int i = 0; i < count_ / 2; ++i) right[i] = widen(byPairOfK(b[i]), 1);

  // Registers 0 and 1 hold the even and odd columns of the upper eight rows, 2 and 3 of the lower.
  alignas(64) std::array<PerLane<float>, 4> sums;
  for (int lower = 0; lower < 2; ++lower) {
    Row rows[8] = {};
    for (int k = 0; k < 4 * count_; ++k) {
      const float* left = &values_[k / 8 * 2 + lower][k % 2][k / 2 % 4];
      Row factors;
      std::memcpy(&factors, &right[k / 8][k % 2][k / 2 % 4 * 8], sizeof factors);
#pragma GCC unroll 8
      for (int row = 0; row < 8; ++row) rows[row] += left[4 * row] * factors;
    }
#pragma GCC unroll 8
    for (int row = 0; row < 8; ++row) {
      const auto halves = bitCast<std::array<std::array<float, 4>, 2>>(rows[row]);
      for (int odd = 0; odd < 2; ++odd) std::memcpy(&sums[2 * lower + odd][4 * row], &halves[odd], sizeof halves[odd]);
    }
  }
  for (int i = 0; c != nullptr && i < 4; ++i) {
    const float* addends = warp.row<float>(c[i]);
    for (int lane = 0; lane < kWarpSize; ++lane) sums[i][lane] += addends[lane];
  }
  for (int i = 0; i < 4; ++i) std::memcpy(warp.row<float>(d[i]), &sums[i], sizeof sums[i]);
}

}  // namespace ptxsim

// Tensor-core arithmetic, which mma and each warp of a wgmma share.
#pragma once

#include "instructions/families.h"

namespace ptxsim {

// An 8x8 matrix of 16-bit values, row by row. That is also how a register holds it: lane 4 * row + pair has columns
// 2 * pair and 2 * pair + 1.
using Matrix = std::array<std::array<u16, 8>, 8>;

inline Matrix readMatrix(const Warp& warp, Reg reg) { return *reinterpret_cast<const Matrix*>(warp.row<u32>(reg)); }
Matrix transposed(const Matrix& matrix);

// Sixteen rows of A, for 8 or 16 values of k. In every Matrix here, k runs along the rows.
class LeftTile {
 public:
  // The matrices go down A first, then along k.
  LeftTile(const Matrix* matrices, int count, bool is_bf16, float sign = 1);

  // d = A * B + c, for eight columns of B and a 16x8 result in four fp32 registers. `c` may be null.
  void multiply(const Warp& warp, const Matrix* b, const Reg* c, const Reg* d) const;

 private:
  using Widened = std::array<PerLane<float>, 2>;  // By the half of a lane's word.

  Widened widen(const PerLane<u32>& words, float sign) const;

  std::array<Widened, 4> values_;
  int count_;
  bool is_bf16_;
};

}  // namespace ptxsim

// How tensor-core operands are spread over a warp. The unit is an 8x8 matrix of 16-bit values in one register: lane
// 4 * row + pair holds columns 2 * pair and 2 * pair + 1 of that row. mma and each warp of a wgmma agree on this.
#pragma once

#include "instructions/numbers.h"

namespace ptxsim {

constexpr int kTileRows = 16, kTileDepth = 16, kTileColumns = 8;

using TileA = std::array<std::array<float, kTileRows>, kTileDepth>;     // [k][row]
using TileB = std::array<std::array<float, kTileColumns>, kTileDepth>;  // [k][column]

// The registers go down A first, then along k.
void readTileA(const Warp& warp, Regs regs, bool is_bf16, TileA& a);

// d = a * b + c over the first `depth` of k, for a 16x8 tile held in four fp32 registers. `c` may be null.
void multiplyTiles(const Warp& warp, const TileA& a, const TileB& b, int depth, const Reg* c, const Reg* d);

}  // namespace ptxsim

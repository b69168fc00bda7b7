// Warp-wide matrix instructions: mma, ldmatrix, stmatrix and movmatrix.
#include "instructions/fragments.h"

namespace ptxsim {
namespace {

// Calls place(k, index, value) for the 8x8 matrix in `reg`, whose rows are indexed and whose columns run along k.
template <class Place>
void spread(const Warp& warp, Reg reg, bool is_bf16, const Place& place) {
  PerLane<float> low, high;
  widenPairs(warp.row<u32>(reg), kWarpSize, is_bf16, low.data(), high.data());
  for (int pair = 0; pair < 4; ++pair) {
    for (int row = 0; row < 8; ++row) {
      place(2 * pair, row, low[4 * row + pair]);
      place(2 * pair + 1, row, high[4 * row + pair]);
    }
  }
}

void multiplyAccumulate(Decoder& d) {
  const int depth = d.needOneOf({"m16n8k8", "m16n8k16"}) == 0 ? 8 : 16;
  for (const char* modifier : {"row", "col", "f32", "f32"}) d.need(modifier);
  const bool is_bf16 = d.needOneOf({"f16", "bf16"}) == 1;
  d.need(is_bf16 ? "bf16" : "f16");
  const Regs to = d.targets(kF32, 4), a = d.sources(kB32, depth / 4), b = d.sources(kB32, depth / 8),
             c = d.sources(kF32, 4);
  emitAligned(d, [=](Warp& warp) {
    TileA left;
    TileB right;
    readTileA(warp, a, is_bf16, left);
    for (int i = 0; i < b.count; ++i) {
      spread(warp, b[i], is_bf16, [&](int k, int column, float value) { right[8 * i + k][column] = value; });
    }
    multiplyTiles(warp, left, right, depth, c.begin(), to.begin());
  });
}

// An 8x8 matrix of 16-bit values, row by row, which is also how a register holds it.
using Matrix = std::array<u16, 64>;

Matrix transposed(const Matrix& matrix) {
  Matrix result;
  for (int row = 0; row < 8; ++row) {
    for (int column = 0; column < 8; ++column) result[8 * column + row] = matrix[8 * row + column];
  }
  return result;
}

Matrix readMatrix(const Warp& warp, Reg reg) { return *reinterpret_cast<const Matrix*>(warp.row<u32>(reg)); }

void transferMatrices(Decoder& d, bool stores) {
  d.need("m8n8");
  d.need("b16");
  const int count = 1 << d.needOneOf({"x1", "x2", "x4"});
  const bool transposes = d.take("trans");
  Regs regs = stores ? Regs{} : d.targets(kB32, count);
  const Address rows = d.address(d.space());
  if (stores) regs = d.sources(kB32, count);
  emitAligned(d, [=](Warp& warp) {
    std::array<Matrix, 4> matrices;
    for (int i = 0; stores && i < count; ++i) {
      matrices[i] = transposes ? transposed(readMatrix(warp, regs[i])) : readMatrix(warp, regs[i]);
    }
    for (int lane = 0; lane < 8 * count; ++lane) {
      // This lane names the row, but the access belongs to the lanes that hold its values.
      const int row = lane % 8;
      const Lanes holders = transposes ? 0x11111111U << row / 2 : 0xFU << 4 * row;
      u16* values = &matrices[lane / 8][8 * row];
      u8* memory = touch(warp, lane, Space::kShared, sharedAddressOf(warp, rows, lane), kCellBytes,
                         warp.access(stores ? Access::kWrite : Access::kRead, holders), stores ? values : nullptr);
      stores ? std::memcpy(memory, values, kCellBytes) : std::memcpy(values, memory, kCellBytes);
    }
    for (int i = 0; !stores && i < count; ++i) {
      warp.write(regs[i], (transposes ? transposed(matrices[i]) : matrices[i]).data(), kAllLanes);
    }
  });
}

void transposeMatrix(Decoder& d) {
  for (const char* modifier : {"m8n8", "trans", "b16"}) d.need(modifier);
  const Reg to = d.target(kB32), from = d.source(kB32);
  emitAligned(d, [=](Warp& warp) { warp.write(to, transposed(readMatrix(warp, from)).data(), kAllLanes); });
}

}  // namespace

void readTileA(const Warp& warp, Regs regs, bool is_bf16, TileA& a) {
  for (int i = 0; i < regs.count; ++i) {
    spread(warp, regs[i], is_bf16, [&](int k, int row, float value) { a[i / 2 * 8 + k][i % 2 * 8 + row] = value; });
  }
}

void multiplyTiles(const Warp& warp, const TileA& a, const TileB& b, int depth, const Reg* c, const Reg* d) {
  using Column = float __attribute__((vector_size(kTileRows * sizeof(float))));
  Column products[kTileColumns] = {};
  for (int k = 0; k < depth; ++k) {
    Column left;
    std::memcpy(&left, a[k].data(), sizeof left);
#pragma GCC unroll 8
    for (int column = 0; column < kTileColumns; ++column) products[column] += left * b[k][column];
  }
  // Registers 0 and 1 hold the even and odd columns of the upper eight rows, 2 and 3 of the lower.
  std::array<PerLane<float>, 4> sums;
  for (int i = 0; i < 4; ++i) {
    for (int row = 0; row < 8; ++row) {
      for (int pair = 0; pair < 4; ++pair) sums[i][4 * row + pair] = products[2 * pair + i % 2][i / 2 * 8 + row];
    }
    for (int lane = 0; c != nullptr && lane < kWarpSize; ++lane) sums[i][lane] += warp.row<float>(c[i])[lane];
  }
  for (int i = 0; i < 4; ++i) warp.write(d[i], sums[i].data(), kAllLanes);
}

bool decodeMma(Decoder& d) {
  const std::string_view opcode = d.opcode();
  if (opcode == "mma") {
    multiplyAccumulate(d);
  } else if (opcode == "ldmatrix" || opcode == "stmatrix") {
    transferMatrices(d, opcode == "stmatrix");
  } else if (opcode == "movmatrix") {
    transposeMatrix(d);
  } else {
    return false;
  }
  return true;
}

}  // namespace ptxsim

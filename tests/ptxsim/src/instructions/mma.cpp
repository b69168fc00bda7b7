// Warp-wide matrix instructions: mma, ldmatrix, stmatrix and movmatrix.
#include "instructions/fragments.h"

namespace ptxsim {
namespace {

void multiplyAccumulate(Decoder& d) {
  const int depth = d.needOneOf({"m16n8k8", "m16n8k16"}) == 0 ? 8 : 16;
  for (const char* modifier : {"row", "col", "f32", "f32"}) d.need(modifier);
  const bool is_bf16 = d.needOneOf({"f16", "bf16"}) == 1;
  d.need(is_bf16 ? "bf16" : "f16");
  const Regs to = d.targets(kF32, 4), a = d.sources(kB32, depth / 4), b = d.sources(kB32, depth / 8),
             c = d.sources(kF32, 4);
  emitAligned(d, [=](Warp& warp) {
    std::array<Matrix, 4> left;
    std::array<Matrix, 2> right;
    for (int i = 0; i < a.count; ++i) left[i] = readMatrix(warp, a[i]);
    for (int i = 0; i < b.count; ++i) right[i] = readMatrix(warp, b[i]);
    LeftTile(left.data(), a.count, is_bf16).multiply(warp, right.data(), c.begin(), to.begin());
  });
}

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
      u16* values = matrices[lane / 8][row].data();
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

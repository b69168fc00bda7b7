// Warpgroup instructions. Each of the four warps computes its own 16 rows of a wgmma when it issues it. The result
// may not be used, nor the operands changed, until the wait, so nothing can tell that it was not computed then.
#include <cstdlib>

#include "instructions/fragments.h"
#include "machine/tensor_map.h"

namespace ptxsim {
namespace {

constexpr int kWarpgroupWarps = 4, kRowsPerWarp = 16;

void noteWarpgroupStep(Warp& warp, u64 agreed_value) {
  if ((warp.index | (kWarpgroupWarps - 1)) >= static_cast<int>(warp.block->warps.size())) {
    fail(Result::kLaunchFailed, "partial collective: the block does not hold this warp's whole warpgroup");
  }
  warp.warpgroup = {(warp.warpgroup.digest + warp.pc + 1) * 0x9E3779B97F4A7C15 + agreed_value, warp.pc};
}

// A matrix in shared memory, as a descriptor and the manual's canonical layouts place it.
class SharedMatrix {
 public:
  SharedMatrix(Warp& warp, Reg descriptor, bool mn_major) : warp_(warp), mn_major_(mn_major) {
    const u64 bits = warp.get(descriptor, 0);
    if (lanesLike(warp, descriptor, 0) != kAllLanes)
      fail(Result::kLaunchFailed, "lanes disagree on a matrix descriptor");
    noteWarpgroupStep(warp, bits);
    if ((bits >> 49 & 7) != 0) fail(Result::kNotSupported, "unsupported: a matrix descriptor with a base offset");
    start_ = (bits & 0x3FFF) << 4;
    leading_ = (bits >> 16 & 0x3FFF) << 4;
    stride_ = (bits >> 32 & 0x3FFF) << 4;
    span_ = bits >> 62 == 0 ? kCellBytes : 256 >> (bits >> 62);
  }

  // Eight rows of A, or columns of B, from `first`, for the eight values of k from 8 * half.
  Matrix read(u32 first, u32 half) const {
    // Counted from warp 0's agent, the reads of all warps share one record in a cell's history.
    const u32 agents = warp_.order.wgmmaAgent() - warp_.index;
    const Access access{Access::kAsyncProxy, kAllLanes, agents, only(warp_.index), warp_.wgmma.openGroup()};
    Matrix matrix;
    const u32 corner = start_ + (mn_major_ ? mnMajorOffset(first, half) : kMajorOffset(first, half));
    for (u32 line = 0; line < matrix.size(); ++line) {
      const u8* cell = warp_.block->shared.touch(warp_, swizzle(corner + line * span_, span_), kCellBytes, access);
      std::memcpy(&matrix[line], cell, kCellBytes);
    }
    return mn_major_ ? transposed(matrix) : matrix;
  }

 private:
  u32 kMajorOffset(u32 first, u32 half) const {
    return first / 8 * stride_ + half * (span_ == kCellBytes ? leading_ : kCellBytes);
  }

  u32 mnMajorOffset(u32 first, u32 half) const {
    if (span_ == kCellBytes) return first / 8 * stride_ + half * leading_;
    return 2 * first % span_ + 2 * first / span_ * leading_ + half * stride_;
  }

  Warp& warp_;
  bool mn_major_;
  u32 start_, leading_, stride_, span_;
};

void multiplyAccumulate(Decoder& d) {
  const std::string shape(d.takeStarting("m64n"));
  char* rest = nullptr;
  const auto columns = static_cast<int>(std::strtol(shape.c_str(), &rest, 10));
  if (std::string_view(rest) != "k16" || columns % 8 != 0) Decoder::unsupported("this shape");
  d.need("f32");
  const bool is_bf16 = d.needOneOf({"f16", "bf16"}) == 1;
  d.need(is_bf16 ? "bf16" : "f16");

  d.sources(d.peek(), kF32, columns / 2);
  const Regs sums = d.targets(kF32, columns / 2);
  const bool a_in_registers = d.peek().kind == Operand::kList;
  const Regs a = a_in_registers ? d.sources(kB32, 4) : d.sources(kB64, 1);
  const Reg b = d.source(kB64);
  const Predicate accumulates = d.predicate();
  const s64 sign_a = d.immediate(), sign_b = d.immediate();
  const bool a_mn_major = !a_in_registers && d.immediate() != 0, b_mn_major = d.immediate() != 0;
  emitAligned(d, [=](Warp& warp) {
    std::array<Matrix, 4> parts;
    if (a_in_registers) {
      for (int i = 0; i < 4; ++i) parts[i] = readMatrix(warp, a[i]);
    } else {
      const SharedMatrix matrix(warp, a[0], a_mn_major);
      for (int i = 0; i < 4; ++i)
        parts[i] = matrix.read(warp.index % kWarpgroupWarps * kRowsPerWarp + i % 2 * 8, i / 2);
    }
    const LeftTile left(parts.data(), 4, is_bf16, static_cast<float>(sign_a * sign_b));
    const Lanes accumulating = warp.test(accumulates);
    if (accumulating != 0 && accumulating != kAllLanes) fail(Result::kLaunchFailed, "lanes disagree on scale-d");
    const SharedMatrix matrix(warp, b, b_mn_major);
    for (int first = 0; first < columns; first += 8) {
      const Matrix right[] = {matrix.read(first, 0), matrix.read(first, 1)};
      const Reg* tile = sums.begin() + first / 2;
      left.multiply(warp, right, accumulating != 0 ? tile : nullptr, tile);
    }
  }).role = Instruction::kWgmma;
}

// Registers move through a pool that starts empty, so a request can wait for ever.
void setRegisterLimit(Decoder& d) {
  const bool raises = d.needOneOf({"dec", "inc"}) == 1;
  d.need("u32");
  emitAligned(d, [raises, limit = static_cast<u32>(d.immediate())](Warp& warp) {
    u32& spare = warp.block->spare_registers;
    if (warp.register_limit != 0) {
      if (raises ? limit < warp.register_limit : limit > warp.register_limit) {
        fail(Result::kIllegalInstruction, "setmaxnreg goes the wrong way, from %u to %u", warp.register_limit, limit);
      }
      if (limit > warp.register_limit + spare) return Step{Step::kStall, kAllLanes};
      spare += warp.register_limit - limit;
      warp.register_limit = limit;
    }
    noteWarpgroupStep(warp, 0);
    return Step{};
  });
}

}  // namespace

bool decodeWgmma(Decoder& d) {
  if (d.opcode() == "setmaxnreg") {
    setRegisterLimit(d);
  } else if (d.opcode() != "wgmma") {
    return false;
  } else if (d.take("fence")) {
    emitAligned(d, [](Warp& warp) {
      noteWarpgroupStep(warp, 0);
      warp.wgmma.fence();
    });
  } else if (d.take("commit_group")) {
    emitAligned(d, [](Warp& warp) {
      noteWarpgroupStep(warp, 0);
      warp.wgmma.commit();
    });
  } else if (d.take("wait_group")) {
    emitAligned(d, [left = static_cast<u32>(d.immediate())](Warp& warp) {
      noteWarpgroupStep(warp, 0);
      warp.wgmma.wait(left);
      warp.order.learn(kAllLanes, warp.order.wgmmaAgent(), warp.wgmma.finishedGroups());
    });
  } else {
    d.need("mma_async");
    multiplyAccumulate(d);
  }
  return true;
}

}  // namespace ptxsim

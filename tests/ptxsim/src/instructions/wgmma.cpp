// Warpgroup instructions. Each of the four warps computes its own 16 rows of a wgmma when it issues it. The result
// may not be used, nor the operands changed, until the wait, so nothing can tell that it was not computed then.
#include <cstdlib>

#include "instructions/fragments.h"
#include "machine/tensor_map.h"

namespace ptxsim {
namespace {

constexpr int kWarpgroupWarps = 4;

void noteWarpgroupStep(Warp& warp, u64 agreed_value) {
  if ((warp.index | (kWarpgroupWarps - 1)) >= static_cast<int>(warp.block->warps.size())) {
    fail(Result::kLaunchFailed, "partial collective: the block does not hold this warp's whole warpgroup");
  }
  warp.warpgroup = {(warp.warpgroup.digest + warp.pc + 1) * 0x9E3779B97F4A7C15 + agreed_value, warp.pc};
}

// A matrix in shared memory, as a descriptor and the manual's canonical layouts place it.
class SharedMatrix {
 public:
  SharedMatrix(Warp& warp, Reg descriptor, bool mn_major, bool is_bf16)
      : warp_(warp), mn_major_(mn_major), is_bf16_(is_bf16) {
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

  // Calls place(k, i, value) for every k and for the eight rows of A, or columns of B, from `first`.
  template <class Place>
  void readEight(u32 first, const Place& place) const {
    const Access access{Access::kAsyncProxy, kAllLanes, warp_.order.wgmmaAgent(), 1, warp_.wgmma.openGroup()};
    constexpr int kCells = 16, kWords = 4;
    std::array<u32, kCells * kWords> words;
    for (u32 cell = 0; cell < kCells; ++cell) {
      const u32 address = start_ + (mn_major_ ? mnMajorOffset(first, cell) : kMajorOffset(first + cell / 2, cell % 2));
      std::memcpy(&words[cell * kWords], warp_.block->shared.touch(warp_, swizzle(address, span_), kCellBytes, access),
                  kCellBytes);
    }
    std::array<std::array<float, kCells * kWords>, 2> halves;
    widenPairs(words.data(), kCells * kWords, is_bf16_, halves[0].data(), halves[1].data());
    for (int k = 0; k < kTileDepth; ++k) {
      for (int i = 0; i < 8; ++i) place(k, i, mn_major_ ? halves[i % 2][4 * k + i / 2] : halves[k % 2][8 * i + k / 2]);
    }
  }

 private:
  // Of the eight values from k = 8 * half.
  u32 kMajorOffset(u32 row, u32 half) const {
    return row / 8 * stride_ + row % 8 * span_ + half * (span_ == kCellBytes ? leading_ : kCellBytes);
  }

  // Of the eight values from `row`.
  u32 mnMajorOffset(u32 row, u32 k) const {
    if (span_ == kCellBytes) return row / 8 * stride_ + k % 8 * kCellBytes + k / 8 * leading_;
    return 2 * row % span_ + 2 * row / span_ * leading_ + k % 8 * span_ + k / 8 * stride_;
  }

  Warp& warp_;
  bool mn_major_, is_bf16_;
  u32 start_, leading_, stride_, span_;
};

void multiplyAccumulate(Decoder& d) {
  const std::string shape(d.takeStarting("m64n"));
  char* rest = nullptr;
  const auto columns = static_cast<int>(std::strtol(shape.c_str(), &rest, 10));
  if (std::string_view(rest) != "k16" || columns % kTileColumns != 0) Decoder::unsupported("this shape");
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
    TileA left;
    if (a_in_registers) {
      readTileA(warp, a, is_bf16, left);
    } else {
      const SharedMatrix matrix(warp, a[0], a_mn_major, is_bf16);
      for (const int first : {0, 8}) {
        matrix.readEight(warp.index % kWarpgroupWarps * kTileRows + first,
                         [&](int k, int row, float value) { left[k][first + row] = value; });
      }
    }
    const Lanes accumulating = warp.test(accumulates);
    if (accumulating != 0 && accumulating != kAllLanes) fail(Result::kLaunchFailed, "lanes disagree on scale-d");
    const SharedMatrix matrix(warp, b, b_mn_major, is_bf16);
    const auto sign = static_cast<float>(sign_a * sign_b);
    for (int first = 0; first < columns; first += kTileColumns) {
      TileB right;
      matrix.readEight(first, [&](int k, int column, float value) { right[k][column] = sign * value; });
      const Reg* tile = sums.begin() + first / 2;
      multiplyTiles(warp, left, right, kTileDepth, accumulating != 0 ? tile : nullptr, tile);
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

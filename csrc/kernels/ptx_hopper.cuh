// The sm_90a instructions: mbarriers, TMA and wgmma.
#pragma once

#include "kernels/params.h"
#include "kernels/ptx.cuh"

namespace xqa::detail {

// True in one lane of a converged warp. Unlike a test of the lane index, it lets TMA operands stay uniform.
XQA_INLINE bool electOne() {
  unsigned elected;
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p; }" : "=r"(elected));
  return elected != 0;
}

class Mbarrier {
 public:
  XQA_INLINE void init(int arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(address()), "r"(arrivals) : "memory");
  }

  XQA_INLINE void arrive() { asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(address()) : "memory"); }

  XQA_INLINE void arriveExpecting(int bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(address()), "r"(bytes) : "memory");
  }

  // Returns once the phase with this parity is over.
  XQA_INLINE void wait(unsigned parity) {
    asm volatile(
        "{ .reg .pred done;\n"
        "again: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;\n"
        "@!done bra again; }" ::"r"(address()),
        "r"(parity)
        : "memory");
  }

  XQA_INLINE unsigned address() const { return static_cast<unsigned>(__cvta_generic_to_shared(&state_)); }

 private:
  unsigned long long state_;
};

// Orders this thread's writes to shared memory before later TMA and wgmma accesses.
XQA_INLINE void fenceAsyncProxy() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

XQA_INLINE void prefetchTensorMap(const TensorMap& map) { asm volatile("prefetch.tensormap [%0];" ::"l"(&map)); }

XQA_INLINE unsigned long long evictFirstPolicy() {
  unsigned long long policy;
  asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(policy));
  return policy;
}

// Whatever part of the box lies outside the tensor arrives as zeros.
XQA_INLINE void copyBox(unsigned to, const TensorMap& map, int channel, int slot, int head, int row, Mbarrier& arrival,
                        unsigned long long policy) {
  asm volatile(
      "cp.async.bulk.tensor.4d.shared::cluster.global.tile.mbarrier::complete_tx::bytes.L2::cache_hint "
      "[%0], [%1, {%2, %3, %4, %5}], [%6], %7;" ::"r"(to),
      "l"(&map), "r"(channel), "r"(slot), "r"(head), "r"(row), "r"(arrival.address()), "l"(policy)
      : "memory");
}

// Describes one 128-byte-swizzled panel to wgmma. Its groups of eight rows are 1024 bytes apart, and an operand is
// never wider than a panel, so the other offset goes unused.
class Descriptor {
 public:
  XQA_INLINE explicit Descriptor(unsigned address) : low_(kUnusedOffset | (address & 0x3ffff) >> 4) {}

  // That of the panel `bytes` further on.
  XQA_INLINE unsigned long long operator+(int bytes) const { return kSwizzle128 | kGroupStride | (low_ + bytes / 16); }

 private:
  static constexpr unsigned long long kSwizzle128 = 1ull << 62, kGroupStride = (1024ull >> 4) << 32;
  static constexpr unsigned kUnusedOffset = 1 << 16;

  unsigned low_;
};

// Every warp of a warpgroup must call the same one.
template <int kRegisters>
XQA_INLINE void giveUpRegisters() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

template <int kRegisters>
XQA_INLINE void takeRegisters() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

XQA_INLINE void wgmmaFence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }

XQA_INLINE void wgmmaCommit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

template <int kGroupsLeft>
XQA_INLINE void wgmmaWait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kGroupsLeft) : "memory");
}

// The compiler does not know that wgmma uses registers after it returns. This keeps their other uses on one side.
template <int kColumns>
XQA_INLINE void pinRegisters(float (&matrix)[2][kColumns]) {
#pragma unroll
  for (auto& row : matrix) {
#pragma unroll
    for (float& x : row) asm volatile("" : "+f"(x)::"memory");
  }
}

// A lane holds a quarter of the columns of two rows of c, `upper` and `lower`.
#define XQA_COLUMNS_8(j) "+f"(upper[j]), "+f"(upper[j + 1]), "+f"(lower[j]), "+f"(lower[j + 1])
#define XQA_COLUMNS_32(j) XQA_COLUMNS_8(j), XQA_COLUMNS_8(j + 2), XQA_COLUMNS_8(j + 4), XQA_COLUMNS_8(j + 6)
#define XQA_REGISTERS_32 "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15"
#define XQA_REGISTERS_64 \
  XQA_REGISTERS_32 ", %16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"
#define XQA_WGMMA_OF(form, lastOperand, operands, ...)                              \
  asm volatile("{ .reg .pred adds; setp.ne.b32 adds, " lastOperand                  \
               ", 0;\n"                                                             \
               "wgmma.mma_async.sync.aligned." form " " operands "; }" __VA_ARGS__, \
               "r"(+adds)                                                           \
               : "memory");
#define XQA_WGMMA(shape, ...)                         \
  if constexpr (kType == Element::kFloat16) {         \
    XQA_WGMMA_OF(shape ".f32.f16.f16", __VA_ARGS__)   \
  } else {                                            \
    XQA_WGMMA_OF(shape ".f32.bf16.bf16", __VA_ARGS__) \
  }

// c (64 x 32 or 64) = a (64 x 16) b', both in shared memory; plus c if it `adds`.
template <Element kType, int kColumns>
XQA_INLINE void wgmma(float (&c)[2][kColumns], unsigned long long a, unsigned long long b, bool adds) {
  float *upper = c[0], *lower = c[1];
  if constexpr (kColumns == 8) {
    XQA_WGMMA("m64n32k16", "%18", "{" XQA_REGISTERS_32 "}, %16, %17, adds, 1, 1, 0, 0", : XQA_COLUMNS_32(0) : "l"(a),
              "l"(b))
  } else {
    XQA_WGMMA("m64n64k16", "%34", "{" XQA_REGISTERS_64 "}, %32, %33, adds, 1, 1, 0, 0", : XQA_COLUMNS_32(0),
              XQA_COLUMNS_32(8) : "l"(a), "l"(b))
  }
}

// c (64 x 64) = a (64 x 16) b, where b's 64 columns are contiguous in shared memory; plus c if it `adds`.
template <Element kType>
XQA_INLINE void wgmmaTransposed(float* upper, float* lower, const unsigned (&a)[4], unsigned long long b, bool adds) {
  XQA_WGMMA("m64n64k16", "%37", "{" XQA_REGISTERS_64 "}, {%32, %33, %34, %35}, %36, adds, 1, 1, 1", : XQA_COLUMNS_32(0),
            XQA_COLUMNS_32(8) : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b))
}

#undef XQA_WGMMA_OF
#undef XQA_WGMMA
#undef XQA_REGISTERS_64
#undef XQA_REGISTERS_32
#undef XQA_COLUMNS_32
#undef XQA_COLUMNS_8

}  // namespace xqa::detail

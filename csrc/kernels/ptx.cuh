// The PTX instructions, from sm_80 on, that CUDA C++ has no header-free spelling for.
#pragma once

#include "kernels/geometry.h"
#include "kernels/numbers.cuh"

namespace xqa::detail {

constexpr unsigned kAllLanes = 0xffffffffu;

extern __shared__ __align__(1024) char sharedMemory[];

XQA_INLINE int laneIndex() { return threadIdx.x % kWarpSize; }
XQA_INLINE int warpIndex() { return threadIdx.x / kWarpSize; }

template <typename T>
XQA_INLINE T& sharedAt(int offset) {
  return *reinterpret_cast<T*>(sharedMemory + offset);
}

XQA_INLINE unsigned sharedAddress(int offset) {
  return static_cast<unsigned>(__cvta_generic_to_shared(sharedMemory)) + offset;
}

// Hides where a value came from. The compiler would otherwise work it out again in every turn of the main loop.
template <typename T>
XQA_INLINE T kept(T value) {
  if constexpr (sizeof(T) == 8) {
    asm volatile("" : "+l"(value));
  } else {
    asm volatile("" : "+r"(value));
  }
  return value;
}

template <typename T>
XQA_INLINE T shuffle(T value, int lane) {
  auto bits = bitCast<unsigned>(value);
  asm volatile("shfl.sync.idx.b32 %0, %1, %2, 31, -1;" : "=r"(bits) : "r"(bits), "r"(lane));
  return bitCast<T>(bits);
}

template <typename T>
XQA_INLINE T shuffled(const T& value, int lane) {
  struct Words {
    unsigned at[sizeof(T) / 4];
  };
  auto words = bitCast<Words>(value);
#pragma unroll
  for (unsigned& word : words.at) word = shuffle(word, lane);
  return bitCast<T>(words);
}

XQA_INLINE float shuffleXor(float value, int lanes) {
  asm volatile("shfl.sync.bfly.b32 %0, %1, %2, 31, -1;" : "=f"(value) : "f"(value), "r"(lanes));
  return value;
}

XQA_INLINE bool anyLane(bool holds) { return __any_sync(kAllLanes, holds) != 0; }
XQA_INLINE unsigned lanesWhere(bool holds) { return __ballot_sync(kAllLanes, holds); }
XQA_INLINE unsigned sumOfLanes(unsigned value) { return __reduce_add_sync(kAllLanes, value); }
XQA_INLINE unsigned largestOfLanes(unsigned value) { return __reduce_max_sync(kAllLanes, value); }

XQA_INLINE unsigned sumThroughLane(unsigned sum) {
#pragma unroll
  for (int distance = 1; distance < kWarpSize; distance *= 2) {
    asm volatile(
        "{ .reg .pred exists; .reg .b32 earlier;\n"
        "shfl.sync.up.b32 earlier|exists, %0, %1, 0, -1; @exists add.u32 %0, %0, earlier; }"
        : "+r"(sum)
        : "r"(distance));
  }
  return sum;
}

XQA_INLINE void syncBarrier(int barrier, int threads) {
  asm volatile("bar.sync %0, %1;" ::"r"(barrier), "r"(threads) : "memory");
}

// Under programmatic dependent launch a kernel starts early, and may touch global memory only after this, unless
// Schedule::followsOwnLaunch lets it read its indices. The next kernel starts no sooner.
XQA_INLINE void waitForPreviousKernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

// Copies `kBytes`, or writes that many zeros and reads nothing.
template <int kBytes>
XQA_INLINE void copyAsync(unsigned to, const void* from, bool present) {
  const int bytes = present ? kBytes : 0;
  if constexpr (kBytes == 16) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(to), "l"(from), "r"(bytes) : "memory");
  } else {
    asm volatile("cp.async.ca.shared.global [%0], [%1], %2, %3;" ::"r"(to), "l"(from), "n"(kBytes), "r"(bytes)
                 : "memory");
  }
}

XQA_INLINE void commitCopies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

template <int kGroupsLeft>
XQA_INLINE void waitForCopies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kGroupsLeft) : "memory");
}

// Four 8 x 8 matrices of 16-bit elements. Each lane names one of their rows.
template <bool kTransposed>
XQA_INLINE void loadMatrices(unsigned (&to)[4], unsigned row) {
  if constexpr (kTransposed) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
                 : "r"(row)
                 : "memory");
  } else {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
                 : "r"(row)
                 : "memory");
  }
}

XQA_INLINE void storeGlobal(void* to, const unsigned (&words)[4]) {
  asm volatile("st.global.v4.b32 [%0], {%1, %2, %3, %4};" ::"l"(to), "r"(words[0]), "r"(words[1]), "r"(words[2]),
               "r"(words[3])
               : "memory");
}

XQA_INLINE unsigned transposeMatrix(unsigned matrix) {
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(matrix));
  return matrix;
}

// c (16 x 8) += a (16 x 16) b (16 x 8).
template <Element kType>
XQA_INLINE void mma(float& c0, float& c1, float& c2, float& c3, const unsigned (&a)[4], const unsigned (&b)[2]) {
#define XQA_MMA(type)                                                            \
  asm volatile("mma.sync.aligned.m16n8k16.row.col.f32." type "." type            \
               ".f32 "                                                           \
               "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
               : "+f"(c0), "+f"(c1), "+f"(c2), "+f"(c3)                          \
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]))
  if constexpr (kType == Element::kFloat16) {
    XQA_MMA("f16");
  } else {
    XQA_MMA("bf16");
  }
#undef XQA_MMA
}

XQA_INLINE int highestBit(unsigned bits) {
  asm("bfind.u32 %0, %0;" : "+r"(bits));
  return bits;
}

XQA_INLINE unsigned chooseBits(unsigned mask, unsigned whereSet, unsigned elsewhere) {
  asm("lop3.b32 %0, %0, %1, %2, 0xe4;" : "+r"(whereSet) : "r"(elsewhere), "r"(mask));
  return whereSet;
}

XQA_INLINE float fastDivide(float a, float b) {
  asm("div.approx.ftz.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}

XQA_INLINE float fastExp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

}  // namespace xqa::detail

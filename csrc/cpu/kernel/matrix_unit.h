// AMX's eight registers, of up to 16 lines of 64 bytes.
//
// GCC's own intrinsics do not tell it which memory they read.
#pragma once

#include <cstdint>

#include "common/problem.h"

namespace xqa::detail::cpu {

// Holds the unit while it lives, and then gives the caller its own configuration back.
class MatrixUnit {
 public:
  static constexpr int kLines = 16, kLineBytes = 64;

  // Registers 0, 1, 4 and 5 get `rows` lines, and the others all 16.
  XQA_INLINE explicit MatrixUnit(uint8_t rows) {
    constexpr uint8_t n = kLines, b = kLineBytes;
    const Configuration ours{1, {}, {b, b, b, b, b, b, b, b}, {rows, rows, n, n, rows, rows, n, n}};
    asm volatile("sttilecfg %0\n\tldtilecfg %1" : "=m"(callers_) : "m"(ours));
  }
  XQA_INLINE ~MatrixUnit() { asm volatile("ldtilecfg %0" : : "m"(callers_)); }
  MatrixUnit(const MatrixUnit&) = delete;
  MatrixUnit& operator=(const MatrixUnit&) = delete;

  template <int kFirst, int kSecond>
  static XQA_INLINE void zero() {
    asm volatile("tilezero %%tmm%c0\n\ttilezero %%tmm%c1" : : "i"(kFirst), "i"(kSecond));
  }

  template <int kTo>
  static XQA_INLINE void load(const void* from, Int64 stride) {
    asm volatile("tileloadd (%1,%2,1), %%tmm%c0" : : "i"(kTo), "r"(from), "r"(stride) : "memory");
  }

  // For what is read once, which then evicts less from the L1 cache.
  template <int kTo>
  static XQA_INLINE void stream(const void* from, Int64 stride) {
    asm volatile("tileloaddt1 (%1,%2,1), %%tmm%c0" : : "i"(kTo), "r"(from), "r"(stride) : "memory");
  }

  template <int kFrom>
  static XQA_INLINE void store(void* to, Int64 stride) {
    asm volatile("tilestored %%tmm%c0, (%1,%2,1)" : : "i"(kFrom), "r"(to), "r"(stride) : "memory");
  }

  // sums[i][j] += a[i][k] . b[k][j] for every k, where a word of `a` or `b` is a pair of bfloat16.
  template <int kSums, int kA, int kB>
  static XQA_INLINE void multiplyAdd() {
    asm volatile("tdpbf16ps %%tmm%c2, %%tmm%c1, %%tmm%c0" : : "i"(kSums), "i"(kA), "i"(kB));
  }

 private:
  struct alignas(64) Configuration {
    uint8_t palette, unused[15];
    uint16_t lineBytes[16];
    uint8_t lines[16];
  };

  Configuration callers_;
};

}  // namespace xqa::detail::cpu

#include "python/probes.h"

#include <cstdint>
#include <numeric>
#include <string_view>
#include <vector>

#include "cpu/isa.h"
#include "cpu/parallel.h"

#if defined(__x86_64__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif
#ifdef XQA_AMX_KERNELS
#include "cpu/kernel/matrix_unit.h"
#endif

namespace xqa::python {
namespace {

namespace py = pybind11;

constexpr int kLineBytes = 64, kPrefetchBytes = 8192;

// Runs of floats, which start at `offsets`. One more offset follows the last, for the prefetches.
struct Runs {
  const char* data;
  const int64_t* offsets;
  int64_t count, bytes;
};

template <typename Floats>
double total(const Floats& lanes) {
  double sum = 0;
  for (size_t lane = 0; lane < sizeof lanes / sizeof(float); ++lane) sum += lanes[lane];
  return sum;
}

template <typename Floats>
double sumRuns(const Runs& runs) {
  double sum = 0;
  for (int64_t run = 0; run < runs.count; ++run) {
    const char *current = runs.data + runs.offsets[run], *next = runs.data + runs.offsets[run + 1];
    Floats sums{};
    for (int64_t line = 0; line < runs.bytes; line += kLineBytes) {
      const int64_t ahead = line + kPrefetchBytes;
      __builtin_prefetch(ahead < runs.bytes ? current + ahead : next + ahead - runs.bytes);
      const auto* vectors = reinterpret_cast<const Floats*>(current + line);
      Floats lineSum = vectors[0];
      for (size_t vector = 1; vector < kLineBytes / sizeof(Floats); ++vector) lineSum += vectors[vector];
      sums += lineSum;
    }
    sum += total(sums);
  }
  return sum;
}

// Adds 1 x 1 over and over, so the result is the number of multiply-adds that were really done. The chains start apart,
// so that the compiler cannot merge them; and each `multiplyAdd` hides `ones` from it, so that it cannot hoist.
template <typename Floats, int kChains, void (*multiplyAdd)(Floats& sum, Floats& ones)>
double countProducts(int steps, float one) {
  Floats sums[kChains], ones = Floats{} + one;
  for (int chain = 0; chain < kChains; ++chain) sums[chain] = Floats{} + static_cast<float>(chain);
  for (int step = 0; step < steps; ++step) {
#pragma GCC unroll 16
    for (Floats& sum : sums) multiplyAdd(sum, ones);
  }
  double count = 0;
  for (int chain = 0; chain < kChains; ++chain) count += total<Floats>(sums[chain] - static_cast<float>(chain));
  return count;
}

struct Probes {
  double (*read)(const Runs&);
  double (*multiply)(int steps);
};

struct Baseline {
  using Floats = float __attribute__((vector_size(16)));
  static void multiplyAdd(Floats& sum, Floats& ones) {
#if defined(__aarch64__)
    asm volatile("" : "+w"(ones));
    sum = vfmaq_f32(sum, ones, ones);
#else
#if defined(__x86_64__)
    asm volatile("" : "+x"(ones));
#endif
    sum += ones * ones;
#endif
  }
  static double read(const Runs& runs) { return sumRuns<Floats>(runs); }
  [[gnu::flatten]] static double multiply(int steps) { return countProducts<Floats, 12, multiplyAdd>(steps, 1); }
};

#if defined(__x86_64__)
// `flatten` pulls the templates into a function that may use the wider instructions.
#define XQA_BUILT_FOR(features) [[gnu::target(features), gnu::flatten]] static

struct Avx2 {
  using Floats = float __attribute__((vector_size(32)));
  XQA_BUILT_FOR("avx2,fma") void multiplyAdd(Floats& sum, Floats& ones) {
    asm volatile("" : "+x"(ones));
    sum = _mm256_fmadd_ps(ones, ones, sum);
  }
  XQA_BUILT_FOR("avx2,fma") double read(const Runs& runs) { return sumRuns<Floats>(runs); }
  XQA_BUILT_FOR("avx2,fma") double multiply(int steps) { return countProducts<Floats, 12, multiplyAdd>(steps, 1); }
};

struct Avx512 {
  using Floats = float __attribute__((vector_size(64)));
  XQA_BUILT_FOR("avx512f") void multiplyAdd(Floats& sum, Floats& ones) {
    asm volatile("" : "+v"(ones));
    sum = _mm512_fmadd_ps(ones, ones, sum);
  }
  XQA_BUILT_FOR("avx512f") double read(const Runs& runs) { return sumRuns<Floats>(runs); }
  XQA_BUILT_FOR("avx512f") double multiply(int steps) { return countProducts<Floats, 16, multiplyAdd>(steps, 1); }
};

struct Avx512BFloat16 : Avx512 {
  static constexpr float kPairOfOnes = 1 + 0x3f80 * 0x1p-23F;  // each half of its bits is a bfloat16 one
  XQA_BUILT_FOR("avx512f,avx512bf16") void multiplyAdd(Floats& sum, Floats& ones) {
    asm volatile("" : "+v"(ones));
    sum = _mm512_dpbf16_ps(sum, reinterpret_cast<__m512bh>(ones), reinterpret_cast<__m512bh>(ones));
  }
  XQA_BUILT_FOR("avx512f,avx512bf16") double multiply(int steps) {
    return countProducts<Floats, 16, multiplyAdd>(steps, kPairOfOnes);
  }
};
#endif

#ifdef XQA_AMX_KERNELS
double multiplyOnAmx(int steps) {
  using Unit = detail::cpu::MatrixUnit;
  constexpr int kWords = Unit::kLines * Unit::kLines;
  const std::vector<float> ones(kWords, Avx512BFloat16::kPairOfOnes);
  std::vector<float> sums(4 * kWords);
  const Unit unit(Unit::kLines);
  Unit::load<6>(ones.data(), Unit::kLineBytes);
  Unit::load<7>(ones.data(), Unit::kLineBytes);
  Unit::zero<0, 1>();
  Unit::zero<2, 3>();
  for (int step = 0; step < steps; ++step) {
    Unit::multiplyAdd<0, 6, 7>();
    Unit::multiplyAdd<1, 6, 7>();
    Unit::multiplyAdd<2, 6, 7>();
    Unit::multiplyAdd<3, 6, 7>();
  }
  Unit::store<0>(&sums[0], Unit::kLineBytes);
  Unit::store<1>(&sums[kWords], Unit::kLineBytes);
  Unit::store<2>(&sums[2 * kWords], Unit::kLineBytes);
  Unit::store<3>(&sums[3 * kWords], Unit::kLineBytes);
  return std::accumulate(sums.begin(), sums.end(), 0.0);
}
#endif

Probes chooseProbes([[maybe_unused]] bool bfloat16) {
#if defined(__x86_64__)
  const std::string_view isa = detail::cpu::chooseIsa().name;
  if (isa == "avx512_bf16" && bfloat16) return {Avx512BFloat16::read, Avx512BFloat16::multiply};
#ifdef XQA_AMX_KERNELS
  if (isa == "amx" && bfloat16) return {Avx512::read, multiplyOnAmx};
#endif
  if (isa == "amx" || isa.find("avx512") == 0) return {Avx512::read, Avx512::multiply};
  if (isa.find("avx2") == 0) return {Avx2::read, Avx2::multiply};
#endif
  return {Baseline::read, Baseline::multiply};
}

// On the threads that the kernels use.
template <typename Part>
double sumOfParts(int threads, int64_t parts, const Part& part) {
  std::vector<double> sums(parts);
  detail::cpu::parallelFor(threads, parts, [&](int, int64_t index) { sums[index] = part(index); });
  return std::accumulate(sums.begin(), sums.end(), 0.0);
}

double read(uintptr_t data, uintptr_t offsets, int64_t runs, int64_t runBytes, int threads) {
  const Probes probes = chooseProbes(false);
  const int64_t parts = int64_t{8} * threads;  // so that a slow thread does not hold up the rest
  return sumOfParts(threads, parts, [&](int64_t part) {
    const int64_t first = runs * part / parts, count = runs * (part + 1) / parts - first;
    return probes.read(
        {reinterpret_cast<const char*>(data), reinterpret_cast<const int64_t*>(offsets) + first, count, runBytes});
  });
}

double multiply(int steps, bool bfloat16, int threads) {
  const Probes probes = chooseProbes(bfloat16);
  return sumOfParts(threads, threads, [&](int64_t) { return probes.multiply(steps); });
}

}  // namespace

void bindProbes(py::module_& module) {
  module.def("probe_read", &read, py::call_guard<py::gil_scoped_release>());
  module.def("probe_multiply", &multiply, py::call_guard<py::gil_scoped_release>());
}

}  // namespace xqa::python

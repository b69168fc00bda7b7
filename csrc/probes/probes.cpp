#include "probes/probes.h"

#include <algorithm>
#include <map>
#include <numeric>
#include <string_view>

#include "cpu/isa.h"
#include "cpu/parallel.h"

#ifdef XQA_ARM_KERNELS
#include <asm/hwcap.h>
#include <sys/auxv.h>
#endif
#ifdef XQA_AMX_KERNELS
#include "cpu/kernel/matrix_unit.h"
#endif

namespace xqa::probes {
namespace {

constexpr int kLineBytes = 64;
// Each half of these words is a one.
[[maybe_unused]] constexpr float kPairOfBFloat16Ones = 1 + 0x3f80 * 0x1p-23F;
[[maybe_unused]] constexpr int kPairOfInt16Ones = 0x10001;

template <typename Lane, int kBytes>
using Vector [[gnu::vector_size(kBytes)]] = Lane;

template <typename Lanes>
double total(const Lanes& lanes) {
  double sum = 0;
  for (size_t lane = 0; lane < sizeof lanes / sizeof lanes[0]; ++lane) sum += lanes[lane];
  return sum;
}

struct Streams {
  const char* data;
  int64_t lines;
  int count, ahead;
};

template <int kVectorBytes>
double sumStreams(const Streams& streams) {
  using Floats = Vector<float, kVectorBytes>;
  Floats sums[kLineBytes / kVectorBytes]{};
  const auto add = [&](int64_t line) {
    const char* from = streams.data + line * kLineBytes;
    if (streams.ahead != 0) __builtin_prefetch(from + streams.ahead);
    for (int part = 0; part < kLineBytes / kVectorBytes; ++part)
      sums[part] += reinterpret_cast<const Floats*>(from)[part];
  };
  // An odd length keeps the streams out of one another's cache sets.
  const int64_t length = std::max<int64_t>((streams.lines / streams.count - 1) | 1, 0);
  for (int64_t line = 0; line < length; ++line) {
    for (int stream = 0; stream < streams.count; ++stream) add(stream * length + line);
  }
  for (int64_t line = length * streams.count; line < streams.lines; ++line) add(line);
  double sum = 0;
  for (const Floats& each : sums) sum += total(each);
  return sum;
}

using Read = double (*)(const Streams&);
using Multipliers = std::map<std::string, double (*)(int steps)>;

// Each multiplier adds 1 x 1 over and over, so its result is the number of multiply-adds that were really done. The
// loops are assembly, in which `code` adds to register `i` of 14, since a compiler would shorten them or add moves.
constexpr int kChains = 14;
#define XQA_EACH_CHAIN(code) ".irp i,0,1,2,3,4,5,6,7,8,9,10,11,12,13\n" code "\n.endr\n"

// clang-format off
#ifdef XQA_X86_KERNELS
// Register 14 is spare, and 15 holds the ones.
#define XQA_MULTIPLIER(name, Lane, one, registers, bytes, code)                                                  \
  double name(int steps) {                                                                                       \
    const Lane ones = one;                                                                                       \
    Lane sums[kChains * (bytes) / 4]{};                                                                          \
    asm volatile("vzeroall\n vbroadcastss %[ones], %%" registers "15\n"                                          \
                 "1:" XQA_EACH_CHAIN(code) "dec %[steps]\n jg 1b\n"                                              \
                 XQA_EACH_CHAIN("vmovups %%" registers "\\i, " #bytes " * \\i(%[sums])") "vzeroupper"            \
                 : [steps] "+&r"(steps) : [ones] "m"(ones), [sums] "r"(sums)                                     \
                 : "memory", "cc", "xmm0", "xmm1", "xmm2", "xmm3", "xmm4", "xmm5", "xmm6", "xmm7", "xmm8", "xmm9", \
                   "xmm10", "xmm11", "xmm12", "xmm13", "xmm14", "xmm15");                                        \
    return total(sums);                                                                                          \
  }

XQA_MULTIPLIER(avx2Fma, float, 1, "ymm", 32, "vfmadd231ps %%ymm15, %%ymm15, %%ymm\\i")
XQA_MULTIPLIER(avx2Madd, int, kPairOfInt16Ones, "ymm", 32,
               "vpmaddwd %%ymm15, %%ymm15, %%ymm14\n vpaddd %%ymm14, %%ymm\\i, %%ymm\\i")
XQA_MULTIPLIER(avx512Fma, float, 1, "zmm", 64, "vfmadd231ps %%zmm15, %%zmm15, %%zmm\\i")
XQA_MULTIPLIER(avx512Madd, int, kPairOfInt16Ones, "zmm", 64,
               "vpmaddwd %%zmm15, %%zmm15, %%zmm14\n vpaddd %%zmm14, %%zmm\\i, %%zmm\\i")
XQA_MULTIPLIER(avx512Vnni, int, kPairOfInt16Ones, "zmm", 64, "vpdpwssd %%zmm15, %%zmm15, %%zmm\\i")
XQA_MULTIPLIER(avx512Dot, float, kPairOfBFloat16Ones, "zmm", 64, "vdpbf16ps %%zmm15, %%zmm15, %%zmm\\i")

// `flatten` pulls the template into a function that may use the wider registers.
[[gnu::target("avx2"), gnu::flatten]] double readAvx2(const Streams& streams) { return sumStreams<32>(streams); }
[[gnu::target("avx512f"), gnu::flatten]] double readAvx512(const Streams& streams) { return sumStreams<64>(streams); }
#elif defined(XQA_ARM_KERNELS)
// Register 15 holds the ones. The integer instructions take bytes, of which a 16-bit operand needs two, so it is right
// that every other byte of their ones is 0.
#define XQA_MULTIPLIER(name, Lane, one, architecture, code)                                                      \
  [[gnu::target("arch=" architecture)]] double name(int steps) {                                                 \
    const Lane ones = one;                                                                                       \
    Lane sums[kChains * 4]{};                                                                                    \
    asm volatile(XQA_EACH_CHAIN("movi v\\i\\().4s, 0") "ld1r {v15.4s}, [%[ones]]\n"                              \
                 "1:" XQA_EACH_CHAIN(code) "subs %w[steps], %w[steps], 1\n b.gt 1b\n"                            \
                 XQA_EACH_CHAIN("str q\\i, [%[sums], 16 * \\i]")                                                 \
                 : [steps] "+&r"(steps) : [ones] "r"(&ones), [sums] "r"(sums)                                    \
                 : "memory", "cc", "v0", "v1", "v2", "v3", "v4", "v5", "v6", "v7", "v8", "v9", "v10", "v11",     \
                   "v12", "v13", "v15");                                                                         \
    return total(sums);                                                                                          \
  }

XQA_MULTIPLIER(neonFma, float, 1, "armv8-a", "fmla v\\i\\().4s, v15.4s, v15.4s")
XQA_MULTIPLIER(neonBfdot, float, kPairOfBFloat16Ones, "armv8.2-a+bf16", "bfdot v\\i\\().4s, v15.8h, v15.8h")
XQA_MULTIPLIER(neonBfmmla, float, kPairOfBFloat16Ones, "armv8.2-a+bf16", "bfmmla v\\i\\().4s, v15.8h, v15.8h")
XQA_MULTIPLIER(neonSdot, int, kPairOfInt16Ones, "armv8.2-a+dotprod", "sdot v\\i\\().4s, v15.16b, v15.16b")
XQA_MULTIPLIER(neonSmmla, int, kPairOfInt16Ones, "armv8.2-a+i8mm", "smmla v\\i\\().4s, v15.16b, v15.16b")
#endif
// clang-format on

// The chains start apart, so that the compiler cannot merge them, and the empty assembly keeps it from hoisting.
double portable(int steps) {
  using Floats = Vector<float, 16>;
  Floats sums[kChains], ones = Floats{} + 1;
  for (int chain = 0; chain < kChains; ++chain) sums[chain] = Floats{} + static_cast<float>(chain);
  for (int step = 0; step < steps; ++step) {
#pragma GCC unroll 16
    for (Floats& sum : sums) {
#ifdef XQA_X86_KERNELS
      asm volatile("" : "+x"(ones));
#elif defined(XQA_ARM_KERNELS)
      asm volatile("" : "+w"(ones));
#endif
      sum += ones * ones;
    }
  }
  double count = 0;
  for (int chain = 0; chain < kChains; ++chain) count += total<Floats>(sums[chain] - static_cast<float>(chain));
  return count;
}

#ifdef XQA_AMX_KERNELS
double multiplyOnAmx(int steps) {
  using Unit = detail::cpu::MatrixUnit;
  constexpr int kWords = Unit::kLines * Unit::kLines;
  const std::vector<float> ones(kWords, kPairOfBFloat16Ones);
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

struct Loops {
  Read read;
  Multipliers multipliers;
};

// All that the kernels' instruction set has, whether or not a kernel uses it.
Loops chooseLoops() {
  [[maybe_unused]] const std::string_view isa = detail::cpu::chooseIsa().name;
#ifdef XQA_X86_KERNELS
  if (isa == "avx2") return {readAvx2, {{"fp32 vfmadd", avx2Fma}, {"int16 vpmaddwd", avx2Madd}}};
  if (isa != "portable") {
    Multipliers found{{"fp32 vfmadd", avx512Fma}, {"int16 vpmaddwd", avx512Madd}};
    if (__builtin_cpu_supports("avx512vnni")) found["int16 vpdpwssd"] = avx512Vnni;
    if (isa == "avx512_bf16") found["bf16 vdpbf16ps"] = avx512Dot;
#ifdef XQA_AMX_KERNELS
    if (isa == "amx") found["bf16 tdpbf16ps"] = multiplyOnAmx;
#endif
    return {readAvx512, found};
  }
#elif defined(XQA_ARM_KERNELS)
  if (isa != "portable") {
    Multipliers found{{"fp32 fmla", neonFma}};
    if ((getauxval(AT_HWCAP) & HWCAP_ASIMDDP) != 0) found["int16 sdot"] = neonSdot;
    if ((getauxval(AT_HWCAP2) & HWCAP2_I8MM) != 0) found["int16 smmla"] = neonSmmla;
    if (isa == "neon_bf16") found.insert({{"bf16 bfdot", neonBfdot}, {"bf16 bfmmla", neonBfmmla}});
    return {sumStreams<16>, found};
  }
#endif
  return {sumStreams<16>, {{"fp32 portable", portable}}};
}

template <typename Part>
double sumOfParts(int threads, int64_t parts, const Part& part) {
  std::vector<double> sums(parts);
  detail::cpu::parallelFor(threads, parts, [&](int, int64_t index) { sums[index] = part(index); });
  return std::accumulate(sums.begin(), sums.end(), 0.0);
}

}  // namespace

double read(uintptr_t address, int64_t bytes, int streams, int ahead, int threads) {
  const Read loop = chooseLoops().read;
  const int64_t lines = bytes / kLineBytes, parts = int64_t{8} * threads;  // so that a slow thread holds up little
  return sumOfParts(threads, parts, [&](int64_t part) {
    const int64_t first = lines * part / parts, count = lines * (part + 1) / parts - first;
    return loop({reinterpret_cast<const char*>(address) + first * kLineBytes, count, streams, ahead});
  });
}

std::vector<std::string> multipliers() {
  std::vector<std::string> names;
  for (const auto& multiplier : chooseLoops().multipliers) names.push_back(multiplier.first);
  return names;
}

double multiply(const std::string& multiplier, int steps, int threads) {
  const auto loop = chooseLoops().multipliers.at(multiplier);
  return sumOfParts(threads, threads, [&](int64_t) { return loop(steps); });
}

}  // namespace xqa::probes

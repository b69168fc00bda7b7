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

// Adds 1 x 1 over and over, so the result is the number of multiply-adds that were really done.
template <typename Lane, int kVectorBytes, int kChains, auto multiplyAdd>
double countProducts(int steps, Lane one) {
  using Lanes = Vector<Lane, kVectorBytes>;
  Lanes sums[kChains]{};
  const Lanes ones = Lanes{} + one;
  for (int step = 0; step < steps; ++step) {
#pragma GCC unroll 16
    for (Lanes& sum : sums) multiplyAdd(sum, ones);
  }
  double count = 0;
#pragma GCC unroll 16  // with the copy, this keeps the sums out of memory
  for (const Lanes& sum : sums) count += total(Lanes{sum});
  return count;
}

using Read = double (*)(const Streams&);
using Multipliers = std::map<std::string, double (*)(int steps)>;

#ifdef XQA_X86_KERNELS
// A loop of `code`, in which %0 is a sum, %1 a spare register and %2 the ones. No compiler shortens assembly. `flatten`
// pulls the templates into a function that may use the wider registers.
#define XQA_MULTIPLIER(name, features, chains, bytes, Lane, one, code)                                   \
  [[gnu::target(features)]] void name##Step(Vector<Lane, bytes>& sum, const Vector<Lane, bytes>& ones) { \
    Vector<Lane, bytes> spare;                                                                           \
    asm volatile(code : "+v"(sum), "=&v"(spare) : "v"(ones));                                            \
  }                                                                                                      \
  [[gnu::target(features), gnu::flatten]] double name(int steps) {                                       \
    return countProducts<Lane, bytes, chains, name##Step>(steps, one);                                   \
  }

XQA_MULTIPLIER(avx2Fma, "avx2", 12, 32, float, 1, "vfmadd231ps %2, %2, %0")
XQA_MULTIPLIER(avx2Madd, "avx2", 12, 32, int, kPairOfInt16Ones, "vpmaddwd %2, %2, %1; vpaddd %1, %0, %0")
XQA_MULTIPLIER(avx512Fma, "avx512f", 16, 64, float, 1, "vfmadd231ps %2, %2, %0")
XQA_MULTIPLIER(avx512Madd, "avx512f", 16, 64, int, kPairOfInt16Ones, "vpmaddwd %2, %2, %1; vpaddd %1, %0, %0")
XQA_MULTIPLIER(avx512Vnni, "avx512f", 16, 64, int, kPairOfInt16Ones, "vpdpwssd %2, %2, %0")
XQA_MULTIPLIER(avx512Dot, "avx512f", 16, 64, float, kPairOfBFloat16Ones, "vdpbf16ps %2, %2, %0")

[[gnu::target("avx2"), gnu::flatten]] double readAvx2(const Streams& streams) { return sumStreams<32>(streams); }
[[gnu::target("avx512f"), gnu::flatten]] double readAvx512(const Streams& streams) { return sumStreams<64>(streams); }
#elif defined(XQA_ARM_KERNELS)
// A loop of `code`, in which %0 is a sum and %1 the ones. No compiler shortens assembly. The integer instructions take
// bytes, of which a 16-bit operand needs two, so every other byte of their ones is 0.
#define XQA_MULTIPLIER(name, features, Lane, one, code)                                            \
  [[gnu::target(features)]] void name##Step(Vector<Lane, 16>& sum, const Vector<Lane, 16>& ones) { \
    asm volatile(code : "+w"(sum) : "w"(ones));                                                    \
  }                                                                                                \
  [[gnu::target(features), gnu::flatten]] double name(int steps) {                                 \
    return countProducts<Lane, 16, 16, name##Step>(steps, one);                                    \
  }

XQA_MULTIPLIER(neonFma, "arch=armv8-a", float, 1, "fmla %0.4s, %1.4s, %1.4s")
XQA_MULTIPLIER(neonBfdot, "arch=armv8.2-a+bf16", float, kPairOfBFloat16Ones, "bfdot %0.4s, %1.8h, %1.8h")
XQA_MULTIPLIER(neonBfmmla, "arch=armv8.2-a+bf16", float, kPairOfBFloat16Ones, "bfmmla %0.4s, %1.8h, %1.8h")
XQA_MULTIPLIER(neonSdot, "arch=armv8.2-a+dotprod", int, kPairOfInt16Ones, "sdot %0.4s, %1.16b, %1.16b")
XQA_MULTIPLIER(neonSmmla, "arch=armv8.2-a+i8mm", int, kPairOfInt16Ones, "smmla %0.4s, %1.16b, %1.16b")
#endif

// The empty assembly hides both operands from the compiler, which could else merge the chains or hoist the product.
void portableStep(Vector<float, 16>& sum, const Vector<float, 16>& ones) {
  Vector<float, 16> factor = ones;
#ifdef XQA_X86_KERNELS
  asm volatile("" : "+x"(sum), "+x"(factor));
#elif defined(XQA_ARM_KERNELS)
  asm volatile("" : "+w"(sum), "+w"(factor));
#endif
  sum += factor * factor;
}

[[gnu::flatten]] double portable(int steps) { return countProducts<float, 16, 12, portableStep>(steps, 1); }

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

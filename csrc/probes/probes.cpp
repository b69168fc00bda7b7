#include "probes/probes.h"

#include <algorithm>
#include <cstring>
#include <map>
#include <numeric>
#include <string_view>

#include "cpu/isa.h"
#include "cpu/parallel.h"

#ifdef XQA_AMX_KERNELS
#include "cpu/kernel/matrix_unit.h"
#endif

namespace xqa::probes {
namespace {

constexpr int kLineBytes = 64, kLaneBytes = 4;
// Each half of these words is a one.
[[maybe_unused]] constexpr float kBFloat16Ones = 1 + 0x3f80 * 0x1p-23F;
[[maybe_unused]] constexpr int kInt16Ones = 0x10001;

template <typename Lane, int kBytes>
using Vector [[gnu::vector_size(kBytes)]] = Lane;

template <typename Lane, typename Lanes>
double total(const Lanes& lanes) {
  Lane each[sizeof(Lanes) / kLaneBytes];
  std::memcpy(each, &lanes, sizeof lanes);
  return std::accumulate(std::begin(each), std::end(each), 0.0);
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
  return total<float>(sums);
}

// Each multiplier adds 1 x 1 over and over, so its result is the number of multiply-adds that were really done.
using Multipliers = std::map<std::string, double (*)(int steps)>;
constexpr int kChains = 14;  // of sums, which with two more registers fill AVX2's

// `code` adds %2 x %2 to %0, and may use %1. It is assembly, since a compiler would shorten the loop.
#define XQA_MULTIPLIER(features, Lane, bytes, one, code)                                         \
  [](int steps) __attribute__((target(features))) {                                              \
    Vector<Lane, bytes> sums[kChains]{}, spare{}, ones = spare + (one);                          \
    for (int step = 0; step < steps; ++step) {                                                   \
      _Pragma("GCC unroll 16") for (auto& sum : sums) {                                          \
        asm volatile("\t" code : "+" XQA_VECTOR(sum), "+" XQA_VECTOR(spare) : XQA_VECTOR(ones)); \
      }                                                                                          \
    }                                                                                            \
    return total<Lane>(sums);                                                                    \
  }

double multiplyPortably(int steps) {
  Vector<float, 16> sums[kChains]{}, ones = sums[0] + 1;
  asm("" : "+m"(sums), "+m"(ones));  // or the compiler would know them
  for (int step = 0; step < steps; ++step) {
    _Pragma("GCC unroll 16") for (auto& sum : sums) sum = sum * ones + ones;
  }
  return total<float>(sums);
}

#ifdef XQA_AMX_KERNELS
double multiplyOnAmx(int steps) {
  using Unit = detail::cpu::MatrixUnit;
  constexpr int kWords = Unit::kLines * Unit::kLines;
  const std::vector<float> ones(kWords, kBFloat16Ones);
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

// All that the kernels' instruction set has, whether or not a kernel uses it.
Multipliers findMultipliers() {
  const std::string_view isa = detail::cpu::chooseIsa().name;
  if (isa == "portable") return {{"fp32 portable", multiplyPortably}};
  Multipliers found;
#ifdef XQA_X86_KERNELS
#define XQA_VECTOR "x"
#define XQA_MADD "vpmaddwd %2, %2, %1\n vpaddd %1, %0, %0"
  if (isa == "avx2") {
    return {{"fp32 vfmadd", XQA_MULTIPLIER("avx2", float, 32, 1, "vfmadd231ps %2, %2, %0")},
            {"int16 vpmaddwd", XQA_MULTIPLIER("avx2", int, 32, kInt16Ones, XQA_MADD)}};
  }
  found["fp32 vfmadd"] = XQA_MULTIPLIER("avx512f", float, 64, 1, "vfmadd231ps %2, %2, %0");
  found["int16 vpmaddwd"] = XQA_MULTIPLIER("avx512f", int, 64, kInt16Ones, XQA_MADD);
  if (__builtin_cpu_supports("avx512vnni"))
    found["int16 vpdpwssd"] = XQA_MULTIPLIER("avx512f", int, 64, kInt16Ones, "vpdpwssd %2, %2, %0");
  if (isa == "avx512_bf16")
    found["bf16 vdpbf16ps"] = XQA_MULTIPLIER("avx512f", float, 64, kBFloat16Ones, "vdpbf16ps %2, %2, %0");
#ifdef XQA_AMX_KERNELS
  if (isa == "amx") found["bf16 tdpbf16ps"] = multiplyOnAmx;
#endif
#elif defined(XQA_ARM_KERNELS)
#define XQA_VECTOR "w"
  // The integer instructions take bytes, of which a 16-bit operand needs two, so every other byte of their ones is 0.
  found["fp32 fmla"] = XQA_MULTIPLIER("arch=armv8-a", float, 16, 1, "fmla %0.4s, %2.4s, %2.4s");
  if (isa == "neon_bf16") {
    found["bf16 bfmmla"] = XQA_MULTIPLIER("arch=armv8.6-a", float, 16, kBFloat16Ones, "bfmmla %0.4s, %2.8h, %2.8h");
    found["int16 smmla"] = XQA_MULTIPLIER("arch=armv8.6-a", int, 16, kInt16Ones, "smmla %0.4s, %2.16b, %2.16b");
  } else if (detail::cpu::chooseIsa().integerKeys != nullptr) {
    found["int16 sdot"] = XQA_MULTIPLIER("arch=armv8.2-a+dotprod", int, 16, kInt16Ones, "sdot %0.4s, %2.16b, %2.16b");
  }
#endif
  return found;
}

auto findReader() {
#ifdef XQA_X86_KERNELS
  const std::string_view isa = detail::cpu::chooseIsa().name;
  // `flatten` pulls the template into a function that may use the wider registers.
  if (isa == "avx2")
    return +[](const Streams& s) __attribute__((target("avx2"), flatten)) { return sumStreams<32>(s); };
  if (isa != "portable")
    return +[](const Streams& s) __attribute__((target("avx512f"), flatten)) { return sumStreams<64>(s); };
#endif
  return sumStreams<16>;
}

template <typename Part>
double sumOfParts(int threads, int64_t parts, const Part& part) {
  std::vector<double> sums(parts);
  detail::cpu::parallelFor(threads, parts, [&](int, int64_t index) { sums[index] = part(index); });
  return std::accumulate(sums.begin(), sums.end(), 0.0);
}

}  // namespace

double read(uintptr_t address, int64_t bytes, int streams, int ahead, int threads) {
  const auto loop = findReader();
  const int64_t lines = bytes / kLineBytes, parts = int64_t{8} * threads;  // so that a slow thread holds up little
  return sumOfParts(threads, parts, [&](int64_t part) {
    const int64_t first = lines * part / parts, count = lines * (part + 1) / parts - first;
    return loop({reinterpret_cast<const char*>(address) + first * kLineBytes, count, streams, ahead});
  });
}

std::vector<std::string> multipliers() {
  std::vector<std::string> names;
  for (const auto& multiplier : findMultipliers()) names.push_back(multiplier.first);
  return names;
}

double multiply(const std::string& multiplier, int steps, int threads) {
  const auto loop = findMultipliers().at(multiplier);
  return sumOfParts(threads, threads, [&](int64_t) { return loop(steps); });
}

}  // namespace xqa::probes

#include "cpu/isa.h"

#include <cstdlib>
#include <cstring>
#include <string>
#include <vector>

#include "xqa/errors.h"

#ifdef XQA_X86_KERNELS
#include <cpuid.h>
#include <sys/syscall.h>
#include <unistd.h>
#elif defined(XQA_ARM_KERNELS)
#include <asm/hwcap.h>
#include <sys/auxv.h>
#endif

namespace xqa::detail::cpu {
namespace {

#ifdef XQA_AMX_KERNELS
bool hasAmx() {
  constexpr unsigned kTilesAndBFloat16 = 1U << 24 | 1U << 22;
  unsigned eax = 0, ebx = 0, ecx = 0, edx = 0;
  return __get_cpuid_count(7, 0, &eax, &ebx, &ecx, &edx) != 0 && (edx & kTilesAndBFloat16) == kTilesAndBFloat16;
}

// Linux lets a process use the tile registers only once it has asked. From then on it refuses small signal stacks.
bool mayUseAmx() {
  constexpr int kRequestPermission = 0x1023, kTileData = 18;
  static const bool granted = syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
  return granted;
}
#endif

// Best first.
std::vector<Isa> detectIsas() {
  const Isa portable{"portable", true, &kPortableKernels, &kPortableKernels};
#ifdef XQA_X86_KERNELS
  unsigned eax = 0, ebx = 0, ecx = 0, edx = 0;
  const bool f16c = __get_cpuid(1, &eax, &ebx, &ecx, &edx) != 0 && (ecx & bit_F16C) != 0;
  const bool avx2 = f16c && __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  const bool avx512 = avx2 && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
                      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
  const bool bfloat16 = avx512 && __builtin_cpu_supports("avx512bf16") && __builtin_cpu_supports("avx512vbmi");
  const IntegerKeys* vnni = __builtin_cpu_supports("avx512vnni") ? &kVnniKeys : nullptr;
  std::vector<Isa> isas{{"avx512_bf16", bfloat16, &kAvx512BFloat16Kernels, &kAvx512Kernels, vnni},
                        {"avx512", avx512, &kAvx512Kernels, &kAvx512Kernels, vnni},
                        {"avx2", avx2, &kAvx2Kernels, &kAvx2Kernels, &kAvx2Keys},
                        portable};
#ifdef XQA_AMX_KERNELS
  isas.insert(isas.begin(), {"amx", bfloat16 && hasAmx(), &kAmxKernels, &kAvx512Kernels, vnni, mayUseAmx});
#endif
  return isas;
#elif defined(XQA_ARM_KERNELS)
  const IntegerKeys* dot = (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) != 0 ? &kNeonDotKeys : nullptr;
  const bool matrices = (getauxval(AT_HWCAP2) & HWCAP2_BF16) != 0 && (getauxval(AT_HWCAP2) & HWCAP2_I8MM) != 0;
  return {{"neon_bf16", matrices, &kNeonBFloat16Kernels, &kNeonKernels, &kNeonMatrixKeys},
          {"neon", true, &kNeonKernels, &kNeonKernels, dot},
          portable};
#else
  return {portable};
#endif
}

// Whether bfloat16 holds each operand that is made from the cache, and from a query that meets it.
bool fitsBFloat16(const CacheTensor& tensor, int dim, bool meetsQueries) {
  if (meetsQueries && tensor.factor.hasChannels()) return false;
  if (!scalesEachChannel(tensor, dim)) return true;
  const Element scaleType = tensor.tokenScales.type;
  // A power of two keeps any narrow value exact, and 4-bit values and one-byte scales have few bits between them.
  return scaleType == Element::kFloat8E8M0 || traitsOf(tensor.type).bits + traitsOf(scaleType).bits <= 12;
}

}  // namespace

const Kernels& Isa::kernelsFor(const Problem& problem) const {
  const bool bfloat16 = problem.type == Element::kBFloat16 && fitsBFloat16(problem.cache.k, problem.dim, true) &&
                        fitsBFloat16(problem.cache.v, problem.valueDim, problem.qv.data != nullptr);
  return bfloat16 ? *bfloat16Kernels : *otherKernels;
}

// A 16-bit integer would lose more than a float16 query has. An index score has no size against which to judge a loss.
const IntegerKeys* Isa::integerKeysFor(const Problem& problem) const {
  const CacheTensor& keys = problem.cache.k;
  const bool fits = problem.type == Element::kBFloat16 && keys.type == Element::kInt8 && problem.qv.data == nullptr &&
                    !keys.factor.hasChannels() && !scalesEachChannel(keys, problem.dim);
  return fits && problem.scoring != Scoring::kIndex ? integerKeys : nullptr;
}

const Isa& chooseIsa() {
  static const std::vector<Isa> isas = detectIsas();
  const char* wanted = std::getenv("XQA_CPU_ISA");
  const bool any = wanted == nullptr || *wanted == '\0';
  for (const Isa& isa : isas) {
    if ((any || std::strcmp(wanted, isa.name) == 0) && isa.isUsable()) return isa;
  }

  std::string choices;
  for (const Isa& isa : isas) {
    if (isa.isUsable()) choices += std::string(choices.empty() ? "" : ", ") + isa.name;
  }
  throw ArgumentError(std::string("XQA_CPU_ISA is '") + (any ? "" : wanted) + "', but this CPU supports only " +
                      choices);
}

}  // namespace xqa::detail::cpu

// Any CPU: the compiler maps 128-bit vectors to SSE2, NEON or scalars.
#include "cpu/kernel/attend.h"
#include "cpu/kernel/rows.h"

namespace xqa::detail::cpu {
namespace {

struct Portable {
  using Floats = float __attribute__((vector_size(16)));
  using Ints = int __attribute__((vector_size(16)));
  static constexpr int kLanes = 4, kRegisters = 16;
  static constexpr bool kMultipliesByLane = false, kScalesByPowers = false, kWidens = false;

  static XQA_INLINE Floats fma(Floats a, Floats b, Floats c) { return a * b + c; }
  static XQA_INLINE Floats splat(const void* address) {
    const auto value = load<float>(address);
    return Floats{value, value, value, value};
  }
  static XQA_INLINE Floats splatSpan(const void* address) { return splat(address); }
};

}  // namespace

const Kernels kPortableKernels{attend<Float32Math<Portable>>, readRow<Float32Math<Portable>>, writeRow<Portable>};

}  // namespace xqa::detail::cpu

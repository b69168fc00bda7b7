#ifdef __aarch64__  // the linter reads every file

#include "cpu/kernel/neon.h"

#include "cpu/kernel/attend.h"
#include "cpu/kernel/rows.h"

namespace xqa::detail::cpu {
namespace {

struct Armv8 : Neon<Armv8> {};

}  // namespace

const Kernels kNeonKernels{attend<Float32Math<Armv8>>, readRow<Float32Math<Armv8>>, writeRow<Armv8>};

}  // namespace xqa::detail::cpu

#endif

#include "cpu/kernel/avx512.h"

#include "cpu/kernel/attend.h"
#include "cpu/kernel/rows.h"

namespace xqa::detail::cpu {

const Kernels kAvx512Kernels{attend<Float32Math<Avx512>>, readRow<Avx512>, writeRow<Avx512>};

}  // namespace xqa::detail::cpu

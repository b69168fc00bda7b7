// bfloat16 queries on vdpbf16ps, which multiplies twice as many operands as a float32 instruction.
#include "cpu/kernel/avx512_bf16.h"

#include "cpu/kernel/attend.h"
#include "cpu/kernel/rows.h"

namespace xqa::detail::cpu {

const Kernels kAvx512BFloat16Kernels{attend<BFloat16Math>, readRow<BFloat16Math>, writeRow<BFloat16Math>};

}  // namespace xqa::detail::cpu

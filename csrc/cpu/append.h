#pragma once

#include "cpu/kernel.h"

namespace xqa::detail::cpu {

// Rotates, quantises and stores the call's new keys and values.
void append(const Problem& problem, const Kernels& kernels, int threads);

}  // namespace xqa::detail::cpu

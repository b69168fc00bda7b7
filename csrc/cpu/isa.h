// The choice of instruction set.
#pragma once

#include "cpu/kernel.h"

namespace xqa::detail::cpu {

struct Isa {
  const char* name;
  bool supported;
  const Kernels* bfloat16Kernels;
  const Kernels* otherKernels;
  const IntegerKeys* integerKeys = nullptr;
  bool (*askPermission)() = nullptr;

  bool isUsable() const { return supported && (askPermission == nullptr || askPermission()); }
  const Kernels& kernelsFor(const Problem& problem) const;
  const IntegerKeys* integerKeysFor(const Problem& problem) const;
};

// The one that XQA_CPU_ISA names, or else this CPU's best. Throws ArgumentError for a name that cannot be honoured.
const Isa& chooseIsa();

}  // namespace xqa::detail::cpu

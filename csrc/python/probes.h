#pragma once

#include <pybind11/pybind11.h>

namespace xqa::python {

// The most that the CPU can read and multiply with the instruction set that the kernels use: the benchmark's floor.
void bindProbes(pybind11::module_& module);

}  // namespace xqa::python

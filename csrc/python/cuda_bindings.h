#pragma once

#include <pybind11/pybind11.h>

namespace xqa::detail {

// What the command line, the warm-up, the benchmarks and the tests need of the CUDA side.
void bindCuda(pybind11::module_& module);

}  // namespace xqa::detail

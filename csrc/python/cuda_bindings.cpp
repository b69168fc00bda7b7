#include "python/cuda_bindings.h"

#include <pybind11/functional.h>
#include <pybind11/stl.h>
#include <pybind11/stl/filesystem.h>

#include "xqa/toolchain.h"

namespace xqa::detail {

void bindCuda(pybind11::module_& module) {
  module.def("set_toolchain",
             [](std::filesystem::path cubinDir, std::filesystem::path sourceDir, std::vector<std::string> libraries,
                const pybind11::function&) { setToolchain({cubinDir, sourceDir, libraries, nullptr}); });
}

}  // namespace xqa::detail

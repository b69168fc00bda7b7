#include "python/cuda_bindings.h"

#include <pybind11/stl.h>
#include <pybind11/stl/filesystem.h>

#include "cuda/cuda_device.h"
#include "cuda/cuda_impl.h"
#include "cuda/jit_cubins.h"
#include "cuda/nvrtc.h"
#include "cuda/precompiled_cubins.h"
#include "python/call_reader.h"

namespace xqa::detail {
namespace {

namespace py = pybind11;
using namespace py::literals;
using ReleaseGil = py::call_guard<py::gil_scoped_release>;

void bindSpecs(py::module_& module) {
  py::class_<KernelSpec>(module, "KernelSpec")
      .def_property_readonly("name", &KernelSpec::name)
      .def_property_readonly("target", &KernelSpec::target)
      .def("__repr__", [](const KernelSpec& spec) { return spec.name() + " for " + spec.target(); });

  module.def("kernels_for", [](const std::vector<const python::NativeCall*>& calls, const std::vector<int>& archs) {
    std::set<KernelSpec> specs;
    for (const python::NativeCall* native : calls) {
      const Call call = describe(native->params, native->cache());
      for (const int arch : archs) specs.merge(kernelsFor(call, arch));
    }
    return std::vector(specs.begin(), specs.end());
  });
  module.def("merge_spec", &mergeSpec);
  module.def("precompiled_specs", &precompiledSpecs);
  module.attr("PRECOMPILED_ARCHS") = kPrecompiledArchs;
}

void bindCubins(py::module_& module) {
  py::class_<Cubin>(module, "Cubin")
      .def_property_readonly("image", [](const Cubin& cubin) { return py::bytes(cubin.image); })
      .def_readonly("log", &Cubin::log);

  py::class_<JitResult>(module, "JitResult")
      .def_readonly("cubin", &JitResult::cubin)
      .def_readonly("compiled", &JitResult::compiled)
      .def_readonly("not_stored", &JitResult::notStored);

  module.def("precompiled_cubin",
             [](const KernelSpec& spec) { return precompiledCubins().fetch(spec, kAnyCudaMajor); });
  module.def("jit_compile", [](const KernelSpec& spec) { return jitCompile(spec, kAnyCudaMajor); }, ReleaseGil());
  module.def("jit_cache_dir", [] { return jitCacheDir().empty() ? std::nullopt : std::optional(jitCacheDir()); });
}

void setPythonToolchain(const std::filesystem::path& cubinDir, const std::filesystem::path& sourceDir,
                        const std::vector<std::string>& nvrtcLibraries, py::function log) {
  // The reference is never dropped: the last user of a toolchain may be a thread without the GIL.
  const auto logWithGil = [log = log.release()](bool isWarning, const std::string& message) {
    const py::gil_scoped_acquire acquired;
    log(isWarning, py::bytes(message));
  };
  setToolchain({cubinDir, sourceDir, nvrtcLibraries, logWithGil});
}

py::list describeDevices() {
  py::list devices;
  for (int index = 0; hasGpu() && index < driver().deviceCount; ++index) {
    const CudaDevice& device = CudaDevice::get(index);
    devices.append(py::make_tuple(device.name, device.arch, device.smCount));
  }
  return devices;
}

py::object describeNvrtc(const std::string& library) {
  const Nvrtc* nvrtc = Nvrtc::find(library);
  if (nvrtc == nullptr) return py::none();
  return py::make_tuple(nvrtc->version(), nvrtc->path());
}

}  // namespace

void bindCuda(py::module_& module) {
  bindSpecs(module);
  bindCubins(module);
  module.def("set_toolchain", &setPythonToolchain);
  module.def(
      "set_tuning",
      [](int stages, int tileTokens, int blocksPerSM, int shortestRun) {
        setTuning({stages, tileTokens, blocksPerSM, shortestRun});
      },
      py::kw_only(), "stages"_a = 0, "tile_tokens"_a = 0, "blocks_per_sm"_a = 0, "shortest_run"_a = 0);
  module.def("driver_version", [] { return driver().cudaVersion(); });
  module.def("cuda_devices", &describeDevices);
  module.def("describe_nvrtc", &describeNvrtc);
}

}  // namespace xqa::detail

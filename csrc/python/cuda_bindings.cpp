#include "python/cuda_bindings.h"

#include <pybind11/stl.h>
#include <pybind11/stl/filesystem.h>

#include "cuda/cuda_device.h"
#include "cuda/cuda_impl.h"
#include "cuda/jit_cubins.h"
#include "cuda/nvrtc.h"
#include "cuda/precompiled_cubins.h"
#include "xqa/errors.h"

namespace xqa::detail {
namespace {

namespace py = pybind11;
using namespace py::literals;
using ReleaseGil = py::call_guard<py::gil_scoped_release>;

void bindSpecs(py::module_& module) {
  py::enum_<Element>(module, "Element")
      .value("float16", Element::kFloat16)
      .value("bfloat16", Element::kBFloat16)
      .value("float8_e4m3fn", Element::kFloat8E4M3)
      .value("int8", Element::kInt8);

  py::class_<KernelSpec>(module, "KernelSpec")
      .def_property_readonly("name", &KernelSpec::name)
      .def_property_readonly("target", &KernelSpec::target)
      .def("__repr__", [](const KernelSpec& spec) { return spec.name() + " for " + spec.target(); });

  module.def(
      "attention_spec",
      [](int arch, bool hopper, Element type, Element cacheType, int dim, int valueDim, int rows, int alignment,
         bool valuesInKeys, bool draftMask, bool softcap, bool alibi) {
        return attentionSpec({type, cacheType, dim, valueDim, rows, alignment, valuesInKeys, draftMask, softcap, alibi},
                             hopper ? XQAKernelType::kHOPPER_WARP_SPECIALIZED : XQAKernelType::kAMPERE_WARP_SPECIALIZED,
                             arch);
      },
      "arch"_a, py::kw_only(), "hopper"_a = false, "dtype"_a = Element::kBFloat16, "cache_dtype"_a = Element::kBFloat16,
      "dim"_a = 128, "value_dim"_a = 128, "rows"_a = 8, "alignment"_a = 16, "values_in_keys"_a = false,
      "draft_mask"_a = false, "softcap"_a = false, "alibi"_a = false);
  module.def("merge_spec", &mergeSpec);
  module.def("append_spec", &appendSpec);
  module.def("precompiled_specs", &precompiledSpecs);
  module.attr("PRECOMPILED_ARCHS") = kPrecompiledArchs;
  module.attr("MAX_HEAD_DIM") = kMaxHeadDim;
  module.attr("MAX_VALUE_DIM") = kMaxValueDim;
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
  for (int index = 0; index < driver().deviceCount; ++index) {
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
      "set_tuning", [](int stages, int tileTokens, int blocksPerSM) { setTuning({stages, tileTokens, blocksPerSM}); },
      py::kw_only(), "stages"_a = 0, "tile_tokens"_a = 0, "blocks_per_sm"_a = 0);
  module.def("driver_version", [] { return driver().cudaVersion(); });
  module.def("cuda_devices", &describeDevices);
  module.def("describe_nvrtc", &describeNvrtc);
}

}  // namespace xqa::detail

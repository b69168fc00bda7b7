// xqa._C: the core's runner and implementations, for the Python package alone.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <memory>
#include <variant>

#include "call/call.h"
#include "probes/probes.h"
#include "python/call_reader.h"
#include "python/cuda_bindings.h"
#include "xqa/decoder_xqa_runner.h"

namespace xqa::python {

namespace {

using ImplType = DecoderXQAImpl::ImplType;

template <typename Action>
auto withoutGil(const NativeCall& call, const Action& action) {
  const py::gil_scoped_release released;
  return std::visit([&](const auto& kv) { return action(call.params, kv); }, call.kv);
}

// `allocate(bytes)` returns a tensor, or is None to leave scratch to the core. torch's allocator is ordered by stream,
// so the tensor may go as soon as the work is queued.
template <typename Target>
void run(Target& target, NativeCall& call, int numThreads, uintptr_t stream, const py::object& allocate) {
  py::object workspace;
  call.params.numThreads = numThreads;
  call.params.allocateWorkspace = nullptr;
  if (!allocate.is_none()) {
    call.params.allocateWorkspace = [&](size_t bytes) {
      const py::gil_scoped_acquire acquired;
      workspace = allocate(bytes);
      return reinterpret_cast<void*>(workspace.attr("data_ptr")().cast<uintptr_t>());
    };
  }
  withoutGil(call,
             [&](const auto& params, const auto& kv) { target.run(params, kv, reinterpret_cast<Stream>(stream)); });
}

void bindErrors(py::module_& module) {
  auto& unsupported = py::register_local_exception<UnsupportedError>(module, "UnsupportedError", PyExc_RuntimeError);
  unsupported.attr("__module__") = "xqa";
  unsupported.attr("__doc__") = "The call is valid, but the implementation asked for cannot serve it here.";
  py::register_local_exception_translator(
      [](std::exception_ptr thrown) {  // NOLINT(performance-unnecessary-value-param)
        try {
          if (thrown) std::rethrow_exception(thrown);
        } catch (const ArgumentTypeError& error) {
          PyErr_SetString(PyExc_TypeError, error.what());
        }
      });
}

void bindCalls(py::module_& module) {
  module.attr("MAX_TOKENS") = detail::kMaxTokens;
  module.attr("SCALE_GROUP_STEP") = detail::kScaleGroupStep;

  py::class_<NativeCall>(module, "NativeCall").def("check_arguments", [](const NativeCall& call) {
    withoutGil(call, [](const auto& params, const auto& kv) { detail::checkArguments(params, kv); });
  });

  py::class_<CallReader>(module, "CallReader")
      .def(py::init<py::tuple, const py::object&, py::function>())
      .def_static("fields", &CallReader::fields)
      .def("is_plain", &CallReader::isPlain)
      .def("read", [](const CallReader& reader, const py::dict& call) { return reader.read(call, Reading::kAll); })
      .def("read_with_results", &CallReader::readWithResults)
      .def("check_types",
           [](const CallReader& reader, const py::dict& call) {
             detail::checkScalars(reader.read(call, Reading::kNoTensors).params);
           })
      // The index tensors and the draft mask must be in host memory; the rest may be anywhere.
      .def("check_indices", [](const CallReader& reader, const py::dict& call) {
        withoutGil(reader.read(call, Reading::kAnyDevices), [](const auto& params, const auto& kv) {
          detail::checkIndices(detail::describe(params, kv).problem);
        });
      });
}

void bindImplementations(py::module_& module) {
  py::enum_<ImplType>(module, "ImplType")
      .value("precompiled", ImplType::kPrecompiled)
      .value("jit", ImplType::kJIT)
      .value("cpu", ImplType::kCPU);

  py::class_<Verdict>(module, "Verdict")
      .def_readonly("usable", &Verdict::usable)
      .def_readonly("kernel", &Verdict::kernel)
      .def_readonly("reason", &Verdict::reason);

  py::class_<DecoderXQAImpl>(module, "DecoderXQAImpl")
      .def("should_use",
           [](DecoderXQAImpl& impl, const NativeCall& call) {
             return withoutGil(call, [&](const auto& params, const auto& kv) { return impl.shouldUse(params, kv); });
           })
      .def("run", &run<DecoderXQAImpl>);

  py::class_<DecoderXQARunner>(module, "DecoderXQARunner")
      .def(py::init([](int cudaIndex) {  // -1 for the CPU
        return std::make_unique<DecoderXQARunner>(cudaIndex < 0 ? Device{} : Device{Device::Kind::kCUDA, cudaIndex});
      }))
      .def("impl", &DecoderXQARunner::impl, py::return_value_policy::reference_internal)
      .def("explain",
           [](DecoderXQARunner& runner, const NativeCall& call) {
             return withoutGil(call, [&](const auto& params, const auto& kv) { return runner.explain(params, kv); });
           })
      .def("run", &run<DecoderXQARunner>);
}

void bindProbes(py::module_& module) {
  module.def("probe_read", &probes::read, py::call_guard<py::gil_scoped_release>());
  module.def("probe_multipliers", &probes::multipliers);
  module.def("probe_multiply", &probes::multiply, py::call_guard<py::gil_scoped_release>());
}

}  // namespace
}  // namespace xqa::python

PYBIND11_MODULE(_C, module) {
  xqa::python::bindErrors(module);
  xqa::python::bindCalls(module);
  xqa::python::bindImplementations(module);
  xqa::detail::bindCuda(module);
  xqa::python::bindProbes(module);
}

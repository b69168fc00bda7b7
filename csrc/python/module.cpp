// xqa._C: the core's runner and implementations, for the Python package alone.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include "call/call.h"
#include "probes/probes.h"
#include "python/call_reader.h"
#include "python/cuda_bindings.h"
#include "python/executor.h"

namespace xqa::python {

namespace {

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
    detail::describe(call.params, call.cache(), detail::Out::kOptional);
  });

  py::class_<CallReader>(module, "CallReader")
      .def(py::init<py::tuple, const py::object&, py::function>())
      .def_static("fields", &CallReader::fields)
      .def("is_plain", &CallReader::isPlain)
      .def("read", [](const CallReader& reader, const py::dict& call) { return reader.read(call, Reading::kAll); })
      .def("check_types",
           [](const CallReader& reader, const py::dict& call) {
             detail::checkScalars(reader.read(call, Reading::kNoTensors).params);
           })
      // The index tensors and the draft mask must be in host memory; the rest may be anywhere.
      .def("check_indices", [](const CallReader& reader, const py::dict& call) {
        const NativeCall native = reader.read(call, Reading::kAnyDevices);
        const py::gil_scoped_release released;
        detail::checkIndices(detail::describe(native.params, native.cache()).problem);
      });
}

void bindExecutor(py::module_& module) {
  py::class_<Executor>(module, "Executor")
      .def(py::init<const CallReader&, py::object, py::function>(), py::keep_alive<1, 2>())
      .def("run", &Executor::run)
      .def("run_if_unobserved", &Executor::runIfUnobserved)
      .def("mark_written", &Executor::markWritten)
      .def("explain", &Executor::explain);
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
  xqa::python::bindExecutor(module);
  xqa::detail::bindCuda(module);
  xqa::python::bindProbes(module);
}

// From Python's dict of a call's fields to the core's arguments, without linking to libtorch.
#pragma once

#include <pybind11/pybind11.h>

#include <variant>

#include "python/dlpack.h"
#include "xqa/kv_cache.h"
#include "xqa/params.h"

namespace xqa::python {

namespace py = pybind11;

struct NativeCall {
  py::object source;  // keeps the tensors alive
  XQAParams params;
  std::variant<KVLinearBuffer, KVBlockArray> kv;
};

enum class Reading {
  kAll,
  kAnyDevices,  // the tensors need not share a device
  kNoTensors,   // only check Python types: the tensors may be stand-ins without memory
};

class CallReader {
 public:
  // `plainTypes` starts with torch.Tensor. `exchangeApi` is its DLPack capsule, or None in a torch that has none.
  // `inspect(tensor)` is the slower way in: it returns (address, dtype name, shape, strides, device key).
  CallReader(py::tuple plainTypes, const py::object& exchangeApi, py::function inspect);

  // Each field's type in a torch schema and its default, by name.
  static py::dict fields();

  // Checks Python types, and that the tensors share a device. The rest is left to the core.
  NativeCall read(const py::dict& call, Reading reading) const;

  // The same, after adding to a call that attends the `out` and `lse` that it lacks. It is checked before they are
  // allocated, since a broadcast view past the limits would make them enormous.
  NativeCall readWithResults(const py::dict& call, bool returnLse) const;

  // Whether the call holds only numbers, strings and ordinary tensors with memory, for which torch's dispatcher would
  // do nothing.
  bool isPlain(const py::dict& call, bool gradEnabled) const;

 private:
  class Values;

  py::tuple plainTypes_;
  const dlpack::ExchangeApi* exchange_ = nullptr;
  py::function inspect_;
  py::dict fieldIndices_;
  py::object emptyLike_ = py::module_::import("torch").attr("empty_like");
  py::object float32_ = py::module_::import("torch").attr("float32");
};

}  // namespace xqa::python

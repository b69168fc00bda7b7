// From Python's dict of a call's fields to the core's arguments, without linking to libtorch.
#pragma once

#include <pybind11/pybind11.h>

#include <array>

#include "python/dlpack.h"
#include "xqa/kv_cache.h"
#include "xqa/params.h"

// Interned once for each use, because making the string would cost more than the look-up.
#define XQA_NAME(text)                                              \
  [] {                                                              \
    static PyObject* const name = PyUnicode_InternFromString(text); \
    return py::handle(name);                                        \
  }()

namespace xqa::python {

namespace py = pybind11;

// A device's key is this, a GPU's index, or less for a device that has no kernels.
constexpr int64_t kCpuKey = -1;

// Everything that a call may name. With a block table its cache is a KVBlockArray.
struct NativeCall {
  py::object source;  // keeps the tensors alive
  XQAParams params;
  KVLinearBuffer kv{{}, {}, KVLayout::kHND};
  TensorView blockTable;
  int64_t device = kCpuKey;
  bool needsDispatcher = false;  // a tensor is negated lazily, or wants a gradient

  AnyKVCache cache() const { return blockTable ? AnyKVCache(kv, blockTable) : AnyKVCache(kv); }
};

inline py::object owned(PyObject* result) {
  return result != nullptr ? py::reinterpret_steal<py::object>(result) : throw py::error_already_set();
}

// pybind11 would put the arguments in a tuple first.
template <typename... Objects>
py::object invoke(const py::handle& function, const Objects&... objects) {
  const std::array<PyObject*, sizeof...(objects)> arguments{objects.ptr()...};
  return owned(PyObject_Vectorcall(function.ptr(), arguments.data(), arguments.size(), nullptr));
}

enum class Reading {
  kAll,
  kAndFlags,    // also find out `needsDispatcher`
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

  TensorView viewOf(const py::handle& tensor) const;

  // Whether the call holds only numbers, strings and ordinary tensors with memory.
  bool isPlain(const py::dict& call) const;

 private:
  class Values;

  py::tuple plainTypes_;
  const dlpack::ExchangeApi* exchange_ = nullptr;
  py::function inspect_, isNegated_ = plainTypes_[0].attr("is_neg");
  py::function isGradEnabled_ = py::module_::import("torch").attr("is_grad_enabled");
  py::dict fieldIndices_;
};

}  // namespace xqa::python

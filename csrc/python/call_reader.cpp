#include "python/call_reader.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <limits>
#include <optional>
#include <string>
#include <utility>

#include "call/arguments.h"
#include "python/fields.h"

namespace xqa::python {
namespace {

using detail::refuse;

struct TypeEntry {
  DataType dtype;
  dlpack::TypeCode code;
  int bits;
  int lanes = 1;
};

constexpr std::array<TypeEntry, 12> kTypes{{{DataType::kBFloat16, dlpack::kBFloat, 16},
                                            {DataType::kInt32, dlpack::kInt, 32},
                                            {DataType::kFloat16, dlpack::kFloat, 16},
                                            {DataType::kFloat32, dlpack::kFloat, 32},
                                            {DataType::kInt64, dlpack::kInt, 64},
                                            {DataType::kFloat8E4M3, dlpack::kFloat8E4M3FN, 8},
                                            {DataType::kInt8, dlpack::kInt, 8},
                                            {DataType::kBool, dlpack::kBool, 8},
                                            {DataType::kFloat4E2M1x2, dlpack::kFloat4E2M1FN, 4, 2},
                                            {DataType::kFloat8E8M0, dlpack::kFloat8E8M0FNU, 8},
                                            {DataType::kFloat8E5M2, dlpack::kFloat8E5M2, 8},
                                            {DataType::kInt32, dlpack::kUInt, 32}}};  // no index is valid past 2^31

std::string text(const py::handle& object) { return py::str(object).cast<std::string>(); }

// Fills the view and returns the device's key. Declines anything unusual, and so leaves every error to `inspect`.
std::optional<int64_t> borrow(const dlpack::ExchangeApi& api, const py::handle& object, TensorView& view) {
  dlpack::Tensor tensor{};
  if (api.borrow(object.ptr(), &tensor) != 0) {
    PyErr_Clear();
    return std::nullopt;
  }
  const auto* type = std::find_if(kTypes.begin(), kTypes.end(), [&](const TypeEntry& entry) {
    return entry.code == tensor.typeCode && entry.bits == tensor.typeBits && entry.lanes == tensor.typeLanes;
  });
  if (type == kTypes.end() || tensor.rank > TensorView::kMaxRank) return std::nullopt;
  if (tensor.deviceType != dlpack::kCPU && tensor.deviceType != dlpack::kCUDA) return std::nullopt;
  if (tensor.rank > 0 && tensor.strides == nullptr) return std::nullopt;

  view = {static_cast<char*>(tensor.data) + tensor.byteOffset, type->dtype, tensor.rank};
  for (int axis = 0; axis < tensor.rank; ++axis) {
    view.shape[axis] = tensor.shape[axis];
    view.strides[axis] = tensor.strides[axis];
  }
  return tensor.deviceType == dlpack::kCPU ? kCpuKey : tensor.deviceIndex;
}

int64_t fromInspection(const char* name, const py::tuple& facts, TensorView& view) {
  const auto dtype = text(facts[1]) == "uint32" ? "int32" : text(facts[1]);
  const auto* type = std::find_if(kTypes.begin(), kTypes.end(),
                                  [&](const TypeEntry& entry) { return dtype == detail::nameOf(entry.dtype); });
  if (type == kTypes.end()) {
    refuse<ArgumentTypeError>(name, " has a dtype or layout that xqa does not take: ", dtype,
                              dtype == "uint8" ? ". It could hold FP8 or FP4, so view it as the dtype that it holds"
                                               : ". Values are float32, float16 or bfloat16, a cache may also be "
                                                 "float8_e4m3fn, float8_e5m2, int8 or float4_e2m1fn_x2, "
                                                 "indices are int32, uint32 or int64, and a mask may be bool");
  }
  const py::tuple shape = facts[2], strides = facts[3];
  if (shape.size() > TensorView::kMaxRank) refuse(name, " has too many dimensions: ", text(py::list(shape)));

  view = {reinterpret_cast<void*>(facts[0].cast<uintptr_t>()), type->dtype, static_cast<int>(shape.size())};
  for (size_t axis = 0; axis < shape.size(); ++axis) {
    view.shape[axis] = shape[axis].cast<int64_t>();
    view.strides[axis] = strides[axis].cast<int64_t>();
  }
  return facts[4].cast<int64_t>();
}

// A field's type in a torch schema, and its default.
py::tuple declare(const TensorView* /*absent*/) { return py::make_tuple("Tensor?", py::none()); }
py::tuple declare(const bool* flag) { return py::make_tuple("bool", *flag); }
py::tuple declare(const int64_t* number) { return py::make_tuple("SymInt", *number); }
py::tuple declare(const std::optional<int64_t>* /*absent*/) { return py::make_tuple("SymInt?", py::none()); }
py::tuple declare(const float* number) { return py::make_tuple("float", *number); }
py::tuple declare(const std::optional<double>* /*absent*/) { return py::make_tuple("float?", py::none()); }
py::tuple declare(const KVLayout* /*required*/) { return py::make_tuple("str", py::none()); }
py::tuple declare(const std::optional<XQAKernelType>* /*absent*/) { return py::make_tuple("str?", py::none()); }

}  // namespace

// Converts one call's values, each to the type of its field.
class CallReader::Values {
 public:
  Values(const CallReader& reader, Reading reading) : reader_(reader), reading_(reading) {}

  void read(const char* name, const py::handle& value, TensorView& tensor) {
    if (value.is_none()) return;
    if (!isTensor(value)) refuseType(name, "a tensor or a DLPack array", value);
    if (reading_ == Reading::kNoTensors) return;

    const auto borrowed = reader_.exchange_ != nullptr ? borrow(*reader_.exchange_, value, tensor) : std::nullopt;
    const int64_t device = borrowed ? *borrowed : fromInspection(name, reader_.inspect_(value), tensor);
    if (!first_) {
      first_ = value;
      firstName_ = name;
      deviceKey = device;
    } else if (device != deviceKey && reading_ != Reading::kAnyDevices) {
      refuse(name, " is on device ", text(value.attr("device")), ", but ", firstName_, " is on ",
             text(first_.attr("device")));
    }
    if (reading_ != Reading::kAndFlags || !detail::traitsOf(tensor.dtype).format) return;  // no index can have either
    needsDispatcher = needsDispatcher || invoke(reader_.isNegated_, value).ptr() == Py_True ||
                      (wantsGradients_ && value.attr(XQA_NAME("requires_grad")).ptr() == Py_True);
  }

  int64_t deviceKey = kCpuKey;
  bool needsDispatcher = false;

  template <typename T>
  void read(const char* name, const py::handle& value, std::optional<T>& option) {
    if (!value.is_none()) read(name, value, option.emplace());
  }

  // Saturates, so that a huge window is simply no window.
  void read(const char* name, const py::handle& value, int64_t& number) const {
    if (value.is_none()) return;
    if (isTensor(value)) return read(name, numberIn(name, "an int", value), number);
    if (PyIndex_Check(value.ptr()) == 0 || PyBool_Check(value.ptr())) refuseType(name, "an int", value);
    number = PyNumber_AsSsize_t(value.ptr(), nullptr);
    if (number == -1 && PyErr_Occurred() != nullptr) refuseType(name, "an int", value);
  }

  void read(const char* name, const py::handle& value, double& number) const {
    if (isTensor(value)) return read(name, numberIn(name, "a float", value), number);
    if (PyBool_Check(value.ptr())) refuseType(name, "a float", value);
    number = PyFloat_AsDouble(value.ptr());
    if (number == -1 && PyErr_Occurred() != nullptr) refuseType(name, "a float", value);
  }

  void read(const char* name, const py::handle& value, float& number) const {
    double wide = 0;
    read(name, value, wide);
    if (std::abs(wide) > std::numeric_limits<float>::max()) refuse(name, " must be finite in float32, not ", wide);
    number = static_cast<float>(wide);
  }

  static void read(const char* name, const py::handle& value, bool& flag) {
    if (!PyBool_Check(value.ptr())) refuseType(name, "a bool", value);
    flag = value.ptr() == Py_True;
  }

  static void read(const char* name, const py::handle& value, KVLayout& layout) {
    layout = isFirst(name, value, XQA_NAME("HND"), XQA_NAME("NHD")) ? KVLayout::kHND : KVLayout::kNHD;
  }

  static void read(const char* name, const py::handle& value, XQAKernelType& type) {
    type = isFirst(name, value, XQA_NAME("ampere"), XQA_NAME("hopper")) ? XQAKernelType::kAMPERE_WARP_SPECIALIZED
                                                                        : XQAKernelType::kHOPPER_WARP_SPECIALIZED;
  }

 private:
  bool isTensor(const py::handle& value) const {
    return PyObject_TypeCheck(value.ptr(),
                              reinterpret_cast<PyTypeObject*>(PyTuple_GET_ITEM(reader_.plainTypes_.ptr(), 0))) != 0;
  }

  // Reading a GPU's tensor would wait for the GPU, and a graph's replays would not read it again.
  static py::object numberIn(const char* name, const char* wanted, const py::handle& tensor) {
    if (!tensor.attr("is_cpu").cast<bool>() || tensor.attr("numel")().cast<int64_t>() != 1) {
      refuse<ArgumentTypeError>(name, " must be ", wanted, ", or a CPU tensor of one value, not a tensor of shape ",
                                text(py::list(tensor.attr("shape"))), " on ", text(tensor.attr("device")));
    }
    return tensor.attr("item")();
  }

  static bool isFirst(const char* name, const py::handle& value, const py::handle& first, const py::handle& second) {
    if (value.is(first) || value.is(second)) return value.is(first);
    if (value.equal(first) || value.equal(second)) return value.equal(first);
    refuse(name, " must be '", text(first), "' or '", text(second), "', not ", text(py::repr(value)));
  }

  [[noreturn]] static void refuseType(const char* name, const char* wanted, const py::handle& value) {
    PyErr_Clear();
    refuse<ArgumentTypeError>(name, " must be ", wanted, ", not ", Py_TYPE(value.ptr())->tp_name);
  }

  const CallReader& reader_;
  Reading reading_;
  py::handle first_;
  const char* firstName_ = nullptr;
  bool wantsGradients_ = reading_ == Reading::kAndFlags && invoke(reader_.isGradEnabled_).ptr() == Py_True;
};

py::dict CallReader::fields() {
  NativeCall defaults;
  py::dict result;
  for (const Field& field : kFields) {
    result[field.name] = std::visit([](const auto* place) { return declare(place); }, field.in(defaults));
  }
  return result;
}

CallReader::CallReader(py::tuple plainTypes, const py::object& exchangeApi, py::function inspect)
    : plainTypes_(std::move(plainTypes)), inspect_(std::move(inspect)) {
  for (const Field& field : kFields) {
    fieldIndices_[py::reinterpret_steal<py::str>(PyUnicode_InternFromString(field.name))] = &field - kFields;
  }
  const py::handle impl = XQA_NAME("impl");  // no field: it says which of the core's objects to call
  fieldIndices_[impl] = py::none();
  if (PyCapsule_IsValid(exchangeApi.ptr(), dlpack::kExchangeCapsule) == 0) return;
  const auto* api =
      static_cast<const dlpack::ExchangeApi*>(PyCapsule_GetPointer(exchangeApi.ptr(), dlpack::kExchangeCapsule));
  while (api != nullptr && api->major != dlpack::kMajorVersion) api = api->previous;
  if (api != nullptr && api->borrow != nullptr) exchange_ = api;
}

NativeCall CallReader::read(const py::dict& call, Reading reading) const {
  Values values(*this, reading);
  NativeCall native;
  for (const auto& entry : call) {
    PyObject* index = PyDict_GetItemWithError(fieldIndices_.ptr(), entry.first.ptr());
    if (index == nullptr) refuse<ArgumentTypeError>("a call has no field named ", text(entry.first));
    if (index == Py_None) continue;
    const Field& field = kFields[PyLong_AsSize_t(index)];
    std::visit([&](auto* place) { values.read(field.label, entry.second, *place); }, field.in(native));
  }
  if (native.blockTable && (native.kv.cyclicFrom || native.kv.cacheIndirection)) {
    refuse("cyclic_from and cache_indirection belong to a linear buffer, so they do not go with block_table");
  }
  native.source = call;
  native.device = values.deviceKey;
  native.needsDispatcher = values.needsDispatcher;
  return native;
}

TensorView CallReader::viewOf(const py::handle& tensor) const {
  TensorView view;
  Values(*this, Reading::kAll).read("a result", tensor, view);
  return view;
}

bool CallReader::isPlain(const py::dict& call) const {
  bool isFirst = true;  // the others are on its device, or the call is refused
  return std::all_of(call.begin(), call.end(), [&](const auto& entry) {
    const py::handle value = entry.second;
    PyObject* object = value.ptr();
    if (value.is_none() || PyLong_Check(object) || PyFloat_CheckExact(object) || PyUnicode_Check(object)) return true;
    const py::handle type = py::type::handle_of(value);
    if (std::none_of(plainTypes_.begin(), plainTypes_.end(), [&](const py::handle& plain) { return plain.is(type); })) {
      return false;
    }
    return !std::exchange(isFirst, false) || value.attr(XQA_NAME("is_meta")).ptr() != Py_True;
  });
}

}  // namespace xqa::python

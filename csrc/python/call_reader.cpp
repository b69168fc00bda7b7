#include "python/call_reader.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <limits>
#include <optional>
#include <string>
#include <utility>

#include "runner/arguments.h"

// Interned once for each use, because making the string would cost more than the look-up.
#define XQA_NAME(text)                                              \
  [] {                                                              \
    static PyObject* const name = PyUnicode_InternFromString(text); \
    return py::handle(name);                                        \
  }()

namespace xqa::python {
namespace {

using detail::refuse;

struct TypeEntry {
  DataType dtype;
  dlpack::TypeCode code;
  int bits;
};

constexpr std::array<TypeEntry, 8> kTypes{{{DataType::kBFloat16, dlpack::kBFloat, 16},
                                           {DataType::kInt32, dlpack::kInt, 32},
                                           {DataType::kFloat16, dlpack::kFloat, 16},
                                           {DataType::kFloat32, dlpack::kFloat, 32},
                                           {DataType::kInt64, dlpack::kInt, 64},
                                           {DataType::kFloat8E4M3, dlpack::kFloat8E4M3FN, 8},
                                           {DataType::kInt8, dlpack::kInt, 8},
                                           {DataType::kBool, dlpack::kBool, 8}}};

struct PlacedView {
  TensorView view;
  int64_t deviceKey;  // -1 for the CPU, else the CUDA index; other devices get other numbers
};

std::string text(const py::handle& object) { return py::str(object).cast<std::string>(); }

// Declines anything unusual, and so leaves every error to `inspect`.
std::optional<PlacedView> borrow(const dlpack::ExchangeApi& api, const py::handle& object) {
  dlpack::Tensor tensor{};
  if (api.borrow(object.ptr(), &tensor) != 0) {
    PyErr_Clear();
    return std::nullopt;
  }
  const auto* type = std::find_if(kTypes.begin(), kTypes.end(), [&](const TypeEntry& entry) {
    return entry.code == tensor.typeCode && entry.bits == tensor.typeBits;
  });
  if (type == kTypes.end() || tensor.typeLanes != 1 || tensor.rank > TensorView::kMaxRank) return std::nullopt;
  if (tensor.deviceType != dlpack::kCPU && tensor.deviceType != dlpack::kCUDA) return std::nullopt;
  if (tensor.rank > 0 && tensor.strides == nullptr) return std::nullopt;

  PlacedView result{{static_cast<char*>(tensor.data) + tensor.byteOffset, type->dtype, tensor.rank},
                    tensor.deviceType == dlpack::kCPU ? -1 : tensor.deviceIndex};
  std::copy_n(tensor.shape, tensor.rank, result.view.shape.begin());
  std::copy_n(tensor.strides, tensor.rank, result.view.strides.begin());
  return result;
}

PlacedView fromInspection(const char* name, const py::tuple& facts) {
  const auto dtype = facts[1].cast<std::string>();
  const auto* type = std::find_if(kTypes.begin(), kTypes.end(),
                                  [&](const TypeEntry& entry) { return dtype == detail::nameOf(entry.dtype); });
  if (type == kTypes.end()) {
    refuse<ArgumentTypeError>(name, " has a dtype or layout that xqa does not take: ", dtype,
                              ". Values are float32, float16 or bfloat16, a cache may also be float8_e4m3fn or int8, "
                              "indices are int32 or int64, and a mask is bool");
  }
  const py::tuple shape = facts[2], strides = facts[3];
  if (shape.size() > TensorView::kMaxRank) refuse(name, " has too many dimensions: ", text(py::list(shape)));

  PlacedView result{{reinterpret_cast<void*>(facts[0].cast<uintptr_t>()), type->dtype, static_cast<int>(shape.size())},
                    facts[4].cast<int64_t>()};
  for (size_t axis = 0; axis < shape.size(); ++axis) {
    result.view.shape[axis] = shape[axis].cast<int64_t>();
    result.view.strides[axis] = strides[axis].cast<int64_t>();
  }
  return result;
}

}  // namespace

// One call's fields, by name. None is an absent tensor or number.
class CallReader::Fields {
 public:
  Fields(const CallReader& reader, const py::handle& call, Reading reading)
      : reader_(reader), call_(call), reading_(reading) {}

  // `label` is the public name, where it differs from the field's.
  TensorView tensor(const py::handle& field, const char* label = nullptr) {
    const py::object value = call_.attr(field);
    if (value.is_none()) return {};
    const char* name = label != nullptr ? label : PyUnicode_AsUTF8(field.ptr());
    if (!isTensor(value)) refuseType(name, "a tensor or a DLPack array", value);
    if (reading_ == Reading::kNoTensors) return {};

    std::optional<PlacedView> placed;
    if (reader_.exchange_ != nullptr) placed = borrow(*reader_.exchange_, value);
    if (!placed) placed = fromInspection(name, reader_.inspect_(value));

    if (!first_) {
      first_ = value;
      firstName_ = name;
      deviceKey_ = placed->deviceKey;
    } else if (placed->deviceKey != deviceKey_ && reading_ == Reading::kAll) {
      refuse(name, " is on device ", text(value.attr("device")), ", but ", firstName_, " is on ",
             text(first_.attr("device")));
    }
    return placed->view;
  }

  // Saturates, so that a huge window is simply no window.
  std::optional<int64_t> integer(const py::handle& field) const {
    const py::object value = call_.attr(field);
    if (value.is_none()) return std::nullopt;
    if (PyIndex_Check(value.ptr()) == 0 || PyBool_Check(value.ptr()) || isTensor(value)) {
      refuseType(text(field), "an int", value);
    }
    const Py_ssize_t number = PyNumber_AsSsize_t(value.ptr(), nullptr);
    if (number == -1 && PyErr_Occurred() != nullptr) refuseType(text(field), "an int", value);
    return number;
  }

  std::optional<double> real(const py::handle& field) const {
    const py::object value = call_.attr(field);
    if (value.is_none()) return std::nullopt;
    if (PyBool_Check(value.ptr()) || isTensor(value)) refuseType(text(field), "a float", value);
    const double number = PyFloat_AsDouble(value.ptr());
    if (number == -1 && PyErr_Occurred() != nullptr) refuseType(text(field), "a float", value);
    return number;
  }

  bool flag(const py::handle& field) const {
    const py::object value = call_.attr(field);
    if (!PyBool_Check(value.ptr())) refuseType(text(field), "a bool", value);
    return value.ptr() == Py_True;
  }

  KVLayout layout() const {
    const py::object value = call_.attr(XQA_NAME("layout"));
    if (value.equal(XQA_NAME("HND"))) return KVLayout::kHND;
    if (value.equal(XQA_NAME("NHD"))) return KVLayout::kNHD;
    refuse("layout must be 'HND' or 'NHD', not ", text(py::repr(value)));
  }

  KVScale scale(const py::handle& numberField, const py::handle& tensorField) {
    constexpr double kLargest = std::numeric_limits<float>::max();
    const std::optional<double> number = real(numberField);
    if (!number) refuseType(text(numberField), "a float or a tensor", py::none());
    if (std::abs(*number) > kLargest) refuse(text(numberField), " must be finite in float32, not ", *number);
    return {static_cast<float>(*number), tensor(tensorField, PyUnicode_AsUTF8(numberField.ptr()))};
  }

 private:
  bool isTensor(const py::handle& value) const {
    return PyObject_TypeCheck(value.ptr(),
                              reinterpret_cast<PyTypeObject*>(PyTuple_GET_ITEM(reader_.plainTypes_.ptr(), 0))) != 0;
  }

  [[noreturn]] static void refuseType(const std::string& name, const char* wanted, const py::handle& value) {
    PyErr_Clear();
    refuse<ArgumentTypeError>(name, " must be ", wanted, ", not ", Py_TYPE(value.ptr())->tp_name);
  }

  const CallReader& reader_;
  py::handle call_;
  Reading reading_;
  py::object first_;
  const char* firstName_ = nullptr;
  int64_t deviceKey_ = 0;
};

CallReader::CallReader(py::tuple plainTypes, const py::object& exchangeApi, py::function inspect)
    : plainTypes_(std::move(plainTypes)), inspect_(std::move(inspect)) {
  if (PyCapsule_IsValid(exchangeApi.ptr(), dlpack::kExchangeCapsule) == 0) return;
  const auto* api =
      static_cast<const dlpack::ExchangeApi*>(PyCapsule_GetPointer(exchangeApi.ptr(), dlpack::kExchangeCapsule));
  while (api != nullptr && api->major != dlpack::kMajorVersion) api = api->previous;
  if (api != nullptr && api->borrow != nullptr) exchange_ = api;
}

NativeCall CallReader::read(const py::tuple& call, Reading reading) const {
  Fields fields(*this, call, reading);
  XQAParams params;
  params.q = fields.tensor(XQA_NAME("q"));
  const TensorView keys = fields.tensor(XQA_NAME("k_cache"), "kv.k");
  const TensorView values = fields.tensor(XQA_NAME("v_cache"), "kv.v");
  params.out = fields.tensor(XQA_NAME("out"));
  params.lse = fields.tensor(XQA_NAME("lse"));
  params.seqLens = fields.tensor(XQA_NAME("seq_lens"));
  params.seqStarts = fields.tensor(XQA_NAME("seq_starts"));
  params.cuSeqlensQ = fields.tensor(XQA_NAME("cu_seqlens_q"));
  params.maxQLen = fields.integer(XQA_NAME("max_q_len"));
  params.draftMask = fields.tensor(XQA_NAME("draft_mask"));
  params.scale = fields.real(XQA_NAME("scale"));
  params.window = fields.integer(XQA_NAME("window"));
  params.sinkTokens = fields.integer(XQA_NAME("sink_tokens")).value_or(0);
  params.softcap = fields.real(XQA_NAME("softcap"));
  params.sinks = fields.tensor(XQA_NAME("sinks"));
  params.alibiSlopes = fields.tensor(XQA_NAME("alibi_slopes"));
  params.k = fields.tensor(XQA_NAME("k"));
  params.v = fields.tensor(XQA_NAME("v"));
  params.slots = fields.tensor(XQA_NAME("slots"));
  params.ropeCos = fields.tensor(XQA_NAME("rope_cos"), "rope.cos");
  params.ropeSin = fields.tensor(XQA_NAME("rope_sin"), "rope.sin");
  params.ropeInterleaved = fields.flag(XQA_NAME("rope_interleaved"));
  params.batchInvariant = fields.flag(XQA_NAME("batch_invariant"));
  params.check = fields.flag(XQA_NAME("check"));

  KVLinearBuffer linear(keys, values, fields.layout());
  linear.kScale = fields.scale(XQA_NAME("k_scale"), XQA_NAME("k_scales"));
  linear.vScale = fields.scale(XQA_NAME("v_scale"), XQA_NAME("v_scales"));
  linear.cyclicFrom = fields.integer(XQA_NAME("cyclic_from"));
  linear.cacheIndirection = fields.tensor(XQA_NAME("cache_indirection"));
  const TensorView blockTable = fields.tensor(XQA_NAME("block_table"));
  if (!blockTable) return {call, std::move(params), linear};

  if (linear.cyclicFrom || linear.cacheIndirection) {
    refuse("cyclic_from and cache_indirection belong to a linear buffer, so they do not go with block_table");
  }
  KVBlockArray paged(keys, values, blockTable, linear.layout);
  paged.kScale = linear.kScale;
  paged.vScale = linear.vScale;
  return {call, std::move(params), paged};
}

bool CallReader::isPlain(const py::tuple& call, bool gradEnabled) const {
  return std::all_of(call.begin(), call.end(), [&](const py::handle& value) {
    PyObject* object = value.ptr();
    if (value.is_none() || PyLong_Check(object) || PyFloat_CheckExact(object) || PyUnicode_Check(object)) return true;
    const py::handle type = py::type::handle_of(value);
    if (std::none_of(plainTypes_.begin(), plainTypes_.end(), [&](const py::handle& plain) { return plain.is(type); })) {
      return false;
    }
    if (gradEnabled && value.attr(XQA_NAME("requires_grad")).ptr() == Py_True) return false;
    // A lazily negated view's memory holds the opposite of its values.
    return value.attr(XQA_NAME("is_neg"))().ptr() != Py_True;
  });
}

}  // namespace xqa::python

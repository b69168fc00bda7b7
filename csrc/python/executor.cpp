#include "python/executor.h"

#include <algorithm>
#include <array>
#include <string>
#include <utility>

#include "call/call.h"
#include "call/memory.h"
#include "xqa/errors.h"

namespace xqa::python {
namespace {

using ImplType = DecoderXQAImpl::ImplType;

constexpr std::array kImplTypes{ImplType::kPrecompiled, ImplType::kJIT, ImplType::kCPU};

// None if it is absent.
py::handle fieldOf(const py::dict& call, const py::handle& name) {
  PyObject* value = PyDict_GetItemWithError(call.ptr(), name.ptr());
  return value != nullptr ? value : Py_None;
}

// Null for "auto".
DecoderXQAImpl* namedImpl(DecoderXQARunner& runner, const py::dict& call) {
  PyObject* name = PyDict_GetItemWithError(call.ptr(), XQA_NAME("impl").ptr());
  const auto is = [&](const char* text) {
    return PyUnicode_Check(name) && PyUnicode_CompareWithASCIIString(name, text) == 0;
  };
  if (name == nullptr || is("auto")) return nullptr;
  for (const ImplType type : kImplTypes) {
    if (is(runner.impl(type).capabilities().name)) return &runner.impl(type);
  }
  throw UnsupportedError("it is none of the core's implementations");
}

// pybind11 would take a microsecond to pass the keyword.
py::object emptyBeside(const py::handle& tensor, const py::handle& shape, const py::handle& dtype) {
  static const py::handle keywords = py::make_tuple(XQA_NAME("dtype")).release();
  const std::array arguments{tensor.ptr(), shape.ptr(), dtype.ptr()};
  return owned(PyObject_VectorcallMethod(XQA_NAME("new_empty").ptr(), arguments.data(), 2, keywords.ptr()));
}

}  // namespace

void Executor::addResults(const py::dict& call, NativeCall& native, bool returnLse) const {
  XQAParams& params = native.params;
  if (!params.q) return;
  const py::handle q = fieldOf(call, XQA_NAME("q"));
  const bool scores = call.contains(XQA_NAME("scores"));
  const auto checked = [&] {
    XQAParams inputs = params;
    if (scores) inputs.lse = inputs.headWeights = {};
    return detail::describe(inputs, native.cache(), detail::Out::kOptional).problem;
  };
  if (params.q.rank < 3) checked();

  // A result has the queries' first `outer` axes, and then `inner`.
  const auto add = [&](const py::handle& name, int outer, std::initializer_list<int64_t> inner,
                       const py::handle& dtype) {
    constexpr int64_t kHarmless = 1 << 24;  // a broadcast view past the limits would make a result enormous
    const int rank = outer + static_cast<int>(inner.size());
    const py::tuple shape(rank), strides(rank);
    int64_t elements = 1;
    for (int axis = rank - 1; axis >= 0; --axis) {
      const int64_t size = axis < outer ? params.q.shape[axis] : inner.begin()[axis - outer];
      PyTuple_SET_ITEM(shape.ptr(), axis, py::int_(size).release().ptr());
      PyTuple_SET_ITEM(strides.ptr(), axis, py::int_(elements).release().ptr());
      if (size > kHarmless / elements) checked();
      elements *= std::max<int64_t>(size, 1);
    }
    const py::object result =
        native.device == kCpuKey ? invoke(emptyOnCpu_, shape, strides, dtype) : emptyBeside(q, shape, dtype);
    call[name] = result;
    return reader_.viewOf(result);
  };

  const int axes = params.q.rank - 2;  // of the tokens
  const int64_t heads = params.q.shape[axes];
  if (scores) {
    const detail::Problem problem = checked();
    params.scores = add(XQA_NAME("scores"), axes, {problem.kvHeads, problem.cache.capacity}, float32_);
  } else if (!params.out) {
    params.out = add(XQA_NAME("out"), axes, {heads, detail::channelsOf(native.kv.v)}, q.attr(XQA_NAME("dtype")));
  }
  if (!returnLse && (!params.flashLse || params.lse)) return;
  params.lse = params.flashLse ? add(XQA_NAME("lse"), axes - 1, {heads, params.q.shape[axes - 1]}, float32_)
                               : add(XQA_NAME("lse"), axes, {heads}, float32_);
}

DecoderXQARunner& Executor::runnerFor(const py::dict& call, const NativeCall& native) {
  if (native.device < kCpuKey) {
    const py::str device(fieldOf(call, XQA_NAME("k_cache")).attr("device"));
    throw UnsupportedError("xqa has no kernels for this kind of device: " + std::string(device));
  }
  std::unique_ptr<DecoderXQARunner>& runner = runners_[native.device];
  if (runner == nullptr) {
    const Device gpu{Device::Kind::kCUDA, static_cast<int>(native.device)};
    runner = std::make_unique<DecoderXQARunner>(native.device == kCpuKey ? Device{} : gpu);
  }
  return *runner;
}

void Executor::runRead(const py::dict& call, NativeCall&& native, bool returnLse) try {
  addResults(call, native, returnLse);
  DecoderXQARunner& runner = runnerFor(call, native);
  DecoderXQAImpl* const named = namedImpl(runner, call);

  Stream stream = nullptr;
  py::object workspace;  // torch's allocator is ordered by stream, so it may go as soon as the work is queued
  if (native.device == kCpuKey) {
    native.params.numThreads = invoke(threadCount_).cast<int>();
  } else {
    stream = reinterpret_cast<Stream>(invoke(currentStream_, py::int_(native.device)).cast<uintptr_t>());
    native.params.allocateWorkspace = [&](size_t bytes) {
      const py::gil_scoped_acquire acquired;
      workspace = emptyBeside(fieldOf(call, XQA_NAME("k_cache")), py::int_(bytes), uint8_);
      return reinterpret_cast<void*>(invoke(workspace.attr(XQA_NAME("data_ptr"))).cast<uintptr_t>());
    };
  }
  const py::gil_scoped_release released;
  if (named != nullptr) return named->run(native.params, native.cache(), stream);
  runner.run(native.params, native.cache(), stream);
} catch (const UnsupportedError& refusal) {
  fallBack_(call, refusal.what());
}

bool Executor::runIfUnobserved(const py::dict& call, bool returnLse) {
  for (const py::handle pair : observers_) {
    if (invoke(PyTuple_GET_ITEM(pair.ptr(), 0)).ptr() != PyTuple_GET_ITEM(pair.ptr(), 1)) return false;
  }
  if (!reader_.isPlain(call)) return false;
  NativeCall native = reader_.read(call, Reading::kAndFlags);
  if (native.needsDispatcher) return false;
  const py::handle out = fieldOf(call, XQA_NAME("out"));
  runRead(call, std::move(native), returnLse);
  markWritten(call, out);
  return true;
}

void Executor::markWritten(const py::dict& call, const py::handle& out) const {
  if (!out.is_none()) invoke(incrementVersion_, py::make_tuple(out));
  if (fieldOf(call, XQA_NAME("k")).is_none()) return;
  py::list written;
  for (const py::handle name :
       {XQA_NAME("k_cache"), XQA_NAME("v_cache"), XQA_NAME("k_token_scales"), XQA_NAME("v_token_scales")}) {
    if (const py::handle tensor = fieldOf(call, name); !tensor.is_none()) written.append(tensor);
  }
  invoke(incrementVersion_, written);
}

Executor::Verdicts Executor::explain(const py::dict& call) {
  NativeCall native = reader_.read(call, Reading::kAll);
  addResults(call, native, false);
  DecoderXQARunner& runner = runnerFor(call, native);
  DecoderXQAImpl* const named = namedImpl(runner, call);
  const py::gil_scoped_release released;
  const auto entry = [](const DecoderXQAImpl& impl, const Verdict& verdict) -> Verdicts::value_type {
    return {impl.capabilities().name, {verdict ? std::optional(verdict.kernel) : std::nullopt, verdict.reason}};
  };
  if (named != nullptr) return {entry(*named, named->shouldUse(native.params, native.cache()))};
  const auto verdicts = runner.explain(native.params, native.cache());
  Verdicts byName;
  for (const ImplType type : kImplTypes) byName.insert(entry(runner.impl(type), verdicts[static_cast<size_t>(type)]));
  return byName;
}

}  // namespace xqa::python

#include "python/executor.h"

#include <array>
#include <optional>
#include <string>
#include <utility>

#include "call/call.h"
#include "xqa/errors.h"

namespace xqa::python {
namespace {

using ImplType = DecoderXQAImpl::ImplType;

constexpr std::array kImplTypes{ImplType::kPrecompiled, ImplType::kJIT, ImplType::kCPU};

py::handle fieldOf(const py::dict& call, const py::handle& name) { return PyDict_GetItem(call.ptr(), name.ptr()); }

// Null for "auto".
DecoderXQAImpl* namedImpl(DecoderXQARunner& runner, const py::dict& call) {
  const py::handle name = fieldOf(call, XQA_NAME("impl"));
  const auto is = [&](const char* text) {
    return PyUnicode_Check(name.ptr()) && PyUnicode_CompareWithASCIIString(name.ptr(), text) == 0;
  };
  if (!name || is("auto")) return nullptr;
  for (const ImplType type : kImplTypes) {
    if (is(runner.impl(type).capabilities().name)) return &runner.impl(type);
  }
  throw UnsupportedError("it is none of the core's implementations");
}

// Whether `out` is just like `q`, and so small that allocating it for a call that is then refused does no harm.
bool isSmallAndLikeQueries(const TensorView& q, const TensorView& values) {
  constexpr int64_t kSmall = 1 << 20;
  int64_t elements = 1;
  for (int axis = q.rank - 1; axis >= 0; elements *= q.shape[axis--]) {
    if (q.shape[axis] > kSmall || elements > kSmall || (q.shape[axis] > 1 && q.strides[axis] != elements)) return false;
  }
  return q.rank > 2 && values.shape[3] == q.shape[q.rank - 1] && values.dtype != DataType::kFloat4E2M1x2;
}

// The shape that has `inner` for each of the queries' tokens.
py::tuple perToken(const TensorView& q, std::initializer_list<int64_t> inner) {
  const int outer = q.rank - 2, rank = outer + static_cast<int>(inner.size());
  py::tuple sizes(rank);
  for (int axis = 0; axis < rank; ++axis) sizes[axis] = axis < outer ? q.shape[axis] : inner.begin()[axis - outer];
  return sizes;
}

// pybind11 would take a microsecond to pass the keywords.
py::object emptyOf(const py::handle& like, const py::tuple& shape, const py::dict& keywords) {
  PyObject* tensor = PyObject_Call(like.attr(XQA_NAME("new_empty")).ptr(), shape.ptr(), keywords.ptr());
  if (tensor == nullptr) throw py::error_already_set();
  return py::reinterpret_steal<py::object>(tensor);
}

}  // namespace

Executor::Executor(const CallReader& reader, py::function currentStream)
    : reader_(reader), currentStream_(std::move(currentStream)) {}

void Executor::addResults(const py::dict& call, NativeCall& native, bool returnLse) const {
  XQAParams& params = native.params;
  if (!params.q) return;
  const py::handle q = fieldOf(call, XQA_NAME("q"));
  const auto add = [&](const py::handle& name, const py::object& tensor) {
    call[name] = tensor;
    return reader_.viewOf(tensor);
  };
  const bool scores = call.contains(XQA_NAME("scores"));
  const TensorView values = std::visit([](const KVCache& cache) { return cache.v; }, native.kv);
  const auto floats = [&](std::initializer_list<int64_t> inner) {
    return emptyOf(q, perToken(params.q, inner), asFloat32_);
  };
  if (!scores && !params.out && isSmallAndLikeQueries(params.q, values)) {
    params.out = add(XQA_NAME("out"), emptyLike_(q));
    if (std::exchange(returnLse, false)) params.lse = add(XQA_NAME("lse"), floats({params.q.shape[params.q.rank - 2]}));
  }
  if (params.out && !returnLse) return;

  // Checked first, since a broadcast view past the limits would make the results enormous.
  XQAParams inputs = params;
  if (scores) inputs.lse = inputs.headWeights = {};
  const detail::Problem problem =
      std::visit([&](const auto& cache) { return detail::checkArguments(inputs, cache); }, native.kv);
  if (scores) params.scores = add(XQA_NAME("scores"), floats({problem.kvHeads, problem.cache.capacity}));
  if (!scores && !params.out)
    params.out = add(XQA_NAME("out"), emptyOf(q, perToken(params.q, {problem.heads, problem.valueDim}), py::dict()));
  if (returnLse) params.lse = add(XQA_NAME("lse"), floats({problem.heads}));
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

void Executor::run(const py::dict& call, bool returnLse) {
  NativeCall native = reader_.read(call, Reading::kAll);
  addResults(call, native, returnLse);
  DecoderXQARunner& runner = runnerFor(call, native);
  DecoderXQAImpl* const named = namedImpl(runner, call);

  Stream stream = nullptr;
  py::object workspace;  // torch's allocator is ordered by stream, so it may go as soon as the work is queued
  if (native.device == kCpuKey) {
    native.params.numThreads = threadCount_().cast<int>();
  } else {
    stream = reinterpret_cast<Stream>(currentStream_(native.device).cast<uintptr_t>());
    native.params.allocateWorkspace = [&](size_t bytes) {
      const py::gil_scoped_acquire acquired;
      workspace = emptyOf(fieldOf(call, XQA_NAME("k_cache")), py::make_tuple(bytes), asBytes_);
      return reinterpret_cast<void*>(workspace.attr(XQA_NAME("data_ptr"))().cast<uintptr_t>());
    };
  }
  native.withoutGil([&](const XQAParams& params, const auto& kv) {
    named != nullptr ? named->run(params, kv, stream) : static_cast<void>(runner.run(params, kv, stream));
  });
}

bool Executor::runIfPlain(const py::dict& call, bool returnLse) {
  if (!reader_.isPlain(call, isGradEnabled_().ptr() == Py_True)) return false;
  run(call, returnLse);
  return true;
}

std::map<std::string, Verdict> Executor::explain(const py::dict& call) {
  NativeCall native = reader_.read(call, Reading::kAll);
  addResults(call, native, false);
  DecoderXQARunner& runner = runnerFor(call, native);
  DecoderXQAImpl* const named = namedImpl(runner, call);
  return native.withoutGil([&](const XQAParams& params, const auto& kv) -> std::map<std::string, Verdict> {
    if (named != nullptr) return {{named->capabilities().name, named->shouldUse(params, kv)}};
    const auto verdicts = runner.explain(params, kv);
    std::map<std::string, Verdict> byName;
    for (const ImplType type : kImplTypes)
      byName[runner.impl(type).capabilities().name] = verdicts[static_cast<size_t>(type)];
    return byName;
  });
}

}  // namespace xqa::python

// Takes a call from Python's dict to its kernels in one step, since a small call's kernel is shorter than a few of
// Python's.
#pragma once

#include <map>
#include <memory>

#include "python/call_reader.h"
#include "xqa/decoder_xqa_runner.h"

namespace xqa::python {

class Executor {
 public:
  // `names` is the module of torch's private names. `fallBack(call, reason)` gets the calls that no kernel which their
  // `impl` allows can serve. The reader must outlive this.
  Executor(const CallReader& reader, py::object names, py::function fallBack)
      : reader_(reader), private_(std::move(names)), fallBack_(std::move(fallBack)) {}

  // Adds to the call the results that it lacks, and fills them: `scores` if that is there and None, or else `out`.
  void run(const py::dict& call, bool returnLse) { runRead(call, reader_.read(call, Reading::kAll), returnLse); }
  // Does nothing, and says so, if something that traces, transforms or differentiates torch ops could tell.
  bool runIfUnobserved(const py::dict& call, bool returnLse);
  // Lets autograd notice that a tensor which it saved has changed.
  void markWritten(const py::dict& call, const py::handle& out) const;

  // The verdicts of the implementations that the call's `impl` allows, by name: a kernel or None, and a reason.
  using Verdicts = std::map<std::string, std::pair<std::optional<std::string>, std::string>>;
  Verdicts explain(const py::dict& call);

 private:
  void runRead(const py::dict& call, NativeCall&& native, bool returnLse);
  void addResults(const py::dict& call, NativeCall& native, bool returnLse) const;
  DecoderXQARunner& runnerFor(const py::dict& call, const NativeCall& native);

  const CallReader& reader_;
  py::object private_;
  py::function fallBack_, currentStream_ = private_.attr("current_raw_stream");
  py::function emptyOnCpu_ = private_.attr("empty_strided_on_cpu"),
               incrementVersion_ = private_.attr("increment_versions");
  py::tuple observers_ = private_.attr("OBSERVERS");
  py::module_ torch_ = py::module_::import("torch");
  py::object float32_ = torch_.attr("float32"), uint8_ = torch_.attr("uint8");
  py::object threadCount_ = torch_.attr("get_num_threads");
  std::map<int64_t, std::unique_ptr<DecoderXQARunner>> runners_;  // by device; the GIL guards it
};

}  // namespace xqa::python

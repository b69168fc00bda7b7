// Takes a call from Python's dict to its kernels in one step, since a small call's kernel is shorter than a few of
// Python's.
#pragma once

#include <map>
#include <memory>
#include <vector>

#include "python/call_reader.h"
#include "xqa/decoder_xqa_runner.h"

namespace xqa::python {

class Executor {
 public:
  // `currentStream(index)` gives the address of a GPU's stream. The reader must outlive this.
  Executor(const CallReader& reader, py::function currentStream);

  // Adds to the call the results that it lacks, and fills them: `scores` if that is there and None, or else `out`.
  // If no kernel that its `impl` allows can serve, it throws UnsupportedError, having only added them.
  void run(const py::dict& call, bool returnLse);
  // Does nothing, and says so, if torch's dispatcher would have something to do.
  bool runIfPlain(const py::dict& call, bool returnLse);

  // The verdicts of the implementations that the call's `impl` allows, by name.
  std::map<std::string, Verdict> explain(const py::dict& call);

 private:
  void addResults(const py::dict& call, NativeCall& native, bool returnLse) const;
  DecoderXQARunner& runnerFor(const py::dict& call, const NativeCall& native);

  const CallReader& reader_;
  py::function currentStream_;
  py::module_ torch_ = py::module_::import("torch");
  py::dict asFloat32_{py::arg("dtype") = torch_.attr("float32")}, asBytes_{py::arg("dtype") = torch_.attr("uint8")};
  py::object emptyLike_ = torch_.attr("empty_like");
  py::object threadCount_ = torch_.attr("get_num_threads"), isGradEnabled_ = torch_.attr("is_grad_enabled");
  std::map<int64_t, std::unique_ptr<DecoderXQARunner>> runners_;  // by device; the GIL guards it
};

}  // namespace xqa::python

#include "cpu/cpu_impl.h"

#include <limits>
#include <optional>

#include "call/job.h"
#include "cpu/append.h"
#include "cpu/attention.h"
#include "cpu/isa.h"
#include "cpu/parallel.h"

namespace xqa::detail {
namespace {

class CpuImpl final : public DecoderXQAImpl {
 public:
  explicit CpuImpl(Device device) : device_(device) {}

 private:
  const Capabilities& capabilities() const override { return capabilities_; }

  bool plan(Job& job) override {
    if (device_.kind != capabilities_.device) return job.refuse("the tensors are on a GPU");
    const cpu::Isa& isa = cpu::chooseIsa();
    job.plan = &isa;
    if (job.isDryRun) job.verdict = {true, isa.name, ""};
    return true;
  }

  bool prepare(Job& /*job*/) override { return true; }

  void runWithKVBlockArray(Job& job, Stream /*stream*/) override {
    const Problem& problem = job.call.problem;
    const cpu::Isa& isa = *std::any_cast<const cpu::Isa*>(job.plan);
    checkIndices(problem);
    const int threads = cpu::threadCount(job.call.params.numThreads);

    std::optional<cpu::Attention> attention;  // made first, so that running out of memory leaves the cache as it was
    if (problem.attends) attention.emplace(problem, isa, threads);
    if (problem.appends) cpu::append(problem, isa.kernelsFor(problem), threads);
    if (attention) attention->run();
  }

  const Capabilities capabilities_{
      "cpu",
      Device::Kind::kCPU,
      {DataType::kFloat32, DataType::kFloat16, DataType::kBFloat16},
      /*dimMultiple=*/1,
      /*maxQueryVectors=*/std::numeric_limits<int>::max(),
      /*hasKernelTypes=*/false,
  };
  Device device_;
};

}  // namespace

std::unique_ptr<DecoderXQAImpl> createCpuImpl(Device device) { return std::make_unique<CpuImpl>(device); }

}  // namespace xqa::detail

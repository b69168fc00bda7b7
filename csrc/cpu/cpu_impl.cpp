#include "cpu/cpu_impl.h"

#include <optional>

#include "cpu/append.h"
#include "cpu/attention.h"
#include "cpu/isa.h"
#include "cpu/parallel.h"
#include "runner/call.h"
#include "xqa/errors.h"

namespace xqa::detail {
namespace {

constexpr const char* kWrongDevice = "the tensors are not on the CPU";

class CpuImpl final : public DecoderXQAImpl {
 public:
  explicit CpuImpl(Device device) : onCpu_(device.kind == Device::Kind::kCPU) {}

 private:
  Verdict judge(const Call& /*call*/) override {
    if (!onCpu_) return {false, "", kWrongDevice};
    return {true, cpu::chooseIsa().name, ""};
  }

  void load(const Call& call) override { kernelsFor(call.problem); }

  void execute(const Call& call, Stream /*stream*/) override {
    const Problem& problem = call.problem;
    const cpu::Kernels& kernels = kernelsFor(problem);
    checkIndices(problem);
    const int threads = cpu::threadCount(call.params.numThreads);

    std::optional<cpu::Attention> attention;  // made first, so that running out of memory leaves the cache as it was
    if (problem.attends) attention.emplace(problem, kernels, threads);
    if (problem.appends) cpu::append(problem, kernels, threads);
    if (attention) attention->run();
  }

  const cpu::Kernels& kernelsFor(const Problem& problem) const {
    if (!onCpu_) throw UnsupportedError(kWrongDevice);
    return cpu::chooseIsa().kernelsFor(problem.type);
  }

  bool onCpu_;
};

}  // namespace

std::unique_ptr<DecoderXQAImpl> createCpuImpl(Device device) { return std::make_unique<CpuImpl>(device); }

}  // namespace xqa::detail

// The core from C++ alone, through its public headers: `core_test cpu` or `core_test cuda`.
#include <dlfcn.h>
#include <xqa/decoder_xqa_runner.h>

#include <cstring>
#include <iostream>
#include <list>
#include <vector>

#include "expect.h"

namespace {

using xqa::DataType;
using xqa::TensorView;
using ImplType = xqa::DecoderXQAImpl::ImplType;

constexpr int kHeads = 4, kDim = 64, kBlockSize = 16, kBlocks = 128, kSlots = kBlocks * kBlockSize;

// The caller's side of the contract: it owns all memory, on the host or on the GPU.
class Memory {
 public:
  explicit Memory(bool onGpu) : driver_(onGpu ? dlopen("libcuda.so.1", RTLD_LAZY) : nullptr) {
    if (!onGpu) return;
    expect(driver_ != nullptr, "a CUDA driver");
    void* context = nullptr;
    call("cuInit", 0U);
    call("cuDevicePrimaryCtxRetain", &context, 0);
    call("cuCtxSetCurrent", context);
  }

  void* allocate(size_t bytes) {
    if (driver_ == nullptr) return host_.emplace_back(bytes).data();
    void* address = nullptr;
    call("cuMemAlloc_v2", &address, bytes);
    return address;
  }

  template <typename T>
  void* upload(const std::vector<T>& values) {
    void* address = allocate(values.size() * sizeof(T));
    copy("cuMemcpyHtoD_v2", address, values.data(), values.size() * sizeof(T));
    return address;
  }

  void copy(const char* onGpu, void* to, const void* from, size_t bytes) {
    driver_ != nullptr ? call(onGpu, to, from, bytes) : static_cast<void>(std::memcpy(to, from, bytes));
  }

 private:
  template <typename... Arguments>
  void call(const char* name, Arguments... arguments) {
    const auto function = reinterpret_cast<int (*)(Arguments...)>(dlsym(driver_, name));
    expect(function != nullptr && function(arguments...) == 0, std::string(name) + " to succeed");
  }

  void* driver_;
  std::list<std::vector<char>> host_;
};

uint16_t bfloat16(float value) {
  uint32_t bits = 0;
  std::memcpy(&bits, &value, sizeof bits);
  return bits >> 16;
}

// K = 0 and V[t] = t, so a query's output is the mean of the positions that it sees.
class RampTest {
 public:
  explicit RampTest(bool onGpu)
      : onGpu_(onGpu), memory_(onGpu), runner_({onGpu ? xqa::Device::Kind::kCUDA : xqa::Device::Kind::kCPU, 0}) {
    std::vector<uint16_t> ramp;
    for (int slot = 0; slot < kSlots; ++slot) ramp.insert(ramp.end(), kDim, bfloat16(slot));
    values_ = memory_.upload(ramp);
    keys_ = memory_.upload(std::vector<uint16_t>(ramp.size()));

    const std::vector<uint16_t> zeros(kHeads * kDim);
    params_.q = TensorView::contiguous(memory_.upload(zeros), DataType::kBFloat16, {1, kHeads, kDim});
    params_.out = TensorView::contiguous(memory_.upload(zeros), DataType::kBFloat16, {1, kHeads, kDim});
    params_.seqLens = TensorView::contiguous(memory_.upload<int>({5}), DataType::kInt32, {1});
  }

  void runnerChoosesAnImplementation() {
    const auto verdicts = runner_.explain(params_, linear());
    const ImplType chosen = runner_.run(params_, linear());
    for (size_t i = 0; i < verdicts.size(); ++i) {
      expect(verdicts[i].usable == (static_cast<ImplType>(i) == chosen), "explain to foretell the choice");
      expect(!(verdicts[i] ? verdicts[i].kernel : verdicts[i].reason).empty(), "a kernel or a reason");
    }
    expect((chosen == ImplType::kCPU) != onGpu_, "an implementation for the device");
    expectOutput(2);
  }

  void oneImplementationReadsBlocks() {
    std::vector<int> table(kBlocks);
    table[0] = 2;
    const xqa::KVBlockArray kv(cache(keys_, kBlocks), cache(values_, kBlocks),
                               TensorView::contiguous(memory_.upload(table), DataType::kInt32, {1, kBlocks}),
                               xqa::KVLayout::kHND);
    int allocations = 0;
    xqa::XQAParams params = params_;
    params.allocateWorkspace = [&](size_t bytes) {
      ++allocations;
      return memory_.allocate(bytes);
    };

    const auto impl = xqa::DecoderXQAImpl::create(runner_, onGpu_ ? ImplType::kJIT : ImplType::kCPU);
    const xqa::Verdict verdict = impl->shouldUse(params, kv);
    expect(verdict.usable, "the implementation to serve, but " + verdict.reason);
    impl->prepare(params, kv);
    impl->run<xqa::KVBlockArray>(params, kv);
    expectOutput(2 * kBlockSize + 2);
    expect(allocations == (onGpu_ ? 1 : 0), "GPU scratch to come from allocateWorkspace, once");
  }

  void theOtherDevicesImplementationRefuses() {
    const xqa::Verdict verdict = runner_.impl(onGpu_ ? ImplType::kCPU : ImplType::kJIT).shouldUse(params_, linear());
    expect(!verdict.usable && !verdict.reason.empty(), "a refusal with a reason");
  }

  // The simulated GPU is an sm_80.
  void aNamedKernelTypeServesOrIsRefused() {
    xqa::XQAParams params = params_;
    const auto refusal = [&](xqa::XQAKernelType type) -> std::string {
      params.kernelType = type;
      try {
        runner_.run(params, linear());
        return "";
      } catch (const xqa::UnsupportedError& error) {
        return error.what();
      }
    };
    expect(refusal(xqa::XQAKernelType::kAMPERE_WARP_SPECIALIZED).empty() == onGpu_, "the Ampere type on a GPU alone");
    expect(refusal(xqa::XQAKernelType::kHOPPER_WARP_SPECIALIZED).find("kernel_type") != std::string::npos,
           "a refusal that names kernel_type");
  }

  void aBadLengthIsNamed() {
    xqa::XQAParams params = params_;
    params.seqLens.data = memory_.upload<int>({kSlots + 1});
    params.check = true;
    std::string message;
    try {
      runner_.run(params, linear());
    } catch (const xqa::ArgumentError& error) {
      message = error.what();
    }
    expect(message.find("seq_lens") != std::string::npos, "an ArgumentError that names seq_lens");
  }

 private:
  static TensorView cache(const void* data, int rows) {
    return TensorView::contiguous(data, DataType::kBFloat16, {rows, 1, kSlots / rows, kDim});
  }
  xqa::KVLinearBuffer linear() const { return {cache(keys_, 1), cache(values_, 1), xqa::KVLayout::kHND}; }

  void expectOutput(float value) {
    std::vector<uint16_t> out(kHeads * kDim);
    memory_.copy("cuMemcpyDtoH_v2", out.data(), params_.out.data, out.size() * sizeof(uint16_t));
    expect(out == std::vector<uint16_t>(out.size(), bfloat16(value)), "every output to be " + std::to_string(value));
  }

  bool onGpu_;
  Memory memory_;
  xqa::DecoderXQARunner runner_;
  void *keys_, *values_;
  xqa::XQAParams params_;
};

}  // namespace

int main(int argc, char** argv) {
  try {
    expect(argc == 2, "one argument: cpu or cuda");
    RampTest test(std::string(argv[1]) == "cuda");
    test.runnerChoosesAnImplementation();
    test.oneImplementationReadsBlocks();
    test.theOtherDevicesImplementationRefuses();
    test.aNamedKernelTypeServesOrIsRefused();
    test.aBadLengthIsNamed();
    return 0;
  } catch (const std::exception& error) {
    std::cerr << error.what() << '\n';
    return 1;
  }
}

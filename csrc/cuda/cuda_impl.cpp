// The one launcher, for precompiled and JIT kernels alike.
#include "cuda/cuda_impl.h"

#include <cstdlib>
#include <new>
#include <string_view>
#include <vector>

#include "cuda/cuda_device.h"
#include "cuda/device_indices.h"
#include "cuda/jit_cubins.h"
#include "cuda/precompiled_cubins.h"
#include "runner/call.h"
#include "xqa/errors.h"

namespace xqa::detail {
namespace {

constexpr int kOldestArch = 80;

thread_local Tuning tuningOverride;

std::optional<XQAKernelType> requestedKernelType() {
  const char* value = std::getenv("XQA_KERNEL");
  const std::string_view name = value != nullptr ? value : "";
  if (name.empty()) return std::nullopt;
  if (name == "ampere") return XQAKernelType::kAMPERE_WARP_SPECIALIZED;
  if (name == "hopper") return XQAKernelType::kHOPPER_WARP_SPECIALIZED;
  throw ArgumentError("XQA_KERNEL must be 'ampere' or 'hopper', not '" + std::string(name) + "'");
}

struct Placement {
  int device;
  Stream stream;
};

// The seam for tests/ptxsim, a stand-in driver that runs kernels on host memory. A real driver lacks the symbol.
Placement placeInSimulator(const Call& call) {
  struct Range {
    const void* begin;
    size_t bytes;
    int writable;
  };
  static const auto adopt = driverLibrary().find<int(const Range*, size_t, int*, Stream*)>("ptxsimAdoptHostMemory");
  if (adopt == nullptr)
    throw UnsupportedError("the tensors are on the CPU, and this implementation needs a CUDA device");

  std::vector<Range> ranges;
  for (const MemoryRange& range : rangesOf(call)) ranges.push_back({range.begin, range.bytes, range.written});
  Placement placement{};
  if (const int result = adopt(ranges.data(), ranges.size(), &placement.device, &placement.stream)) {
    throwDriverError("ptxsimAdoptHostMemory", result);
  }
  return placement;
}

// Scratch for one call. Being stream-ordered, it is safe beside other streams and inside a graph.
class Workspace {
 public:
  Workspace(size_t bytes, const std::function<void*(size_t)>* allocate, Stream stream) : stream_(stream) {
    if (bytes == 0) return;
    if (allocate != nullptr && *allocate) {
      data_ = (*allocate)(bytes);
      if (data_ == nullptr) throw std::bad_alloc();
    } else {
      driver_.allocateAsync(&owned_, bytes, stream);
      data_ = reinterpret_cast<void*>(owned_);
    }
  }
  Workspace(const Workspace&) = delete;
  Workspace& operator=(const Workspace&) = delete;
  ~Workspace() {
    if (owned_ != 0) driver_.freeAsync.status(owned_, stream_);
  }

  void* data() const { return data_; }

 private:
  const Driver& driver_ = driver();
  Stream stream_;
  void* data_ = nullptr;
  cu::DevicePointer owned_ = 0;
};

void encodeTensorMap(const TensorMapShape& shape, void* map) {
  constexpr decltype(shape.box) kElementStrides{1, 1, 1, 1};
  driver().encodeTensorMap(map, shape.elementBytes == 1 ? cu::MapDataType::kUint8 : cu::MapDataType::kUint16,
                           shape.sizes.size(), shape.data, shape.sizes.data(), shape.strides.data(), shape.box.data(),
                           kElementStrides.data(), cu::MapInterleave::kNone,
                           shape.swizzleBytes == 64 ? cu::MapSwizzle::k64Bytes : cu::MapSwizzle::k128Bytes,
                           cu::MapL2Promotion::k128Bytes, cu::MapFill::kZero);
}

// The driver copies the argument before it returns, into the graph too when the stream is captured.
void enqueue(const CudaDevice& device, cu::Function kernel, const Launch& launch, void* argument, Stream stream) {
  constexpr int kFirstDriverToCaptureOverlap = 12030;
  const bool overlaps =
      launch.overlapsPrevious && device.arch >= 90 && driver().version >= kFirstDriverToCaptureOverlap;
  cu::LaunchAttribute overlap{cu::LaunchAttributeId::kProgrammaticStreamSerialization, {1}};
  const cu::LaunchConfig config{{launch.grid[0], launch.grid[1], 1}, {launch.threads, 1, 1}, launch.sharedBytes, stream,
                                overlaps ? &overlap : nullptr,       overlaps ? 1U : 0U};
  driver().launchKernel(&config, kernel, &argument, nullptr);
}

class CudaImpl final : public DecoderXQAImpl {
 public:
  CudaImpl(Device device, const CubinSource& cubins) : device_(device), cubins_(cubins) {}

 private:
  struct Job {
    CudaDevice& gpu;
    Stream stream;
    Plan plan;
  };

  bool isSimulated() const { return device_.kind == Device::Kind::kCPU; }

  Job planJob(const Call& call, Stream stream = nullptr) const {
    const Placement placement = isSimulated() ? placeInSimulator(call) : Placement{device_.index, stream};
    CudaDevice& gpu = CudaDevice::get(placement.device);
    if (gpu.arch < kOldestArch) {
      throw UnsupportedError(gpu.name + " is sm_" + std::to_string(gpu.arch) +
                             ", and the CUDA kernels need sm_80 (Ampere) or newer");
    }
    const PlanTarget target{cubins_.archFor(gpu.arch), gpu.smCount, gpu.sharedBytesPerSM, requestedKernelType(),
                            tuningOverride};
    return {gpu, placement.stream, makePlan(call.problem, target)};
  }

  void loadKernels(const Job& job) const {
    for (const Launch& launch : job.plan.launches) job.gpu.kernel(cubins_, launch);
  }

  Verdict judge(const Call& call) override {
    try {
      const Job job = planJob(call);
      Verdict verdict{true, "", job.plan.note};
      for (const Launch& launch : job.plan.launches) {
        if (std::string obstacle = job.gpu.obstacleTo(cubins_, launch); !obstacle.empty()) {
          return {false, "", std::move(obstacle)};
        }
        if (launch.spec.kind != KernelKind::kMerge) verdict.kernel = launch.spec.name();  // attention, after an append
      }
      return verdict;
    } catch (const UnsupportedError& error) {
      return {false, "", error.what()};
    }
  }

  void load(const Call& call) override {
    const Job job = planJob(call);
    const CudaDevice::Scope scope(job.gpu);
    loadKernels(job);
  }

  void execute(const Call& call, Stream stream) override {
    const Job job = planJob(call, stream);
    const CudaDevice::Scope scope(job.gpu);
    loadKernels(job);  // all of them first: a call that cannot be served must not have appended
    if (call.params.check) checkDeviceIndices(call, job.stream);

    // The simulator's own allocator poisons the scratch and checks every access to it.
    const Workspace workspace(job.plan.workspaceBytes, isSimulated() ? nullptr : &call.params.allocateWorkspace,
                              job.stream);
    forEachLaunch(call.problem, job.plan, workspace.data(), encodeTensorMap, [&](const Launch& launch, void* argument) {
      enqueue(job.gpu, job.gpu.kernel(cubins_, launch), launch, argument, job.stream);
    });
  }

  Device device_;
  const CubinSource& cubins_;
};

}  // namespace

std::unique_ptr<DecoderXQAImpl> createPrecompiledImpl(Device device) {
  return std::make_unique<CudaImpl>(device, precompiledCubins());
}

std::unique_ptr<DecoderXQAImpl> createJitImpl(Device device) { return std::make_unique<CudaImpl>(device, jitCubins()); }

void setTuning(const Tuning& tuning) { tuningOverride = tuning; }

}  // namespace xqa::detail

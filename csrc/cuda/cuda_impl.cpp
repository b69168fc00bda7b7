// The one launcher, for precompiled and JIT kernels alike.
#include "cuda/cuda_impl.h"

#include <atomic>
#include <cstdlib>
#include <new>
#include <string_view>
#include <vector>

#include "call/job.h"
#include "cuda/active_toolchain.h"
#include "cuda/cuda_device.h"
#include "cuda/device_indices.h"
#include "cuda/jit_cubins.h"
#include "cuda/precompiled_cubins.h"
#include "xqa/errors.h"

namespace xqa::detail {
namespace {

constexpr int kOldestArch = 80;

Capabilities capabilitiesOf(const char* name) {
  return {
      name,
      Device::Kind::kCUDA,
      {DataType::kFloat16, DataType::kBFloat16},
      /*dimMultiple=*/8,
      /*maxQueryVectors=*/1 << 30,
      /*hasKernelTypes=*/true,
  };
}

thread_local Tuning tuningOverride;

std::optional<XQAKernelType> kernelTypeFromEnvironment() {
  const char* value = std::getenv("XQA_KERNEL");
  const std::string_view name = value != nullptr ? value : "";
  if (name.empty()) return std::nullopt;
  if (name == "ampere") return XQAKernelType::kAMPERE_WARP_SPECIALIZED;
  if (name == "hopper") return XQAKernelType::kHOPPER_WARP_SPECIALIZED;
  throw ArgumentError("XQA_KERNEL must be 'ampere' or 'hopper', not '" + std::string(name) + "'");
}

struct Placement {
  int device;
  std::optional<Stream> stream;  // in place of the caller's
};

// The seam for tests/ptxsim, a stand-in driver that runs kernels on host memory. A real driver lacks the symbol.
Placement placeInSimulator(const Call& call) {
  static const auto adopt =
      driverLibrary().find<int(const MemoryRange*, size_t, int*, Stream*)>("ptxsimAdoptHostMemory");
  if (adopt == nullptr)
    throw UnsupportedError("the tensors are on the CPU, and this implementation needs a CUDA device");

  const std::vector<MemoryRange> ranges = rangesOf(call);
  Placement placement{};
  if (const int result = adopt(ranges.data(), ranges.size(), &placement.device, &placement.stream.emplace())) {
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

int encodeTensorMap(const TensorMapShape& shape, TensorMap& map) {
  static_assert(kMapElementBytes == 2);
  constexpr decltype(shape.box) kElementStrides{1, 1, 1, 1};
  return driver().encodeTensorMap.status(
      &map, cu::MapDataType::kUint16, shape.sizes.size(), shape.data, shape.sizes.data(), shape.strides.data(),
      shape.box.data(), kElementStrides.data(), cu::MapInterleave::kNone,
      shape.swizzleBytes == 64 ? cu::MapSwizzle::k64Bytes : cu::MapSwizzle::k128Bytes, cu::MapL2Promotion::k128Bytes,
      cu::MapFill::kZero);
}

// The driver copies the argument before it returns, into the graph too when the stream is captured.
void enqueue(cu::Function kernel, const Launch& launch, void* argument, Stream stream) {
  constexpr int kFirstDriverToCaptureOverlap = 12030;
  const bool overlaps = launch.spec.arch >= 90 && driver().version >= kFirstDriverToCaptureOverlap;
  cu::LaunchAttribute overlap{cu::LaunchAttributeId::kProgrammaticStreamSerialization, {1}};
  const cu::LaunchConfig config{{launch.grid[0], launch.grid[1], 1}, {launch.threads, 1, 1}, launch.sharedBytes, stream,
                                overlaps ? &overlap : nullptr,       overlaps ? 1U : 0U};
  driver().launchKernel(&config, kernel, &argument, nullptr);
}

// A job's plan on one GPU.
struct GpuPlan {
  CudaDevice* gpu;
  std::optional<Stream> simulatedStream;
  int arch;
  Plan plan;
  std::vector<TensorMap> maps;
  bool driverRefusedMaps = false;
  std::vector<const CudaDevice::Kernel*> kernels;  // for each launch; null until it is loaded

  GpuPlan(const Call& call, CudaDevice& device, int arch, std::optional<Stream> simulatedStream)
      : gpu(&device), simulatedStream(simulatedStream), arch(arch) {
    const std::optional<XQAKernelType> named = call.params.kernelType;
    PlanTarget target{arch, gpu->smCount, gpu->sharedBytesPerSM, named ? named : kernelTypeFromEnvironment(),
                      tuningOverride};
    plan = makePlan(call.problem, target);
    if (const int result = encodeMaps()) {
      target.kernelType = XQAKernelType::kAMPERE_WARP_SPECIALIZED;
      plan = makePlan(call.problem, target);
      plan.note = "not the Hopper kernel: " + describeDriverError("cuTensorMapEncodeTiled", result);
      maps.clear();
      driverRefusedMaps = true;
    }
  }

  int encodeMaps() {
    if (plan.tensorMaps.empty()) return 0;
    const CudaDevice::Scope scope(*gpu);
    for (const TensorMapShape& shape : plan.tensorMaps) {
      if (const int result = encodeTensorMap(shape, maps.emplace_back())) return result;
    }
    return 0;
  }
};

// The attention kernels, or the append kernel if that is all.
std::string kernelNames(const Plan& plan) {
  std::string names;
  for (const Launch& launch : plan.launches) {
    const KernelKind kind = launch.spec.kind;
    if (kind == KernelKind::kMerge || kind == KernelKind::kBlank ||
        (kind == KernelKind::kAppend && plan.launches.size() > 1))
      continue;
    if (kind != KernelKind::kAppend && plan.passes[launch.pass].schedule.firstRequest > 0) continue;  // a later wave
    names.append(names.empty() ? "" : " + ").append(launch.spec.name());
  }
  return names;
}

class CudaImpl final : public DecoderXQAImpl {
 public:
  CudaImpl(const char* name, Device device, const CubinSource& cubins)
      : capabilities_(capabilitiesOf(name)), device_(device), cubins_(cubins) {}

 private:
  const Capabilities& capabilities() const override { return capabilities_; }

  // The driver, the device and the plan say what they lack by UnsupportedError.
  bool plan(Job& job) override try {
    GpuPlan& planned = planOnce(job);
    const Plan& plan = planned.plan;
    if (job.call.params.kernelType == XQAKernelType::kHOPPER_WARP_SPECIALIZED && !plan.note.empty()) {
      return job.refuse("kernel_type='hopper' was asked for, but only the Ampere kernel can serve, " + plan.note);
    }
    planned.kernels.assign(plan.launches.size(), nullptr);
    for (size_t i = 0; i < plan.launches.size(); ++i) {
      const auto* kernel = planned.kernels[i] = planned.gpu->lookUp(cubins_, plan.launches[i]);
      if (kernel != nullptr && kernel->function == nullptr) return job.refuse(kernel->obstacle);
    }
    if (job.isDryRun) job.verdict = {true, kernelNames(plan), plan.note};
    return true;
  } catch (const UnsupportedError& error) {
    return job.refuse(error.what());
  }

  // A plan that the other CUDA implementation made for the same architecture serves this one too.
  GpuPlan& planOnce(Job& job) const {
    auto* made = std::any_cast<GpuPlan>(&job.plan);
    if (made != nullptr && made->arch == cubins_.archFor(made->gpu->arch)) return *made;

    const bool simulated = device_.kind == Device::Kind::kCPU;
    const Placement placement = simulated ? placeInSimulator(job.call) : Placement{device_.index, std::nullopt};
    CudaDevice& gpu = CudaDevice::get(placement.device);
    if (gpu.arch < kOldestArch) {
      throw UnsupportedError(gpu.name + " is sm_" + std::to_string(gpu.arch) +
                             ", and the CUDA kernels need sm_80 (Ampere) or newer");
    }
    return job.plan.emplace<GpuPlan>(job.call, gpu, cubins_.archFor(gpu.arch), placement.stream);
  }

  bool prepare(Job& job) override {
    auto& planned = std::any_cast<GpuPlan&>(job.plan);
    for (size_t i = 0; i < planned.kernels.size(); ++i) {
      const CudaDevice::Kernel*& kernel = planned.kernels[i];
      if (kernel == nullptr) kernel = &planned.gpu->load(cubins_, planned.plan.launches[i]);
      if (kernel->function == nullptr) return job.refuse(kernel->obstacle);
    }
    static std::atomic_flag warned = ATOMIC_FLAG_INIT;
    if (planned.driverRefusedMaps && !warned.test_and_set()) {
      ActiveToolchain::get()->log(true, "xqa runs the Ampere kernel, " + planned.plan.note);
    }
    return true;
  }

  void runWithKVBlockArray(Job& job, Stream callersStream) override {
    const Call& call = job.call;
    const auto& planned = std::any_cast<const GpuPlan&>(job.plan);
    const Stream stream = planned.simulatedStream.value_or(callersStream);
    const CudaDevice::Scope scope(*planned.gpu);
    planned.gpu->reportDroppedTokens();
    if (call.params.check) checkDeviceIndices(call, stream);

    // The simulator's own allocator poisons the scratch and checks every access to it.
    const Workspace workspace(planned.plan.workspaceBytes,
                              planned.simulatedStream ? nullptr : &call.params.allocateWorkspace, stream);
    auto kernel = planned.kernels.begin();
    forEachLaunch(
        call.problem, planned.plan, workspace.data(), planned.maps,
        call.problem.attends ? nullptr : planned.gpu->droppedTokenFlag(),
        [&](const Launch& launch, void* argument) { enqueue((*kernel++)->function, launch, argument, stream); });
  }

  const Capabilities capabilities_;
  Device device_;
  const CubinSource& cubins_;
};

}  // namespace

std::unique_ptr<DecoderXQAImpl> createPrecompiledImpl(Device device) {
  return std::make_unique<CudaImpl>("precompiled", device, precompiledCubins());
}

std::unique_ptr<DecoderXQAImpl> createJitImpl(Device device) {
  return std::make_unique<CudaImpl>("jit", device, jitCubins());
}

std::set<KernelSpec> kernelsFor(const Call& call, int arch) {
  if (const std::string obstacle = obstacleTo(capabilitiesOf("jit"), call); !obstacle.empty()) {
    throw UnsupportedError(obstacle);
  }
  constexpr int kSMs = 132, kSharedBytesPerSM = 228 << 10;  // an H100's; they size the grid, and choose no kernel
  std::set<KernelSpec> specs;
  for (const auto type : {XQAKernelType::kAMPERE_WARP_SPECIALIZED, XQAKernelType::kHOPPER_WARP_SPECIALIZED}) {
    for (const Launch& launch : makePlan(call.problem, {arch, kSMs, kSharedBytesPerSM, type, {}}).launches) {
      specs.insert(launch.spec);
    }
  }
  return specs;
}

void setTuning(const Tuning& tuning) { tuningOverride = tuning; }

}  // namespace xqa::detail

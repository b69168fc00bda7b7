// Loading modules and launching their kernels.
#include <algorithm>
#include <cstdlib>

#include "driver/driver.h"
#include "driver/report.h"

namespace ptxsim {
namespace {

// Machine code runs on later minor versions of its architecture and PTX on all later ones, unless the target ends in
// "a" (that architecture alone) or "f" (its family).
void checkTarget(const Program& program, int built_for, bool is_cubin) {
  const int device = driver().architecture.number;
  const char suffix = program.target.empty() ? '\0' : program.target.back();
  const bool same_family = built_for / 10 == device / 10;
  const bool runs =
      suffix == 'a' ? built_for == device : built_for <= device && (same_family || (!is_cubin && suffix != 'f'));
  if (!runs)
    fail(Result::kNoBinaryForGpu, "code for sm_%d%s does not run on sm_%d", built_for, suffix == 'a' ? "a" : "",
         device);
  // PTX 8.x belongs to CUDA 12, and 9.x to CUDA 13.
  const int cuda_major = program.version / 10 + 4;
  if (cuda_major > driver().version / 1000) {
    fail(is_cubin ? Result::kInvalidImage : Result::kUnsupportedPtxVersion, "code from CUDA %d needs a newer driver",
         cuda_major);
  }
}

std::vector<PlacedVariable> placeVariables(const Program& program, Module& module) {
  std::vector<PlacedVariable> placed;
  for (const Variable& variable : program.variables) {
    if (variable.space != Space::kGlobal && variable.space != Space::kConst) continue;
    Range& range =
        module.variables.emplace_back(std::make_unique<Allocation>(variable.bytes, module.context->device))->range;
    range.writable = variable.space == Space::kGlobal;
    range.of_module = true;
    u8* memory = static_cast<u8*>(std::memset(reinterpret_cast<void*>(range.begin), 0, variable.bytes));
    const size_t element = variable.type.bits / 8;
    if (variable.initial.size() * element > variable.bytes) fail(Result::kInvalidPtx, "too many initialisers");
    for (size_t i = 0; i < variable.initial.size(); ++i) {
      const Operand& item = variable.initial[i];
      if (item.kind == Operand::kName || item.kind >= Operand::kList ||
          (item.kind == Operand::kDouble && element != 8)) {
        fail(Result::kInvalidPtx, "unsupported: the initialiser of %s", std::string(variable.name).c_str());
      }
      std::memcpy(memory + i * element, &item.value, element);
    }
    placed.push_back({variable.name, variable.space, range.begin});
  }
  return placed;
}

std::shared_ptr<Module> loadModule(const void* image) {
  auto module = std::make_shared<Module>();
  module->context = &currentContext();
  const bool is_cubin = Cubin::isCubin(image);
  if (is_cubin) module->cubin = Cubin(image);
  module->ptx = is_cubin ? module->cubin.ptx() : static_cast<const char*>(image);
  if (module->ptx.find(".version") == std::string::npos) {
    fail(Result::kInvalidImage, "the image holds no PTX: a cubin must be built with -lineinfo");
  }
  const Program program = parse(module->ptx);
  if (program.target.substr(0, 3) != "sm_") fail(Result::kInvalidPtx, "the PTX names no target");
  const auto target = static_cast<int>(std::strtol(std::string(program.target.substr(3)).c_str(), nullptr, 10));
  checkTarget(program, is_cubin ? module->cubin.architecture() : target, is_cubin);

  const std::vector<PlacedVariable> placed = placeVariables(program, *module);
  // From sm_90 on, the driver's reserved kilobyte comes first.
  const u32 shared_begin = driver().architecture.number >= 90 ? driver().architecture.reservedShared() : 0;
  for (const Function& function : program.functions) {
    if (!function.is_entry || function.body.empty()) continue;
    Kernel kernel = lower(program, function, placed, shared_begin);
    if (kernel.staticSharedBytes() > kSharedWithoutOptIn) fail(Result::kInvalidPtx, "too much static shared memory");
    const u32 limit = kSharedWithoutOptIn - kernel.staticSharedBytes();
    module->kernels.push_back(
        {module.get(), std::move(kernel), module->cubin.registersPerThread(function.name), limit});
  }
  return module;
}

KernelHandle& kernelOf(KernelHandle* handle) {
  for (const auto& [module, owner] : driver().modules.all()) {
    for (KernelHandle& kernel : module->kernels) {
      if (&kernel != handle) continue;
      if (module->context != &currentContext()) fail(Result::kInvalidHandle, "the function belongs to another context");
      return kernel;
    }
  }
  fail(Result::kInvalidHandle, "there is no such function");
}

std::string describeLine(const KernelHandle& handle, int line) {
  std::string_view text = handle.module->ptx;
  for (int skipped = 1; skipped < line; ++skipped) text.remove_prefix(text.find('\n') + 1);
  text.remove_prefix(std::min(text.find_first_not_of(" \t"), text.size()));
  std::string statement(text.substr(0, std::min<size_t>(text.find('\n'), 120)));
  std::replace(statement.begin(), statement.end(), '\t', ' ');
  const std::string source = handle.module->cubin.sourceLine(handle.kernel.name, line);
  return format("%s%sPTX line %d: %s", source.c_str(), source.empty() ? "" : ", ", line, statement.c_str());
}

u64 registersPerWarp(const KernelHandle& handle) {
  return roundUp(std::max(handle.registers_per_thread, 1U), 8) * kWarpSize;
}

u64 mostThreads(const KernelHandle& handle) {
  // Each quarter of the register file holds whole warps.
  const u64 by_registers = kRegistersPerBlock / 4 / registersPerWarp(handle) * 4 * kWarpSize;
  const u64 declared = volume(handle.kernel.max_threads);
  return std::min({u64{kThreadsPerBlock}, by_registers, declared != 0 ? declared : by_registers});
}

// CUlaunchAttribute and CUlaunchConfig.
struct LaunchAttribute {
  enum Id : u32 { kIgnore = 0, kProgrammaticStreamSerialisation = 6 } id;
  alignas(8) u32 value[16];
};

struct LaunchConfig {
  Dim3 grid, block;
  u32 dynamic_shared_bytes;
  void* stream;
  const LaunchAttribute* attributes;
  u32 attribute_count;
};

void checkShape(const KernelHandle& handle, const LaunchConfig& config) {
  for (int axis = 0; axis < 3; ++axis) {
    require(config.grid[axis] >= 1 && config.grid[axis] <= kLargestGrid[axis],
            "the grid is beyond the device's limits");
    require(config.block[axis] >= 1 && config.block[axis] <= kLargestBlock[axis],
            "the block is beyond the device's limits");
  }
  const Kernel& kernel = handle.kernel;
  const u64 threads = volume(config.block);
  require(threads <= kThreadsPerBlock, "the block is beyond the device's limits");
  require(volume(kernel.max_threads) == 0 || threads <= volume(kernel.max_threads), "the block exceeds .maxntid");
  require(volume(kernel.required_threads) == 0 || config.block == kernel.required_threads, "the block is not .reqntid");
  if (threads > mostThreads(handle)) fail(Result::kLaunchOutOfResources, "the block needs too many registers");
  if (config.dynamic_shared_bytes > handle.dynamic_shared_limit) {
    fail(Result::kInvalidValue,
         "%u bytes of dynamic shared memory exceed the %u that the function has opted in to on this device",
         config.dynamic_shared_bytes, handle.dynamic_shared_limit);
  }
}

bool overlapsPrevious(const LaunchConfig& config) {
  bool overlaps = false;
  for (u32 i = 0; i < config.attribute_count; ++i) {
    const LaunchAttribute& attribute = config.attributes[i];
    if (attribute.id == LaunchAttribute::kIgnore) continue;
    require(attribute.id == LaunchAttribute::kProgrammaticStreamSerialisation,
            "this launch attribute is not simulated");
    overlaps = attribute.value[0] != 0;
  }
  if (overlaps && driver().architecture.number < 90) {
    fail(Result::kNotSupported, "programmatic dependent launch needs compute capability 9.0");
  }
  return overlaps;
}

// A graph's launches take the seed and the report that hold when it is replayed.
void execute(Launch launch, const Handover* previous, Handover& own) {
  std::string report_path;
  {
    const std::lock_guard lock(driver().mutex);
    launch.seed = driver().seed;
    report_path = driver().report_path;
  }
  launch.counts_traffic = !report_path.empty();
  launch.follows_alone = previous != nullptr && previous->stream == own.stream && previous->outlasts_earlier_work;
  const Outcome outcome = run(launch);
  own.outlasts_earlier_work = outcome.outlasts_earlier_work;
  if (launch.counts_traffic) appendReport(report_path, launch, outcome.counts);
}

Task launchKernel(KernelHandle* function, const LaunchConfig& config, void** arguments, void** extra) {
  currentContext();
  const KernelHandle& handle = kernelOf(function);
  const Kernel& kernel = handle.kernel;
  checkShape(handle, config);
  require(extra == nullptr, "passing parameters through `extra` is not simulated");
  require(arguments != nullptr || kernel.parameters.empty(), "the kernel's parameters are missing");

  Launch launch;
  launch.kernel = &kernel;
  launch.grid = config.grid;
  launch.block = config.block;
  launch.dynamic_shared_bytes = config.dynamic_shared_bytes;
  launch.multiprocessors = driver().architecture.multiprocessors;
  launch.l2_bytes = driver().architecture.l2_bytes;
  launch.registers_per_thread = handle.registers_per_thread;
  launch.overlaps_previous = overlapsPrevious(config);
  launch.describe_line = [&handle, module = handle.module->shared_from_this()](int line) {
    return describeLine(handle, line);
  };
  launch.parameters.resize(kernel.parameter_bytes);
  for (size_t i = 0; i < kernel.parameters.size(); ++i) {
    std::memcpy(&launch.parameters[kernel.parameters[i].offset], arguments[i], kernel.parameters[i].bytes);
  }
  std::vector<std::shared_ptr<Allocation>> owners;
  launch.memory = reachableMemory(owners);
  for (const auto& variable : handle.module->variables) launch.memory.push_back(variable->range);

  const auto previous = thisThread().latest_launch, own = std::make_shared<Handover>();
  own->stream = config.stream;
  Task task = enqueue(config.stream, [launch = std::move(launch), owners = std::move(owners), previous, own] {
    execute(launch, previous.get(), *own);
  });
  thisThread().latest_launch = own;
  return task;
}

// CUfunction_attribute.
enum FunctionAttribute { kMaxThreads = 0, kStaticShared = 1, kRegisters = 4, kMaxDynamicShared = 8, kCarveOut = 9 };

}  // namespace

PTXSIM_EXPORT Result cuModuleLoadData(Module** module, const void* image) {
  return entryPoint(__func__, [&] {
    require(image != nullptr, "the image is null");
    checkUnsafeCall();
    *module = driver().modules.add(loadModule(image));
  });
}

PTXSIM_EXPORT Result cuModuleUnload(Module* module) {
  return entryPoint(__func__, [&] {
    currentContext();
    checkUnsafeCall();
    driver().modules.remove(module, "module");
  });
}

PTXSIM_EXPORT Result cuModuleGetFunction(KernelHandle** function, Module* module, const char* name) {
  return entryPoint(__func__, [&] {
    for (KernelHandle& handle : driver().modules.at(module, "module").kernels) {
      if (handle.kernel.name != name) continue;
      *function = &kernelOf(&handle);
      return;
    }
    fail(Result::kNotFound, "the module has no kernel named %s", name);
  });
}

PTXSIM_EXPORT Result cuFuncSetAttribute(KernelHandle* function, int attribute, int value) {
  return entryPoint(__func__, [&] {
    KernelHandle& handle = kernelOf(function);
    if (attribute == kCarveOut) return require(value >= -1 && value <= 100, "the carve-out is a percentage, or -1");
    require(attribute == kMaxDynamicShared, "this function attribute is not simulated");
    const u32 limit = driver().architecture.shared_per_block;
    if (value < 0 || value + handle.kernel.staticSharedBytes() > limit) {
      fail(Result::kInvalidValue, "%d bytes of dynamic and %u of static shared memory exceed the device's %u", value,
           handle.kernel.staticSharedBytes(), limit);
    }
    handle.dynamic_shared_limit = value;
  });
}

PTXSIM_EXPORT Result cuFuncGetAttribute(u32* value, int attribute, KernelHandle* function) {
  return entryPoint(__func__, [&] {
    const KernelHandle& handle = kernelOf(function);
    switch (attribute) {
      case kMaxThreads:
        *value = mostThreads(handle);
        break;
      case kStaticShared:
        *value = handle.kernel.staticSharedBytes();
        break;
      case kRegisters:
        *value = handle.registers_per_thread;
        break;
      case kMaxDynamicShared:
        *value = handle.dynamic_shared_limit;
        break;
      default:
        require(false, "this function attribute is not simulated");
    }
  });
}

PTXSIM_EXPORT Result cuLaunchKernel(KernelHandle* function, u32 grid_x, u32 grid_y, u32 grid_z, u32 block_x,
                                    u32 block_y, u32 block_z, u32 shared_bytes, void* stream, void** arguments,
                                    void** extra) {
  const LaunchConfig config{{grid_x, grid_y, grid_z}, {block_x, block_y, block_z}, shared_bytes, stream, nullptr, 0};
  return entryPoint(__func__, [&] { return launchKernel(function, config, arguments, extra); });
}

PTXSIM_EXPORT Result cuLaunchKernelEx(const void* config, KernelHandle* function, void** arguments, void** extra) {
  return entryPoint(
      __func__, [&] { return launchKernel(function, *static_cast<const LaunchConfig*>(config), arguments, extra); });
}

}  // namespace ptxsim

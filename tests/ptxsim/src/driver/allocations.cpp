// Device memory, copies and tensor maps.
#include <algorithm>

#include "driver/driver.h"
#include "machine/tensor_map.h"

namespace ptxsim {
namespace {

// As the real driver aligns. It is also the least gap between allocations, so that an overrun hits nothing.
constexpr u64 kAllocationAlignment = 256;

Allocation& allocationAt(u64 pointer) {
  const auto found = driver().allocations.find(pointer);
  require(found != driver().allocations.end(), "the pointer is no live allocation");
  return *found->second;
}

using Owners = std::vector<std::shared_ptr<Allocation>>;

Owners checkDeviceRange(u64 pointer, u64 bytes, bool writes) {
  Owners owners;
  GlobalMemory memory(reachableMemory(owners));
  const Range* range = memory.find(pointer, bytes);
  require(bytes == 0 || (range != nullptr && (range->writable || !writes)), "the device range is not accessible");
  return owners;
}

Task copy(void* to, const void* from, u64 bytes, bool to_device, void* stream) {
  Owners owners = checkDeviceRange(reinterpret_cast<u64>(to_device ? to : from), bytes, to_device);
  return enqueue(stream, [=, owners = std::move(owners)] { std::memmove(to, from, bytes); });
}

template <class T>
Task fill(u64 pointer, T value, u64 count, void* stream) {
  require(pointer % sizeof(T) == 0, "the pointer is misaligned");
  return enqueue(stream, [=, owners = checkDeviceRange(pointer, count * sizeof(T), true)] {
    std::fill_n(reinterpret_cast<T*>(pointer), count, value);
  });
}

}  // namespace

Allocation::Allocation(u64 bytes, int device) : device(device) {
  void* memory = ::operator new(bytes + kAllocationAlignment, std::align_val_t{kAllocationAlignment});
  range = {reinterpret_cast<u64>(memory), reinterpret_cast<u64>(memory) + bytes, true};
}

Allocation::~Allocation() {
  ::operator delete(reinterpret_cast<void*>(range.begin), std::align_val_t{kAllocationAlignment});
}

std::vector<Range> reachableMemory(Owners& owners) {
  std::vector<Range> ranges = thisThread().host_memory;
  const int device = currentContext().device;
  for (const auto& [pointer, allocation] : driver().allocations) {
    if (allocation->device != device) continue;
    ranges.push_back(allocation->range);
    owners.push_back(allocation);
  }
  return ranges;
}

PTXSIM_EXPORT Result cuMemAlloc_v2(u64* pointer, size_t bytes) {
  return entryPoint(__func__, [&] {
    require(bytes != 0, "the size must not be 0");
    checkUnsafeCall();
    const auto allocation = std::make_shared<Allocation>(bytes, currentContext().device);
    *pointer = allocation->range.begin;
    driver().allocations[*pointer] = allocation;
    poison(reinterpret_cast<void*>(*pointer), bytes);
  });
}

// A device's memory is the host's here, so page-locked memory that the current device maps is the same thing.
PTXSIM_EXPORT Result cuMemHostAlloc(void** pointer, size_t bytes, unsigned flags) {
  constexpr unsigned kMappedOnDevice = 2;
  if (flags != kMappedOnDevice) return entryPoint(__func__, [] { require(false, "only DEVICEMAP is modelled"); });
  return cuMemAlloc_v2(reinterpret_cast<u64*>(pointer), bytes);
}

PTXSIM_EXPORT Result cuMemFree_v2(u64 pointer) {
  return entryPoint(__func__, [&] {
    currentContext();
    checkUnsafeCall();
    if (pointer != 0) driver().allocations.erase(allocationAt(pointer).range.begin);
  });
}

// In a graph, the memory keeps its address and is poisoned afresh at every replay.
PTXSIM_EXPORT Result cuMemAllocAsync(u64* pointer, size_t bytes, void* handle) {
  return entryPoint(__func__, [&]() -> Task {
    const Stream* stream = streamOf(handle);
    *pointer = 0;
    if (bytes == 0) return {};
    const auto allocation = std::make_shared<Allocation>(bytes, currentContext().device);
    allocation->of_graph = stream != nullptr && stream->capture;
    Task task = enqueue(handle, [=] { poison(reinterpret_cast<void*>(allocation->range.begin), bytes); });
    *pointer = allocation->range.begin;
    driver().allocations[*pointer] = allocation;
    return task;
  });
}

PTXSIM_EXPORT Result cuMemFreeAsync(u64 pointer, void* handle) {
  return entryPoint(__func__, [&] {
    const Stream* stream = streamOf(handle);
    if (pointer == 0) return;
    require(allocationAt(pointer).of_graph || stream == nullptr || !stream->capture,
            "a capture can free only what a capture has allocated");
    enqueue(handle, [] {});
    driver().allocations.erase(allocationAt(pointer).range.begin);
  });
}

PTXSIM_EXPORT Result cuMemcpyHtoDAsync_v2(void* device, const void* host, size_t bytes, void* stream) {
  return entryPoint(__func__, [&] { return copy(device, host, bytes, true, stream); });
}

PTXSIM_EXPORT Result cuMemcpyDtoHAsync_v2(void* host, const void* device, size_t bytes, void* stream) {
  return entryPoint(__func__, [&] { return copy(host, device, bytes, false, stream); });
}

PTXSIM_EXPORT Result cuMemcpyHtoD_v2(void* device, const void* host, size_t bytes) {
  return entryPoint(__func__, [&] { return copy(device, host, bytes, true, nullptr); });
}

PTXSIM_EXPORT Result cuMemcpyDtoH_v2(void* host, const void* device, size_t bytes) {
  return entryPoint(__func__, [&] { return copy(host, device, bytes, false, nullptr); });
}

PTXSIM_EXPORT Result cuMemsetD8Async(u64 pointer, u8 value, size_t count, void* stream) {
  return entryPoint(__func__, [&] { return fill(pointer, value, count, stream); });
}

PTXSIM_EXPORT Result cuMemsetD32Async(u64 pointer, u32 value, size_t count, void* stream) {
  return entryPoint(__func__, [&] { return fill(pointer, value, count, stream); });
}

PTXSIM_EXPORT Result cuTensorMapEncodeTiled(void* encoded, u32 type, u32 rank, void* base, const u64* sizes,
                                            const u64* strides, const u32* box, const u32* steps, u32 interleave,
                                            u32 swizzle_mode, u32 l2_promotion, u32 fill_mode) {
  return entryPoint(__func__, [&] {
    // By CUtensorMapDataType. Those from kFirstFloat on are floating-point.
    constexpr std::array<u8, 10> kElementBytes = {1, 2, 4, 4, 8, 8, 2, 4, 8, 2};
    constexpr u32 kFirstFloat = 6;
    currentContext();
    if (driver().architecture.number < 90) fail(Result::kNotSupported, "tensor maps need compute capability 9.0");
    require(!driver().refuses_tensor_maps, "the simulator was told to refuse every tensor map");
    require(reinterpret_cast<u64>(encoded) % TensorMap::kAlignment == 0, "the tensor map must be 64-byte aligned");
    require(type < kElementBytes.size(), "this data type is not simulated");
    require(interleave == 0 && swizzle_mode <= 3, "this interleave or swizzle is not simulated");
    require(l2_promotion <= 3 && fill_mode <= 1, "unknown L2 promotion or fill mode");
    require(fill_mode == 0 || type >= kFirstFloat, "only floating-point types can be filled with NaN");
    require(rank >= 1 && rank <= TensorMap::kMaxRank, "the rank must be 1 to 5");

    TensorMap map;
    map.base = reinterpret_cast<u64>(base);
    map.rank = rank;
    map.swizzle_bytes = 16 << swizzle_mode;
    map.fill_with_nan = fill_mode == 1;
    require(map.base != 0 && map.base % 16 == 0, "the global address must be 16-byte aligned");
    for (u32 axis = 0; axis < rank; ++axis) {
      require(sizes[axis] >= 1 && sizes[axis] <= u64{1} << 32, "each size must be 1 to 2^32");
      require(box[axis] >= 1 && box[axis] <= 256, "each box size must be 1 to 256");
      require(steps[axis] >= 1 && steps[axis] <= 8, "each element stride must be 1 to 8");
      map.sizes[axis] = sizes[axis];
      map.strides[axis] = axis == 0 ? kElementBytes[type] : strides[axis - 1];
      map.box[axis] = box[axis];
      map.steps[axis] = steps[axis];
      require(axis == 0 || (map.strides[axis] % 16 == 0 && map.strides[axis] < u64{1} << 40),
              "each stride must be a multiple of 16 and below 2^40");
    }
    const u64 row_bytes = box[0] * map.strides[0];
    require(row_bytes % 16 == 0, "the box's inner size must be a multiple of 16 bytes");
    require(swizzle_mode == 0 || row_bytes <= map.swizzle_bytes, "the box's inner size must not exceed the swizzle");
    std::memset(encoded, 0, TensorMap::kBytes);
    std::memcpy(encoded, &map, sizeof map);
  });
}

}  // namespace ptxsim

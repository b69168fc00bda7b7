// The stand-in driver's state. Handles are plain pointers to the objects here.
#pragma once

#include <atomic>
#include <map>
#include <mutex>
#include <thread>

#include "driver/cubin.h"
#include "machine/launch.h"

// What the library exports. Everything else is hidden.
#define PTXSIM_EXPORT extern "C" __attribute__((visibility("default")))

namespace ptxsim {

struct Architecture {
  int number;  // 90 for sm_90.
  const char* product;
  u32 multiprocessors;
  u32 shared_per_block;  // With the opt-in.
  u32 shared_per_multiprocessor;
  u32 threads_per_multiprocessor;
  u32 blocks_per_multiprocessor;
  u32 l2_bytes;

  u32 reservedShared() const { return shared_per_multiprocessor - shared_per_block; }
};

constexpr u32 kSharedWithoutOptIn = 48 * 1024;
constexpr u32 kRegistersPerBlock = 64 * 1024;
constexpr u32 kThreadsPerBlock = 1024;
constexpr Dim3 kLargestBlock = {1024, 1024, 64}, kLargestGrid = {0x7FFFFFFF, 65535, 65535};

// Only primary contexts exist, one for each device.
struct Context {
  int device = 0;
  int references = 0;
};

// Device memory. It is unmapped when the last launch or graph that can reach it has gone.
struct Allocation {
  Allocation(u64 bytes, int device);
  Allocation(const Allocation&) = delete;
  ~Allocation();

  Range range;
  int device;
  bool of_graph = false;
};

struct Module;

struct KernelHandle {
  Module* module;
  Kernel kernel;
  u32 registers_per_thread;
  u32 dynamic_shared_limit;
};

struct Module : std::enable_shared_from_this<Module> {
  Context* context = nullptr;
  Cubin cubin;
  std::string ptx;
  std::vector<KernelHandle> kernels;
  std::vector<std::unique_ptr<Allocation>> variables;
};

// A piece of stream work: run at once, or kept in a graph. It is called with the driver unlocked.
using Task = std::function<void()>;

struct Graph {
  std::vector<Task> tasks;
};

enum class CaptureMode : int { kGlobal, kThreadLocal, kRelaxed };

struct Stream {
  Context* context = nullptr;
  bool blocking = true;  // Synchronises with the legacy stream.

  std::shared_ptr<Graph> capture;
  CaptureMode capture_mode = CaptureMode::kGlobal;
  std::thread::id capturing_thread;
  bool capture_invalidated = false;
};

// Objects that the caller holds handles to. A stale or foreign handle is an error, not a crash.
template <class T>
class Handles {
 public:
  T* add(std::shared_ptr<T> object) {
    T* handle = object.get();
    objects_[handle] = std::move(object);
    return handle;
  }

  T& at(T* handle, const char* kind) const {
    if (objects_.count(handle) == 0) fail(Result::kInvalidHandle, "there is no such %s", kind);
    return *handle;
  }

  void remove(T* handle, const char* kind) { objects_.erase(&at(handle, kind)); }
  const std::map<T*, std::shared_ptr<T>>& all() const { return objects_; }

 private:
  std::map<T*, std::shared_ptr<T>> objects_;
};

struct Driver {
  Driver();

  std::mutex mutex;
  bool initialised = false;
  Architecture architecture;
  int version;
  u64 seed;
  std::string report_path;
  bool refuses_tensor_maps;
  std::vector<Context> contexts;
  Handles<Module> modules;
  Handles<Stream> streams;
  Handles<Graph> graphs, executable_graphs;
  std::map<u64, std::shared_ptr<Allocation>> allocations;
};

// What a launch leaves for the next one on its stream, once it has run.
struct Handover {
  void* stream = nullptr;
  std::atomic<bool> outlasts_earlier_work = false;
};

struct ThreadState {
  std::vector<Context*> context_stack;
  CaptureMode capture_mode = CaptureMode::kGlobal;
  std::vector<Range> host_memory;
  int device = 0;
  void* stream = nullptr;
  std::shared_ptr<Handover> latest_launch;  // Null after other work, or a change of `host_memory`.
  Error last_error;
};

Driver& driver();
ThreadState& thisThread();
Context& contextOfDevice(int device);
Context& currentContext();

inline void require(bool holds, const char* rule) {
  if (!holds) fail(Result::kInvalidValue, "%s", rule);
}

// Null for the default streams. Any other must belong to the current context.
Stream* streamOf(void* handle);

// Returns the task if it is to run now, or nothing if a capture has taken it.
Task enqueue(void* stream, Task task);

// Fails, and invalidates the capture, if one forbids calls that a graph could not replay.
void checkUnsafeCall();
void checkNotCapturing(Stream* stream);

// This thread's host ranges and the current device's allocations, which `owners` keeps alive.
std::vector<Range> reachableMemory(std::vector<std::shared_ptr<Allocation>>& owners);

Result recordError(const char* call, Error error);

// Runs an entry point's body under the driver's lock, and then, unlocked, the Task that it may return.
template <class Body>
Result entryPoint(const char* call, const Body& body, bool needs_init = true) {
  try {
    std::unique_lock lock(driver().mutex);
    if (needs_init && !driver().initialised) fail(Result::kNotInitialized, "cuInit has not been called");
    if constexpr (std::is_void_v<decltype(body())>) {
      body();
    } else if (const Task task = body()) {
      lock.unlock();
      task();
    }
    return Result::kSuccess;
  } catch (Error& error) {
    return recordError(call, std::move(error));
  } catch (const std::bad_alloc&) {
    return recordError(call, Error{Result::kOutOfMemory, "out of memory"});
  }
}

}  // namespace ptxsim

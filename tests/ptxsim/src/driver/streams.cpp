// Streams, stream capture and graphs. Work runs when it is enqueued, so there is never anything to wait for.
#include "driver/driver.h"

namespace ptxsim {
namespace {

constexpr u64 kLegacyStream = 1, kPerThreadStream = 2;

// The stream whose capture forbids using the legacy stream, if there is one.
Stream* blockingCapture(void* handle) {
  if (reinterpret_cast<u64>(handle) > kLegacyStream) return nullptr;
  for (const auto& [stream, owner] : driver().streams.all()) {
    if (stream->capture && stream->blocking && stream->context == &currentContext()) return stream;
  }
  return nullptr;
}

void checkLegacyUse(void* handle) {
  if (Stream* stream = blockingCapture(handle)) {
    stream->capture_invalidated = true;
    fail(Result::kCaptureImplicit, "the legacy stream is used while a blocking stream is being captured");
  }
}

}  // namespace

Stream* streamOf(void* handle) {
  const Context& context = currentContext();
  if (reinterpret_cast<u64>(handle) <= kPerThreadStream) return nullptr;
  Stream& stream = driver().streams.at(static_cast<Stream*>(handle), "stream");
  if (stream.context != &context) fail(Result::kInvalidHandle, "the stream belongs to another context");
  return &stream;
}

Task enqueue(void* handle, Task task) {
  thisThread().latest_launch.reset();
  checkLegacyUse(handle);
  Stream* stream = streamOf(handle);
  if (stream == nullptr || !stream->capture) return task;
  if (stream->capture_invalidated) fail(Result::kCaptureInvalidated, "an earlier error has invalidated the capture");
  stream->capture->tasks.push_back(std::move(task));
  return {};
}

void checkNotCapturing(Stream* stream) {
  if (stream == nullptr || !stream->capture) return;
  stream->capture_invalidated = true;
  fail(Result::kCaptureUnsupported, "this call is not permitted during stream capture");
}

void checkUnsafeCall() {
  const CaptureMode mode = thisThread().capture_mode;
  for (const auto& [stream, owner] : driver().streams.all()) {
    const bool forbidden = stream->capturing_thread == std::this_thread::get_id()
                               ? mode != CaptureMode::kRelaxed && stream->capture_mode != CaptureMode::kRelaxed
                               : mode == CaptureMode::kGlobal && stream->capture_mode == CaptureMode::kGlobal;
    if (forbidden) checkNotCapturing(stream);
  }
}

PTXSIM_EXPORT Result cuStreamCreate(Stream** handle, unsigned flags) {
  return entryPoint(__func__, [&] {
    require(flags <= 1, "unknown stream flags");
    const auto stream = std::make_shared<Stream>();
    stream->context = &currentContext();
    stream->blocking = flags == 0;
    *handle = driver().streams.add(stream);
  });
}

PTXSIM_EXPORT Result cuStreamDestroy_v2(Stream* stream) {
  return entryPoint(__func__, [&] { driver().streams.remove(stream, "stream"); });
}

PTXSIM_EXPORT Result cuStreamSynchronize(void* stream) {
  return entryPoint(__func__, [&] {
    checkLegacyUse(stream);
    checkNotCapturing(streamOf(stream));
    checkUnsafeCall();
  });
}

PTXSIM_EXPORT Result cuCtxSynchronize() {
  return entryPoint(__func__, [&] {
    const Context& context = currentContext();
    for (const auto& [stream, owner] : driver().streams.all()) {
      if (stream->context == &context) checkNotCapturing(stream);
    }
  });
}

PTXSIM_EXPORT Result cuStreamIsCapturing(void* handle, int* status) {
  return entryPoint(__func__, [&] {
    if (blockingCapture(handle) != nullptr) fail(Result::kCaptureImplicit, "a blocking stream is being captured");
    const Stream* stream = streamOf(handle);
    *status = stream == nullptr || !stream->capture ? 0 : stream->capture_invalidated ? 2 : 1;
  });
}

PTXSIM_EXPORT Result cuThreadExchangeStreamCaptureMode(CaptureMode* mode) {
  return entryPoint(__func__, [&] {
    require(*mode >= CaptureMode::kGlobal && *mode <= CaptureMode::kRelaxed, "unknown capture mode");
    std::swap(*mode, thisThread().capture_mode);
  });
}

PTXSIM_EXPORT Result cuStreamBeginCapture_v2(void* handle, CaptureMode mode) {
  return entryPoint(__func__, [&] {
    Stream* stream = streamOf(handle);
    if (stream == nullptr) fail(Result::kCaptureUnsupported, "a default stream cannot be captured");
    if (stream->capture) fail(Result::kIllegalState, "the stream is already being captured");
    stream->capture = std::make_shared<Graph>();
    stream->capture_mode = mode;
    stream->capturing_thread = std::this_thread::get_id();
    stream->capture_invalidated = false;
  });
}

PTXSIM_EXPORT Result cuStreamEndCapture(void* handle, Graph** graph) {
  return entryPoint(__func__, [&] {
    *graph = nullptr;
    Stream* stream = streamOf(handle);
    if (stream == nullptr || !stream->capture) fail(Result::kIllegalState, "the stream is not being captured");
    if (stream->capture_mode != CaptureMode::kRelaxed && stream->capturing_thread != std::this_thread::get_id()) {
      fail(Result::kCaptureWrongThread, "the capture was begun on another thread");
    }
    std::shared_ptr<Graph> captured = std::move(stream->capture);
    if (stream->capture_invalidated) fail(Result::kCaptureInvalidated, "an earlier error has invalidated the capture");
    *graph = driver().graphs.add(std::move(captured));
  });
}

PTXSIM_EXPORT Result cuGraphInstantiateWithFlags(Graph** executable, Graph* graph, u64 flags) {
  return entryPoint(__func__, [&] {
    require(flags == 0, "instantiation flags are not simulated");
    *executable = driver().executable_graphs.add(std::make_shared<Graph>(driver().graphs.at(graph, "graph")));
  });
}

PTXSIM_EXPORT Result cuGraphLaunch(Graph* executable, void* stream) {
  return entryPoint(__func__, [&] {
    checkNotCapturing(streamOf(stream));
    return enqueue(stream, [tasks = driver().executable_graphs.at(executable, "executable graph").tasks] {
      for (const Task& task : tasks) task();
    });
  });
}

PTXSIM_EXPORT Result cuGraphDestroy(Graph* graph) {
  return entryPoint(__func__, [&] { driver().graphs.remove(graph, "graph"); });
}

PTXSIM_EXPORT Result cuGraphExecDestroy(Graph* executable) {
  return entryPoint(__func__, [&] { driver().executable_graphs.remove(executable, "executable graph"); });
}

}  // namespace ptxsim

#pragma once

#include <memory>
#include <string>
#include <vector>

#include "xqa/kv_cache.h"
#include "xqa/params.h"

namespace xqa {

class DecoderXQARunner;

namespace detail {
struct Job;
}

// Whether an implementation can serve a call.
struct Verdict {
  bool usable = false;
  std::string kernel;  // what it would attend with; " + " joins several
  std::string reason;  // why it cannot serve, or why it passed over another kernel

  explicit operator bool() const { return usable; }
};

// What an implementation serves. A call outside this is refused before the implementation sees it.
struct Capabilities {
  const char* name;  // as Python's `impl` spells it
  Device::Kind device;
  std::vector<DataType> queryTypes;
  int dimMultiple;  // of the head dims
  int64_t maxQueryVectors;
  bool hasKernelTypes;  // whether XQAParams::kernelType can take effect
};

// One way to run decode attention. Every method is thread-safe and throws ArgumentError for a wrong call.
class DecoderXQAImpl {
 public:
  enum class ImplType { kPrecompiled, kJIT, kCPU };

  // The runner must outlive the result.
  static std::unique_ptr<DecoderXQAImpl> create(DecoderXQARunner& runner, ImplType type);

  virtual ~DecoderXQAImpl() = default;

  virtual const Capabilities& capabilities() const = 0;

  // Compiles and launches nothing.
  Verdict shouldUse(const XQAParams& params, const AnyKVCache& kv);

  // Loads or compiles now what `run` would on first use. Both throw UnsupportedError where `shouldUse` says no.
  void prepare(const XQAParams& params, const AnyKVCache& kv);

  template <typename KVCacheBuffer>
  void run(const XQAParams& params, const KVCacheBuffer& kv, Stream stream = nullptr) {
    runAlone(params, kv, stream);
  }

  // The same steps, to be taken in this order on a job, which is validated once and carries its plan between them.
  // The first two write nothing, and refuse by returning false, with the reason in the job.
  bool shouldUse(detail::Job& job);
  virtual bool prepare(detail::Job& job) = 0;
  void run(detail::Job& job, Stream stream);

 protected:
  // `shouldUse`, for a job that is within the capabilities.
  virtual bool plan(detail::Job& job) = 0;
  virtual void runWithKVBlockArray(detail::Job& job, Stream stream) = 0;
  // A linear buffer is a block array with one block for each request.
  virtual void runWithKVLinearBuffer(detail::Job& job, Stream stream) { runWithKVBlockArray(job, stream); }

 private:
  void runAlone(const XQAParams& params, const AnyKVCache& kv, Stream stream);
};

}  // namespace xqa

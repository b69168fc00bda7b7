#pragma once

#include <memory>
#include <string>
#include <type_traits>

#include "xqa/kv_cache.h"
#include "xqa/params.h"

namespace xqa {

class DecoderXQARunner;

namespace detail {
struct Call;
}

// Whether an implementation can serve a call.
struct Verdict {
  bool usable = false;
  std::string kernel;  // the one that it would run
  std::string reason;  // why it cannot serve, or why it passed over another kernel

  explicit operator bool() const { return usable; }
};

// One way to run decode attention. Every method is thread-safe and throws ArgumentError for a wrong call.
class DecoderXQAImpl {
 public:
  enum class ImplType { kPrecompiled, kJIT, kCPU };

  // The runner must outlive the result.
  static std::unique_ptr<DecoderXQAImpl> create(DecoderXQARunner& runner, ImplType type);

  virtual ~DecoderXQAImpl() = default;

  // Compiles and launches nothing.
  Verdict shouldUse(const XQAParams& params, const KVLinearBuffer& kv);
  Verdict shouldUse(const XQAParams& params, const KVBlockArray& kv);

  // Loads or compiles now what `run` would on first use.
  void prepare(const XQAParams& params, const KVLinearBuffer& kv);
  void prepare(const XQAParams& params, const KVBlockArray& kv);

  template <typename KVCacheBuffer>
  void run(const XQAParams& params, const KVCacheBuffer& kv, Stream stream = nullptr) {
    if constexpr (std::is_same_v<KVCacheBuffer, KVLinearBuffer>) {
      runWithKVLinearBuffer(params, kv, stream);
    } else {
      runWithKVBlockArray(params, kv, stream);
    }
  }

 protected:
  virtual void runWithKVLinearBuffer(const XQAParams& params, const KVLinearBuffer& kv, Stream stream);
  virtual void runWithKVBlockArray(const XQAParams& params, const KVBlockArray& kv, Stream stream);

 private:
  friend class DecoderXQARunner;

  // Both caches reduce to one validated Call, so an implementation needs only these.
  virtual Verdict judge(const detail::Call& call) = 0;
  // These two throw UnsupportedError, before any write, where `judge` says no.
  virtual void load(const detail::Call& call) = 0;
  virtual void execute(const detail::Call& call, Stream stream) = 0;
};

}  // namespace xqa

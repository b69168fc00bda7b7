#pragma once

#include <array>
#include <memory>
#include <optional>

#include "xqa/decoder_xqa_impl.h"
#include "xqa/errors.h"

namespace xqa {

// The implementations for one device, and the choice between them. Thread-safe; making one calls no driver.
class DecoderXQARunner {
 public:
  using ImplType = DecoderXQAImpl::ImplType;
  using Verdicts = std::array<Verdict, 3>;

  explicit DecoderXQARunner(Device device = {});
  DecoderXQARunner(const DecoderXQARunner&) = delete;
  DecoderXQARunner& operator=(const DecoderXQARunner&) = delete;

  Device device() const { return device_; }
  DecoderXQAImpl& impl(ImplType type) { return *impls_.at(static_cast<size_t>(type)); }

  // Runs on the first of the device's implementations that can serve, and returns which that was.
  // If none can, throws UnsupportedError with each one's reason.
  ImplType run(const XQAParams& params, const AnyKVCache& kv, Stream stream = nullptr);

  // What `run` would decide, by ImplType: at most one is usable. Compiles and launches nothing.
  Verdicts explain(const XQAParams& params, const AnyKVCache& kv);

 private:
  std::optional<ImplType> choose(detail::Job& job, Verdicts& verdicts);

  Device device_;
  std::array<std::unique_ptr<DecoderXQAImpl>, 3> impls_;
};

}  // namespace xqa

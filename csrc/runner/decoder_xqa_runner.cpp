#include "xqa/decoder_xqa_runner.h"

#include <string>
#include <utility>

#include "call/job.h"

namespace xqa {

using detail::Job;

DecoderXQARunner::DecoderXQARunner(Device device) : device_(device) {
  for (size_t i = 0; i < impls_.size(); ++i) impls_[i] = DecoderXQAImpl::create(*this, static_cast<ImplType>(i));
}

// Asks the device's implementations in turn. Those that are not asked keep an empty verdict.
std::optional<DecoderXQARunner::ImplType> DecoderXQARunner::choose(Job& job, Verdicts& verdicts) {
  for (size_t i = 0; i < impls_.size(); ++i) {
    DecoderXQAImpl& candidate = *impls_[i];
    if (candidate.capabilities().device != device_.kind) continue;
    const bool serves = candidate.shouldUse(job) && (job.isDryRun || candidate.prepare(job));
    if (!serves || job.isDryRun) verdicts[i] = std::exchange(job.verdict, {});
    if (serves) return static_cast<ImplType>(i);
  }
  return std::nullopt;
}

DecoderXQARunner::ImplType DecoderXQARunner::run(const XQAParams& params, const AnyKVCache& kv, Stream stream) {
  Job job(params, kv);
  Verdicts verdicts;
  if (const auto chosen = choose(job, verdicts)) {
    impl(*chosen).run(job, stream);
    return *chosen;
  }
  std::string reasons;
  for (size_t i = 0; i < impls_.size(); ++i) {
    if (verdicts[i].reason.empty()) continue;
    reasons.append(reasons.empty() ? "" : "; ")
        .append(impls_[i]->capabilities().name)
        .append(": " + verdicts[i].reason);
  }
  throw UnsupportedError(reasons);
}

DecoderXQARunner::Verdicts DecoderXQARunner::explain(const XQAParams& params, const AnyKVCache& kv) {
  Job job(params, kv, true);
  Verdicts verdicts;
  const auto chosen = choose(job, verdicts);
  for (size_t i = 0; i < impls_.size(); ++i) {
    if (impls_[i]->capabilities().device != device_.kind) {
      verdicts[i].reason =
          device_.kind == Device::Kind::kCPU ? "the tensors are on the CPU" : "the tensors are on a GPU";
    } else if (chosen && static_cast<ImplType>(i) > *chosen) {
      verdicts[i].reason = std::string(impl(*chosen).capabilities().name) + " comes first";
    }
  }
  return verdicts;
}

}  // namespace xqa

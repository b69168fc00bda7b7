#include "xqa/decoder_xqa_impl.h"

#include "call/job.h"
#include "xqa/errors.h"

namespace xqa {
namespace {

using detail::Job;

Job& prepared(DecoderXQAImpl& impl, Job&& job) {
  if (!impl.shouldUse(job) || !impl.prepare(job)) throw UnsupportedError(job.verdict.reason);
  return job;
}

}  // namespace

bool DecoderXQAImpl::shouldUse(Job& job) {
  const std::string obstacle = obstacleTo(capabilities(), job.call);
  return obstacle.empty() ? plan(job) : job.refuse(obstacle);
}

void DecoderXQAImpl::run(Job& job, Stream stream) {
  const bool paged = job.call.problem.cache.addressing == detail::Addressing::kPaged;
  paged ? runWithKVBlockArray(job, stream) : runWithKVLinearBuffer(job, stream);
}

Verdict DecoderXQAImpl::shouldUse(const XQAParams& params, const AnyKVCache& kv) {
  Job job(params, kv, true);
  shouldUse(job);
  return job.verdict;
}

void DecoderXQAImpl::prepare(const XQAParams& params, const AnyKVCache& kv) { prepared(*this, {params, kv}); }

void DecoderXQAImpl::runAlone(const XQAParams& params, const AnyKVCache& kv, Stream stream) {
  run(prepared(*this, {params, kv}), stream);
}

}  // namespace xqa

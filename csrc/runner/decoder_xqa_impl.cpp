#include "xqa/decoder_xqa_impl.h"

#include "call/job.h"
#include "xqa/errors.h"

namespace xqa {
namespace {

using detail::Job;

Verdict ask(DecoderXQAImpl& impl, Job&& job) {
  impl.shouldUse(job);
  return job.verdict;
}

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

Verdict DecoderXQAImpl::shouldUse(const XQAParams& params, const KVLinearBuffer& kv) {
  return ask(*this, {params, kv, true});
}

Verdict DecoderXQAImpl::shouldUse(const XQAParams& params, const KVBlockArray& kv) {
  return ask(*this, {params, kv, true});
}

void DecoderXQAImpl::prepare(const XQAParams& params, const KVLinearBuffer& kv) { prepared(*this, {params, kv}); }

void DecoderXQAImpl::prepare(const XQAParams& params, const KVBlockArray& kv) { prepared(*this, {params, kv}); }

void DecoderXQAImpl::runAlone(const XQAParams& params, const KVLinearBuffer& kv, Stream stream) {
  run(prepared(*this, {params, kv}), stream);
}

void DecoderXQAImpl::runAlone(const XQAParams& params, const KVBlockArray& kv, Stream stream) {
  run(prepared(*this, {params, kv}), stream);
}

}  // namespace xqa

#include "xqa/decoder_xqa_impl.h"

#include "call/job.h"
#include "xqa/errors.h"

namespace xqa {
namespace {

using detail::describe, detail::Job;

Verdict ask(DecoderXQAImpl& impl, Job job) { return impl.shouldUse(job); }

Job prepared(DecoderXQAImpl& impl, Job job) {
  Verdict verdict = impl.shouldUse(job);
  if (verdict) verdict = impl.prepare(job);
  if (!verdict) throw UnsupportedError(verdict.reason);
  return job;
}

}  // namespace

Verdict DecoderXQAImpl::shouldUse(Job& job) {
  std::string obstacle = obstacleTo(capabilities(), job.call);
  return obstacle.empty() ? plan(job) : Verdict{false, "", std::move(obstacle)};
}

void DecoderXQAImpl::run(Job& job, Stream stream) {
  const bool paged = job.call.problem.cache.addressing == detail::Addressing::kPaged;
  paged ? runWithKVBlockArray(job, stream) : runWithKVLinearBuffer(job, stream);
}

Verdict DecoderXQAImpl::shouldUse(const XQAParams& params, const KVLinearBuffer& kv) {
  return ask(*this, {describe(params, kv), true});
}

Verdict DecoderXQAImpl::shouldUse(const XQAParams& params, const KVBlockArray& kv) {
  return ask(*this, {describe(params, kv), true});
}

void DecoderXQAImpl::prepare(const XQAParams& params, const KVLinearBuffer& kv) {
  prepared(*this, {describe(params, kv)});
}

void DecoderXQAImpl::prepare(const XQAParams& params, const KVBlockArray& kv) {
  prepared(*this, {describe(params, kv)});
}

void DecoderXQAImpl::runAlone(const XQAParams& params, const KVLinearBuffer& kv, Stream stream) {
  Job job = prepared(*this, {describe(params, kv)});
  run(job, stream);
}

void DecoderXQAImpl::runAlone(const XQAParams& params, const KVBlockArray& kv, Stream stream) {
  Job job = prepared(*this, {describe(params, kv)});
  run(job, stream);
}

}  // namespace xqa

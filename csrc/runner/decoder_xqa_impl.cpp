#include "xqa/decoder_xqa_impl.h"

#include "cpu/cpu_impl.h"
#include "cuda/cuda_impl.h"
#include "runner/call.h"
#include "xqa/decoder_xqa_runner.h"

namespace xqa {

using detail::describe;

std::unique_ptr<DecoderXQAImpl> DecoderXQAImpl::create(DecoderXQARunner& runner, ImplType type) {
  switch (type) {
    case ImplType::kPrecompiled:
      return detail::createPrecompiledImpl(runner.device());
    case ImplType::kJIT:
      return detail::createJitImpl(runner.device());
    case ImplType::kCPU:
      return detail::createCpuImpl(runner.device());
  }
  throw ArgumentError("impl must be kPrecompiled, kJIT or kCPU");
}

Verdict DecoderXQAImpl::shouldUse(const XQAParams& params, const KVLinearBuffer& kv) {
  return judge(describe(params, kv));
}

Verdict DecoderXQAImpl::shouldUse(const XQAParams& params, const KVBlockArray& kv) {
  return judge(describe(params, kv));
}

void DecoderXQAImpl::prepare(const XQAParams& params, const KVLinearBuffer& kv) { load(describe(params, kv)); }

void DecoderXQAImpl::prepare(const XQAParams& params, const KVBlockArray& kv) { load(describe(params, kv)); }

void DecoderXQAImpl::runWithKVLinearBuffer(const XQAParams& params, const KVLinearBuffer& kv, Stream stream) {
  execute(describe(params, kv), stream);
}

void DecoderXQAImpl::runWithKVBlockArray(const XQAParams& params, const KVBlockArray& kv, Stream stream) {
  execute(describe(params, kv), stream);
}

}  // namespace xqa

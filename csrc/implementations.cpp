// The one place that knows every implementation. The runner sees only DecoderXQAImpl.
#include "cpu/cpu_impl.h"
#include "cuda/cuda_impl.h"
#include "xqa/decoder_xqa_runner.h"

namespace xqa {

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

}  // namespace xqa

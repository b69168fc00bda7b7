#include "xqa/decoder_xqa_runner.h"

#include <string>

#include "runner/call.h"

namespace xqa {

DecoderXQARunner::DecoderXQARunner(Device device) : device_(device) {
  for (const ImplType type : {ImplType::kPrecompiled, ImplType::kJIT, ImplType::kCPU}) {
    impls_.at(static_cast<size_t>(type)) = DecoderXQAImpl::create(*this, type);
  }
}

DecoderXQARunner::ImplType DecoderXQARunner::run(const XQAParams& params, const KVLinearBuffer& kv, Stream stream) {
  return dispatch(detail::describe(params, kv), stream);
}

DecoderXQARunner::ImplType DecoderXQARunner::run(const XQAParams& params, const KVBlockArray& kv, Stream stream) {
  return dispatch(detail::describe(params, kv), stream);
}

DecoderXQARunner::ImplType DecoderXQARunner::dispatch(const detail::Call& call, Stream stream) {
  if (device_.kind == Device::Kind::kCPU) {
    impl(ImplType::kCPU).execute(call, stream);
    return ImplType::kCPU;
  }

  // Asking first plans a served call twice, and not asking costs a refused one an exception.
  // A model's calls are alike, so the previous one tells which is cheaper.
  thread_local bool expectsRefusal = false;
  Verdict precompiled{true, {}, {}};
  if (expectsRefusal) precompiled = impl(ImplType::kPrecompiled).judge(call);
  if (precompiled) {
    try {
      impl(ImplType::kPrecompiled).execute(call, stream);
      expectsRefusal = false;
      return ImplType::kPrecompiled;
    } catch (const UnsupportedError& error) {
      precompiled.reason = error.what();
    }
  }

  expectsRefusal = true;
  try {
    impl(ImplType::kJIT).execute(call, stream);
    return ImplType::kJIT;
  } catch (const UnsupportedError& error) {
    throw UnsupportedError("precompiled: " + precompiled.reason + "; jit: " + error.what());
  }
}

}  // namespace xqa

#pragma once

#include <memory>

#include "xqa/decoder_xqa_impl.h"

namespace xqa::detail {

// The two differ only in where the cubin comes from.
std::unique_ptr<DecoderXQAImpl> createPrecompiledImpl(Device device);
std::unique_ptr<DecoderXQAImpl> createJitImpl(Device device);

}  // namespace xqa::detail

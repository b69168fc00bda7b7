#pragma once

#include <memory>

#include "xqa/decoder_xqa_impl.h"

namespace xqa::detail {

std::unique_ptr<DecoderXQAImpl> createCpuImpl(Device device);

}  // namespace xqa::detail

#pragma once

#include "call/call.h"

namespace xqa::detail {

// `checkIndices` for tensors on the current device. Waits for the stream.
void checkDeviceIndices(const Call& call, Stream stream);

}  // namespace xqa::detail

// What the runner hands to an implementation.
#pragma once

#include <any>

#include "call/call.h"
#include "xqa/decoder_xqa_impl.h"

namespace xqa::detail {

struct Job {
  Call call;
  bool isDryRun = false;  // it is only asked about; a verdict on any other need not name its kernel
  std::any plan{};        // left by the implementation that was asked last
};

// Why the call lies outside the capabilities; empty if it does not.
std::string obstacleTo(const Capabilities& capabilities, const Call& call);

}  // namespace xqa::detail

// What the runner hands to an implementation.
#pragma once

#include <any>

#include "call/call.h"
#include "xqa/decoder_xqa_impl.h"

namespace xqa::detail {

struct Job {
  Job(const XQAParams& params, const AnyKVCache& kv, bool isDryRun = false)
      : call(describe(params, kv)), isDryRun(isDryRun) {}

  bool refuse(const std::string& reason) {
    verdict.reason = reason;
    return false;
  }

  const Call call;
  const bool isDryRun;  // it is only asked about

  // Left by the implementation that was asked last. Only a dry run gets a verdict that is not a refusal.
  Verdict verdict;
  std::any plan;
};

// Why the call lies outside the capabilities; empty if it does not.
std::string obstacleTo(const Capabilities& capabilities, const Call& call);

}  // namespace xqa::detail

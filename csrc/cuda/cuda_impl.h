#pragma once

#include <memory>
#include <set>

#include "call/call.h"
#include "cuda/kernel_spec.h"
#include "xqa/decoder_xqa_impl.h"

namespace xqa::detail {

// The two differ only in where the cubin comes from.
std::unique_ptr<DecoderXQAImpl> createPrecompiledImpl(Device device);
std::unique_ptr<DecoderXQAImpl> createJitImpl(Device device);

// What the JIT can need for a call, of either kernel type. Needs no GPU. Throws UnsupportedError if it cannot serve.
std::set<KernelSpec> kernelsFor(const Call& call, int arch);

// Overrides the tuning table for this thread's calls, so that a benchmark can sweep it.
void setTuning(const Tuning& tuning);

}  // namespace xqa::detail

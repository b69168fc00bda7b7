// The arguments of a call, by the names that Python gives them.
#pragma once

#include <optional>
#include <variant>

#include "python/call_reader.h"

namespace xqa::python {

struct Field {
  using Place = std::variant<TensorView*, bool*, int64_t*, std::optional<int64_t>*, float*, std::optional<double>*,
                             KVLayout*, std::optional<XQAKernelType>*>;

  const char* name;
  Place (*in)(NativeCall& call);
  const char* label = name;  // what the user calls it
};

#define XQA_AT(member) [](NativeCall& call) -> Field::Place { return &call.member; }

// The torch ops take their types and defaults from here.
inline constexpr Field kFields[]{
    // NOLINT(modernize-avoid-c-arrays): it counts itself
    {"q", XQA_AT(params.q)},
    {"k_cache", XQA_AT(kv.k), "kv.k"},
    {"v_cache", XQA_AT(kv.v), "kv.v"},
    {"layout", XQA_AT(kv.layout)},
    {"block_table", XQA_AT(blockTable)},
    {"cache_indirection", XQA_AT(kv.cacheIndirection)},
    {"cyclic_from", XQA_AT(kv.cyclicFrom)},
    {"k_scale", XQA_AT(kv.kScale.value)},
    {"v_scale", XQA_AT(kv.vScale.value)},
    {"k_scales", XQA_AT(kv.kScale.tensor), "k_scale"},
    {"v_scales", XQA_AT(kv.vScale.tensor), "v_scale"},
    {"out", XQA_AT(params.out)},
    {"lse", XQA_AT(params.lse)},
    {"seq_lens", XQA_AT(params.seqLens)},
    {"seq_starts", XQA_AT(params.seqStarts)},
    {"cu_seqlens_q", XQA_AT(params.cuSeqlensQ)},
    {"max_q_len", XQA_AT(params.maxQLen)},
    {"draft_mask", XQA_AT(params.draftMask)},
    {"scale", XQA_AT(params.scale)},
    {"window", XQA_AT(params.window)},
    {"sink_tokens", XQA_AT(params.sinkTokens)},
    {"softcap", XQA_AT(params.softcap)},
    {"sinks", XQA_AT(params.sinks)},
    {"alibi_slopes", XQA_AT(params.alibiSlopes)},
    {"k", XQA_AT(params.k)},
    {"v", XQA_AT(params.v)},
    {"slots", XQA_AT(params.slots)},
    {"rope_cos", XQA_AT(params.ropeCos), "rope.cos"},
    {"rope_sin", XQA_AT(params.ropeSin), "rope.sin"},
    {"rope_interleaved", XQA_AT(params.ropeInterleaved)},
    {"batch_invariant", XQA_AT(params.batchInvariant)},
    {"check", XQA_AT(params.check)},
    {"kernel_type", XQA_AT(params.kernelType)},
    {"k_token_scales", XQA_AT(kv.kTokenScales)},
    {"v_token_scales", XQA_AT(kv.vTokenScales)},
    {"rope_positions", XQA_AT(params.ropePositions)},
    {"qv", XQA_AT(params.qv)},
    {"causal", XQA_AT(params.causal)},
    {"chunk", XQA_AT(params.chunk)},
    {"token_indices", XQA_AT(params.tokenIndices)},
    {"shared_prefix", XQA_AT(params.sharedPrefix)},
    {"out_scale", XQA_AT(params.outScale.value)},
    {"out_scales", XQA_AT(params.outScale.tensor), "out_scale"},
    {"mask", XQA_AT(params.mask)},
    {"lookahead", XQA_AT(params.lookahead)},
    {"scores", XQA_AT(params.scores)},
    {"head_weights", XQA_AT(params.headWeights)},
    {"flash_lse", XQA_AT(params.flashLse)},
};

#undef XQA_AT

}  // namespace xqa::python

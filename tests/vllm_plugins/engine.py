"""Runs vLLM engines in this process, and says what they generated and which attention calls they made."""

import pytest
import stand_ins
from vllm import LLM, SamplingParams
from vllm.platforms import current_platform

import xqa

PREFIX = "The lighthouse keeper wrote the same list in his book on each day of the long, dark winter. " * 4
PROMPTS = [
    PREFIX + "oil, wick, glass, rope, oil, wick, glass, rope, oil, wick,",
    "Paris is",
    PREFIX + "One morning a ship",
    "one two three four one two three four one two",
    PREFIX + "The lighthouse keeper",
]
SETTINGS = {
    "model": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "dtype": "float32",
    "enforce_eager": True,
    "max_model_len": 256,
    "kv_cache_memory_bytes": 2**27,
    "block_size": 32,
    "max_num_seqs": 4,
    "max_num_batched_tokens": 48,
    "enable_chunked_prefill": True,
    "enable_prefix_caching": True,
    "speculative_config": {
        "method": "ngram",
        "num_speculative_tokens": 3,
        "prompt_lookup_min": 1,
        "prompt_lookup_max": 3,
    },
    "disable_log_stats": False,
}


def record_calls(monkeypatch):
    calls, decode_attention = [], xqa.decode_attention

    def recording(q, kv, seq_lens, **options):
        calls.append(
            {
                "impl": xqa.explain(q, kv, seq_lens, **options).impl,
                "cache": str(kv.v.dtype),
                "value_shape": [kv.v.shape[1], kv.v.shape[3]],
                "window": options.get("window"),
                "q_lens": options["cu_seqlens_q"].diff().tolist(),
                "seq_lens": seq_lens.tolist(),
            }
        )
        return decode_attention(q, kv, seq_lens, **options)

    monkeypatch.setattr(xqa, "decode_attention", recording)
    return calls


def run(as_on_cuda=False, **changes):
    with pytest.MonkeyPatch.context() as monkeypatch:
        calls = record_calls(monkeypatch)
        handed_over = stand_ins.pretend_to_be_on_cuda(monkeypatch) if as_on_cuda else []
        return generate(SETTINGS | changes) | {"calls": calls, "handed_over": handed_over}


def generate(settings):
    llm = LLM(**settings)
    type(current_platform).register_triton_kernel_overrides = staticmethod(lambda: None)  # it fails a second time
    prompts = [list(prompt.encode()) for prompt in PROMPTS] if settings.get("skip_tokenizer_init") else PROMPTS
    greedy = SamplingParams(temperature=0, max_tokens=16, ignore_eos=True)
    outputs = [output for _ in range(2) for output in llm.generate(prompts, greedy)]
    counters = {metric.name: getattr(metric, "value", None) for metric in llm.get_metrics()}
    llm.llm_engine.engine_core.shutdown()
    return {
        "platform": type(current_platform).__name__,
        "tokens": [list(output.outputs[0].token_ids) for output in outputs],
        "cached_tokens": sum(output.num_cached_tokens for output in outputs),
        "drafted": counters.get("vllm:spec_decode_num_draft_tokens"),
        "accepted": counters.get("vllm:spec_decode_num_accepted_tokens"),
    }

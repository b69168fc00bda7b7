"""Runs one vLLM engine in this process, and writes what it generated and which attention calls it made.

python engine.py REPORT.json '{"dtype": "float32"}'
"""

import json
import sys
from pathlib import Path

from vllm import LLM, SamplingParams
from vllm.platforms import current_platform

import xqa

PREFIX = "The lighthouse keeper wrote the same list in his book on each day of the long, dark winter. " * 4
PROMPTS = [
    PREFIX + "oil, wick, glass, rope, oil, wick, glass, rope, oil, wick,",
    "Paris is",
    PREFIX + "One morning a ship",
    "one two three four one two three four one two",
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


def record_calls():
    calls, decode_attention = [], xqa.decode_attention

    def recording(q, kv, seq_lens, **options):
        calls.append(
            {
                "impl": xqa.explain(q, kv, seq_lens, **options).impl,
                "cache": str(kv.k.dtype),
                "window": options["window"],
                "q_lens": options["cu_seqlens_q"].diff().tolist(),
                "seq_lens": seq_lens.tolist(),
            }
        )
        return decode_attention(q, kv, seq_lens, **options)

    xqa.decode_attention = recording
    return calls


def main(report, changes):
    calls = record_calls()
    llm = LLM(**SETTINGS | json.loads(changes))
    greedy = SamplingParams(temperature=0, max_tokens=16, ignore_eos=True)
    outputs = [output for _ in range(2) for output in llm.generate(PROMPTS, greedy)]
    counters = {metric.name: getattr(metric, "value", None) for metric in llm.get_metrics()}
    result = {
        "platform": type(current_platform).__name__,
        "tokens": [list(output.outputs[0].token_ids) for output in outputs],
        "cached_tokens": sum(output.num_cached_tokens for output in outputs),
        "drafted": counters.get("vllm:spec_decode_num_draft_tokens"),
        "accepted": counters.get("vllm:spec_decode_num_accepted_tokens"),
        "calls": calls,
    }
    Path(report).write_text(json.dumps(result))


if __name__ == "__main__":
    main(*sys.argv[1:])

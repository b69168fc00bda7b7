"""Runs vLLM engines in this process, and says what they generated and which attention calls they made."""

import gc
import sys
import weakref

import pytest
import stand_ins
from torch._dynamo.utils import counters as torch_counters
from vllm import LLM, SamplingParams, envs
from vllm.model_executor.models import registry
from vllm.platforms import current_platform
from vllm.v1.worker.cpu_worker import CPUWorker
from vllm.v1.worker.utils import clear_layer_kv_caches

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


def record_calls(monkeypatch, name):
    calls, function = [], getattr(xqa, name)

    def recording(q, kv, seq_lens, *weights, **options):
        lists = options.get("token_indices")
        calls.append(
            {
                "impl": xqa.explain(q, kv, seq_lens, **options).impl,
                "cache": str(kv.v.dtype),
                "value_shape": [kv.v.shape[1], kv.v.shape[3]],
                "window": options.get("window"),
                "listed": None if lists is None else lists.shape[-1],
                "q_lens": options["cu_seqlens_q"].diff().tolist(),
                "seq_lens": seq_lens.tolist(),
                # What a GPU's scratch grows with.
                "sizes": [len(q), len(seq_lens), options["max_q_len"], kv.block_table.shape[1] * kv.k.shape[2]],
            }
        )
        return function(q, kv, seq_lens, *weights, **options)

    monkeypatch.setattr(xqa, name, recording)
    return calls


def profile_as_on_a_gpu(monkeypatch, calls):
    """Returns a list that takes over the calls of the run by which a GPU's worker sizes the cache."""
    profiled, available_memory = [], CPUWorker.determine_available_memory

    def profiling(worker):
        worker.model_runner.profile_run()
        profiled[:], calls[:] = calls, []
        return available_memory(worker)

    monkeypatch.setattr(CPUWorker, "determine_available_memory", profiling)
    return profiled


def frees_its_cache(worker):
    """Lets go of it as vLLM does after profiling graphs."""
    layers = worker.vllm_config.compilation_config.static_forward_context.values()
    memories = [weakref.ref(layer.kv_cache.untyped_storage()) for layer in layers]
    clear_layer_kv_caches(layers)
    worker.model_runner.kv_caches.clear()
    gc.collect()
    return all(memory() is None for memory in memories)


def run(as_on_cuda=False, rounds=1, scores_mb=512, **changes):
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(registry, "_run_in_subprocess", lambda inspect: inspect())  # spares importing vLLM again
        monkeypatch.setitem(envs.environment_variables, "VLLM_SPARSE_INDEXER_MAX_LOGITS_MB", lambda: scores_mb)
        seen = {"calls": record_calls(monkeypatch, "decode_attention")}
        seen["scorings"] = record_calls(monkeypatch, "index_scores")
        seen["profiled"] = profile_as_on_a_gpu(monkeypatch, seen["calls"])
        seen["handed_over"] = stand_ins.pretend_to_be_on_cuda(monkeypatch) if as_on_cuda else []
        return generate(SETTINGS | changes, rounds) | seen


def generate(settings, rounds):
    gc.freeze()  # or each of vLLM's collections walks all that has been imported
    llm = LLM(**settings)
    type(current_platform).register_triton_kernel_overrides = staticmethod(lambda: None)  # it fails a second time
    prompts = [list(prompt.encode()) for prompt in PROMPTS] if settings.get("skip_tokenizer_init") else PROMPTS
    greedy = SamplingParams(temperature=0, max_tokens=16, ignore_eos=True)
    outputs = [output for _ in range(rounds) for output in llm.generate(prompts, greedy)]
    counters = {metric.name: getattr(metric, "value", None) for metric in llm.get_metrics()}
    (is_freed,) = llm.collective_rpc(frees_its_cache)
    llm.llm_engine.engine_core.shutdown()
    return {
        "platform": type(current_platform).__name__,
        "plugin_modules": [name for name in sys.modules if name.startswith("xqa.integrations.vllm")],
        "prompts": [output.prompt_token_ids for output in outputs],
        "tokens": [list(output.outputs[0].token_ids) for output in outputs],
        "cached_tokens": sum(output.num_cached_tokens for output in outputs),
        "drafted": counters.get("vllm:spec_decode_num_draft_tokens"),
        "accepted": counters.get("vllm:spec_decode_num_accepted_tokens"),
        "compiled_graphs": torch_counters["stats"]["unique_graphs"],
        "is_freed": is_freed,
    }

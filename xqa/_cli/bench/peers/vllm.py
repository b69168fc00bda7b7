"""vLLM's CPU kernels."""

from collections.abc import Iterator
from functools import partial

import torch
from vllm import _custom_ops as ops
from vllm.v1.attention.backends.cpu_attn import _get_attn_isa

from xqa import KVFormat
from xqa._cli.bench.contenders import USUAL, Contender, Prepared, is_deepseek, offering
from xqa._cli.bench.inputs import FP8, Inputs, scale_of


def prepare(inputs: Inputs, *, format: KVFormat, block_size: int) -> Prepared:
    """Its cache is filled by its own kernel, and its schedule is made beforehand, as it is once per engine step."""
    work, cache_dtype = inputs.workload, "fp8_e4m3" if format == FP8 else "auto"
    isa = _get_attn_isa(inputs.dtype, block_size, work.dim, cache_dtype)
    stored = {"k_scale": scale_of(format), "v_scale": scale_of(format), "kv_cache_dtype": cache_dtype}

    kv = inputs.paged(inputs.wide, "NHD", block_size)
    shape = (len(kv.k), work.kv_heads, 2 * block_size, work.dim)
    caches = torch.zeros(shape, dtype=torch.uint8 if format == FP8 else format.dtype).chunk(2, dim=2)
    slots = torch.arange(len(kv.k) * block_size)
    ops.cpu_attn_reshape_and_cache(kv.k.flatten(0, 1), kv.v.flatten(0, 1), *caches, slots, isa, **stored)

    batch = {"seq_lens": inputs.seq_lens, "query_start_loc": inputs.cu_seqlens_q, "causal": True}
    sizes = work.batch, work.heads, work.kv_heads, work.dim
    settings = {"dtype": inputs.dtype, "kv_cache_dtype": cache_dtype, "isa": isa, "sliding_window_size": -1}
    schedule = ops.cpu_attn_get_scheduler_metadata(*sizes, enable_kv_split=True, **settings, **batch)
    out = torch.empty_like(inputs.q)
    unused = {"alibi_slopes": None, "sliding_window": -1, "softcap": 0, "s_aux": None}
    options = {"scale": work.dim**-0.5, "block_table": kv.block_table, "scheduler_metadata": schedule}
    call = partial(ops.cpu_attention_with_kv_cache, inputs.q, *caches, out, **options, **batch, **stored, **unused)
    return Prepared(call, lambda _: out)


def prepare_latent(inputs: Inputs) -> Prepared:
    work, kv = inputs.workload, inputs.paged(inputs.wide, "NHD", 16)
    out = inputs.q.new_empty(work.batch, work.heads, work.out_dim)
    arguments = (out, inputs.q, kv.k[:, :, 0], work.dim**-0.5, kv.block_table, inputs.seq_lens)
    return Prepared(partial(ops.mla_decode_kvcache_cpu, *arguments), lambda _: out)


def contenders(dtype: torch.dtype) -> Iterator[Contender]:
    has_fp8 = torch.backends.cpu.get_cpu_capability() == "AVX512"
    for format, block_size in [(KVFormat(dtype), 32), (KVFormat(dtype), 128), *[(FP8, 128)] * has_fp8]:
        variant = f"blocks of {block_size}{' FP8' * (format == FP8)}"
        paged = partial(prepare, format=format, block_size=block_size)
        yield Contender("vLLM", variant, format, paged, offering(*USUAL, "mixed"))
    offered = offering("latent", "prefix")
    yield Contender("vLLM", "latent", KVFormat(dtype), prepare_latent, lambda work: offered(work) and is_deepseek(work))

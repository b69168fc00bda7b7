"""FlashAttention 2 and 3, and FlashMLA."""

from collections.abc import Iterator
from functools import partial
from types import ModuleType
from typing import Any

import torch

from xqa import KVFormat
from xqa._cli.bench.contenders import USUAL, Contender, Prepared, format_of, is_deepseek, offering, only_for
from xqa._cli.bench.inputs import Inputs


def prepare_paged(inputs: Inputs, *, module: ModuleType, table_argument: str) -> Prepared:
    work, kv = inputs.workload, inputs.paged(inputs.wide, "NHD", 256)
    options: dict[str, Any] = {"cache_seqlens": inputs.seq_lens, "causal": True, table_argument: kv.block_table}
    if "mixed" in work.features:
        options |= {"cu_seqlens_q": inputs.cu_seqlens_q, "max_seqlen_q": max(work.q_lens)}
    q = inputs.q if "mixed" in work.features else inputs.queries()
    return Prepared(partial(module.flash_attn_with_kvcache, q, kv.k, kv.v, **options))


def prepare_linear(inputs: Inputs, *, module: ModuleType) -> Prepared:
    arguments = (inputs.queries(), *inputs.dense(slice(None), "NHD"))
    return Prepared(partial(module.flash_attn_with_kvcache, *arguments, cache_seqlens=inputs.seq_lens, causal=True))


def attention(version: int, module: ModuleType, dtype: torch.dtype) -> Iterator[Contender]:
    library, wide, usual = f"FlashAttention {version}", KVFormat(dtype), offering(*USUAL)
    table_argument, enters = ("block_table", usual) if version == 2 else ("page_table", offering(*USUAL, "mixed"))
    paged = partial(prepare_paged, module=module, table_argument=table_argument)
    yield Contender(library, "paged", wide, paged, enters)
    linear = partial(prepare_linear, module=module)
    yield Contender(library, "linear", wide, linear, lambda work: usual(work) and len(work.alike_requests()) == 1)


def prepare_mla(inputs: Inputs, *, module: ModuleType, packed: KVFormat | None = None) -> Prepared:
    """Scheduled beforehand, as it is once per engine step. Later versions do that in the first call."""
    work, kv = inputs.workload, inputs.paged(packed or inputs.wide, "NHD", 64)
    sizes: list[Any] = [work.rows, work.kv_heads]
    pool, options = kv.k, dict[str, Any](causal=True)
    if packed:  # it takes the pool's bytes, and tokens by their place in the pool
        pool = kv.v.as_strided((*kv.v.shape[:-1], work.token_bytes(packed)), kv.v.stride())
        tokens = inputs.token_lists()
        places = kv.block_table.gather(1, tokens.long() // 64) * 64 + tokens % 64
        options = {"is_fp8_kvcache": True, "indices": places[:, None]}
        sizes += [work.heads, True, work.listed]
    schedule = module.get_mla_metadata(inputs.seq_lens, *sizes)
    arguments = (inputs.queries(), pool, kv.block_table, inputs.seq_lens, work.out_dim, *schedule)
    call = partial(module.flash_mla_with_kvcache, *arguments, **options)
    call()
    return Prepared(call, lambda out_and_lse: out_and_lse[0])


def mla(module: ModuleType, dtype: torch.dtype) -> Iterator[Contender]:
    dense = partial(prepare_mla, module=module)
    yield Contender("FlashMLA", "blocks of 64", KVFormat(dtype), dense, only_for("latent", *USUAL))
    packed = format_of("deepseek", dtype)
    sparse, is_listed = partial(prepare_mla, module=module, packed=packed), only_for("listed", "latent")
    yield Contender("FlashMLA", "656-byte tokens", packed, sparse, lambda work: is_listed(work) and is_deepseek(work))

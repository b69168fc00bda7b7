"""FlashAttention 2 and 3, and FlashMLA."""

from collections.abc import Iterator
from functools import partial
from types import ModuleType
from typing import Any

import torch

from xqa import KVFormat
from xqa._cli.bench.contenders import Contender, Prepared, format_of, is_deepseek, offering, only_for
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


def attention(
    module: ModuleType, dtype: torch.dtype, *, version: int, table_argument: str, features: tuple[str, ...]
) -> Iterator[Contender]:
    library, paged = f"FlashAttention {version}", partial(prepare_paged, module=module, table_argument=table_argument)
    yield Contender(library, "paged", KVFormat(dtype), paged, offering(*features))
    yield Contender(
        library,
        "linear",
        KVFormat(dtype),
        partial(prepare_linear, module=module),
        lambda work: offering("drafts")(work) and len(work.alike_requests()) == 1,
    )


attention_2 = partial(attention, version=2, table_argument="block_table", features=("drafts",))
attention_3 = partial(attention, version=3, table_argument="page_table", features=("drafts", "mixed"))


def prepare_mla(inputs: Inputs, *, module: ModuleType) -> Prepared:
    """Scheduled beforehand, as it is once per engine step. Later versions do that in the first call."""
    work, kv = inputs.workload, inputs.paged(inputs.wide, "NHD", 64)
    schedule = module.get_mla_metadata(inputs.seq_lens, work.q_lens[0] * work.heads // work.kv_heads, work.kv_heads)
    arguments = (inputs.queries(), kv.k, kv.block_table, inputs.seq_lens, work.out_dim, *schedule)
    call = partial(module.flash_mla_with_kvcache, *arguments, causal=True)
    call()
    return Prepared(call, lambda out_and_lse: out_and_lse[0])


def prepare_sparse_mla(inputs: Inputs, *, module: ModuleType, format: KVFormat) -> Prepared:
    """It takes the pool's bytes, and tokens by their place in the pool."""
    work, kv, tokens = inputs.workload, inputs.paged(format, "NHD", 64), inputs.token_lists()
    pool = kv.v.as_strided((*kv.v.shape[:-1], work.token_bytes(format)), kv.v.stride())
    places = kv.block_table.gather(1, tokens.long() // 64) * 64 + tokens % 64
    schedule = module.get_mla_metadata(inputs.seq_lens, work.heads, work.kv_heads, work.heads, True, work.listed)
    arguments = (inputs.queries(), pool, kv.block_table, inputs.seq_lens, work.out_dim, *schedule)
    call = partial(module.flash_mla_with_kvcache, *arguments, is_fp8_kvcache=True, indices=places[:, None])
    call()
    return Prepared(call, lambda out_and_lse: out_and_lse[0])


def mla(module: ModuleType, dtype: torch.dtype) -> Iterator[Contender]:
    dense = partial(prepare_mla, module=module)
    yield Contender("FlashMLA", "blocks of 64", KVFormat(dtype), dense, only_for("latent", "drafts"))
    packed = format_of("deepseek", dtype)
    sparse, is_listed = partial(prepare_sparse_mla, module=module, format=packed), only_for("listed", "latent")
    yield Contender("FlashMLA", "656-byte tokens", packed, sparse, lambda work: is_listed(work) and is_deepseek(work))

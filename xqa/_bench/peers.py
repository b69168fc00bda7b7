"""Other libraries' decode attention, each in the layouts that suit it. Reports keep a library's fastest."""

import importlib
import os
from collections.abc import Callable, Iterator
from functools import cache, partial
from types import ModuleType

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.bias import causal_lower_right
from torch.nn.functional import scaled_dot_product_attention as sdpa

from xqa._bench.contenders import Contender, Prepared
from xqa._bench.workloads import FP8, Inputs, scale_of

FOLDED_SDPA, VLLM, FLASHINFER_XQA = "SDPA", "vLLM", "FlashInfer XQA"


def optional_module(name: str) -> ModuleType | None:
    try:
        return importlib.import_module(name)
    except Exception as error:  # a broken install raises whatever it likes
        print(f"Leaving out {name}: {error}")
        return None


def call_each(calls: list[Callable[[], Tensor]]) -> list[Tensor]:
    return [call() for call in calls]


def prepare_folded_sdpa(inputs: Inputs) -> Prepared:
    """A group's heads go on the query axis, so KV is read once. One call per length spares reading padding."""
    work, queries, calls = inputs.workload, inputs.folded_queries(), []
    for requests in work.equal_lengths():
        k, v = inputs.dense(requests, inputs.dtype, "HND")
        mask = inputs.folded_mask(k.shape[2]).to(inputs.dtype).log() if work.q_len > 1 else None
        calls.append(partial(sdpa, queries[requests], k, v, mask))
    return Prepared(partial(call_each, calls), lambda outs: inputs.unfold(torch.cat(outs)))


def prepare_grouped_sdpa(inputs: Inputs) -> Prepared:
    work, calls = inputs.workload, []
    for requests in work.equal_lengths():
        k, v = inputs.dense(requests, inputs.dtype, "HND")
        mask = causal_lower_right(work.q_len, k.shape[2]) if work.q_len > 1 else None
        calls.append(partial(sdpa, inputs.q[requests].transpose(1, 2), k, v, mask, enable_gqa=True))
    return Prepared(partial(call_each, calls), lambda outs: torch.cat(outs).transpose(1, 2))


def prepare_vllm(inputs: Inputs, *, ops: ModuleType, storage: torch.dtype, block_size: int) -> Prepared:
    """Its cache is filled by its own kernel, and its schedule is made beforehand, as it is once per engine step."""
    work, scale = inputs.workload, scale_of(storage)
    cache_dtype = "fp8_e4m3" if storage == FP8 else "auto"
    backend = importlib.import_module("vllm.v1.attention.backends.cpu_attn")
    isa = backend._get_attn_isa(inputs.dtype, block_size, work.dim, cache_dtype)
    stored = {"k_scale": scale, "v_scale": scale, "kv_cache_dtype": cache_dtype}

    k, v, table = inputs.paged(inputs.dtype, "NHD", block_size)
    shape = (len(k), work.kv_heads, 2 * block_size, work.dim)
    caches = torch.zeros(shape, dtype=torch.uint8 if storage == FP8 else storage).chunk(2, dim=2)
    slots = torch.arange(len(k) * block_size)
    ops.cpu_attn_reshape_and_cache(k.flatten(0, 1), v.flatten(0, 1), *caches, slots, isa, **stored)

    q, starts = inputs.q.flatten(0, 1), torch.arange(work.batch + 1, dtype=torch.int32) * work.q_len
    batch = {"seq_lens": inputs.seq_lens, "query_start_loc": starts, "causal": True}
    schedule = ops.cpu_attn_get_scheduler_metadata(
        work.batch,
        work.heads,
        work.kv_heads,
        work.dim,
        dtype=inputs.dtype,
        sliding_window_size=-1,
        isa=isa,
        enable_kv_split=True,
        kv_cache_dtype=cache_dtype,
        **batch,
    )
    out = torch.empty_like(q)
    unused = {"alibi_slopes": None, "sliding_window": -1, "softcap": 0, "s_aux": None}
    options = {"scale": work.dim**-0.5, "block_table": table, "scheduler_metadata": schedule}
    call = partial(ops.cpu_attention_with_kv_cache, q, *caches, out, **options, **batch, **stored, **unused)
    return Prepared(call, lambda _: out)


@cache
def flashinfer_workspace(device: torch.device, _user: str) -> Tensor:
    """One for each user: its XQA keeps zeroed semaphores where its batch decode keeps partial results."""
    return torch.zeros(512 << 20, dtype=torch.uint8, device=device)


def prepare_flashinfer_xqa(inputs: Inputs, *, decode: ModuleType, storage: torch.dtype, block_size: int) -> Prepared:
    work, scale = inputs.workload, scale_of(storage)
    k, v, table = inputs.paged(storage, "HND", block_size)
    options = {"bmm1_scale": scale * work.dim**-0.5, "bmm2_scale": scale, "kv_layout": "HND"}
    if work.q_len > 1:
        halves = range(0, -(-work.q_len // 32) * 32, 16)
        rows = [[((2 << query) - 1) >> shift & 0xFFFF for shift in halves] for query in range(work.q_len)]
        mask = torch.tensor([rows] * work.batch, dtype=torch.uint16).to(inputs.device)
        options |= {"q_len_per_req": work.q_len, "mask": mask}
    workspace = flashinfer_workspace(inputs.device, "xqa")
    arguments = (inputs.q.flatten(0, 1), (k, v), workspace, table, inputs.seq_lens.view(torch.uint32))
    return Prepared(partial(decode.xqa_batch_decode_with_kv_cache, *arguments, max(work.lengths), **options))


def prepare_flashinfer_batch(
    inputs: Inputs, *, decode: ModuleType, storage: torch.dtype, tensor_cores: bool, block_size: int = 16
) -> Prepared:
    """Planned beforehand, as it is once per engine step."""
    work = inputs.workload
    k, v, table = inputs.paged(storage, "HND", block_size)
    counts = (inputs.seq_lens + block_size - 1) // block_size
    wrapper = decode.BatchDecodeWithPagedKVCacheWrapper(
        flashinfer_workspace(inputs.device, "batch"), "HND", use_tensor_cores=tensor_cores
    )
    wrapper.plan(
        torch.nn.functional.pad(counts.cumsum(0), (1, 0)).int(),
        table[torch.arange(table.shape[1], device=inputs.device) < counts[:, None]],
        (inputs.seq_lens - 1) % block_size + 1,
        work.heads,
        work.kv_heads,
        work.dim,
        block_size,
        q_data_type=inputs.dtype,
        kv_data_type=storage,
        q_len_per_req=work.q_len,
    )
    scales = {"k_scale": scale_of(storage), "v_scale": scale_of(storage)} if storage == FP8 else {}
    return Prepared(partial(wrapper.run, inputs.q.flatten(0, 1), (k, v), **scales))


def prepare_flash_attention(inputs: Inputs, *, module: ModuleType, table_argument: str | None) -> Prepared:
    options = {"cache_seqlens": inputs.seq_lens, "causal": True}
    if table_argument is not None:
        k, v, options[table_argument] = inputs.paged(inputs.dtype, "NHD", 256)
    elif len(set(inputs.workload.lengths)) == 1:
        k, v = inputs.dense(slice(None), inputs.dtype, "NHD")
    else:
        raise ValueError("a ragged batch is timed paged")
    return Prepared(partial(module.flash_attn_with_kvcache, inputs.q, k, v, **options))


def cpu_peers(dtype: torch.dtype, optional: bool = True) -> Iterator[Contender]:
    yield Contender(FOLDED_SDPA, "folded", dtype, prepare_folded_sdpa)
    if not optional:
        return

    # Without these vLLM contacts outside addresses.
    offline = {"VLLM_NO_USAGE_STATS": "1", "DO_NOT_TRACK": "1", "VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo"}
    os.environ.update(offline | {"VLLM_LOGGING_LEVEL": os.environ.get("VLLM_LOGGING_LEVEL", "ERROR")})
    if ops := optional_module("vllm._custom_ops"):
        for storage, block_size in [(dtype, 32), (dtype, 128), (FP8, 128)]:
            prepare = partial(prepare_vllm, ops=ops, storage=storage, block_size=block_size)
            yield Contender(VLLM, f"blocks of {block_size}{' FP8' * (storage == FP8)}", storage, prepare)


def gpu_peers(dtype: torch.dtype, optional: bool = True) -> Iterator[Contender]:
    for library, backend in [("SDPA flash", SDPBackend.FLASH_ATTENTION), ("SDPA cuDNN", SDPBackend.CUDNN_ATTENTION)]:
        for variant, prepare in [("folded", prepare_folded_sdpa), ("enable_gqa", prepare_grouped_sdpa)]:
            yield Contender(library, variant, dtype, prepare, partial(sdpa_kernel, backend))
    if not optional:
        return

    if decode := optional_module("flashinfer.decode"):
        for storage, suffix in [(dtype, ""), (FP8, " FP8")]:
            for block_size in (16, 128):
                prepare = partial(prepare_flashinfer_xqa, decode=decode, storage=storage, block_size=block_size)
                yield Contender(FLASHINFER_XQA, f"blocks of {block_size}{suffix}", storage, prepare)
            for cores in ("tensor", "CUDA"):
                prepare = partial(
                    prepare_flashinfer_batch, decode=decode, storage=storage, tensor_cores=cores == "tensor"
                )
                yield Contender("FlashInfer batch", f"{cores} cores{suffix}", storage, prepare)

    for version, name, table in [(2, "flash_attn", "block_table"), (3, "flash_attn_interface", "page_table")]:
        if module := optional_module(name):
            for variant, argument in [("paged", table), ("linear", None)]:
                prepare = partial(prepare_flash_attention, module=module, table_argument=argument)
                yield Contender(f"FlashAttention {version}", variant, dtype, prepare)

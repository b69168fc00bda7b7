"""FlashInfer's build of NVIDIA's XQA, and its own batch decode."""

from collections.abc import Iterator
from functools import cache, partial
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from xqa import KVFormat
from xqa._cli.bench.contenders import BLOCK_SIZE, Contender, Prepared, offering
from xqa._cli.bench.inputs import FP8, Inputs, scale_of

FLASHINFER_XQA = "FlashInfer XQA"


@cache
def workspace(device: torch.device, _user: str) -> Tensor:
    """One for each user: its XQA keeps zeroed semaphores where its batch decode keeps partial results."""
    return torch.zeros(512 << 20, dtype=torch.uint8, device=device)


def prepare_xqa(inputs: Inputs, *, decode: ModuleType, block_size: int, format: KVFormat | None = None) -> Prepared:
    format = format or inputs.wide
    work, kv = inputs.workload, inputs.paged(format, "HND", block_size)
    options: dict[str, Any] = {"bmm1_scale": scale_of(format) * work.dim**-0.5, "bmm2_scale": scale_of(format)}
    if (q_len := work.q_lens[0]) > 1:
        halves = range(0, -(-q_len // 32) * 32, 16)
        rows = [[((2 << query) - 1) >> shift & 0xFFFF for shift in halves] for query in range(q_len)]
        mask = torch.tensor([rows] * work.batch, dtype=torch.uint16).to(inputs.device)
        options |= {"q_len_per_req": q_len, "mask": mask}
    lengths = inputs.seq_lens.view(torch.uint32)
    arguments = (inputs.q, (kv.k, kv.v), workspace(inputs.device, "xqa"), kv.block_table, lengths, max(work.lengths))
    return Prepared(partial(decode.xqa_batch_decode_with_kv_cache, *arguments, kv_layout="HND", **options))


def prepare_batch(inputs: Inputs, *, decode: ModuleType, format: KVFormat, tensor_cores: bool) -> Prepared:
    """Planned beforehand, as it is once per engine step."""
    work, kv = inputs.workload, inputs.paged(format, "HND", BLOCK_SIZE)
    wrapper = decode.BatchDecodeWithPagedKVCacheWrapper(
        workspace(inputs.device, "batch"), "HND", use_tensor_cores=tensor_cores
    )
    blocks = *inputs.ragged_table(kv.block_table, BLOCK_SIZE), (inputs.seq_lens - 1) % BLOCK_SIZE + 1
    sizes = work.heads, work.kv_heads, work.dim, BLOCK_SIZE
    wrapper.plan(*blocks, *sizes, q_data_type=inputs.dtype, kv_data_type=format.dtype, q_len_per_req=work.q_len)
    scales = {"k_scale": scale_of(format), "v_scale": scale_of(format)} if format == FP8 else {}
    return Prepared(partial(wrapper.run, inputs.q, (kv.k, kv.v), **scales))


def contenders(decode: ModuleType, dtype: torch.dtype) -> Iterator[Contender]:
    is_decode = offering("drafts", "prefix")
    for format, suffix in [(KVFormat(dtype), ""), (FP8, " FP8")]:
        for block_size in (16, 128):
            paged = partial(prepare_xqa, decode=decode, format=format, block_size=block_size)
            yield Contender(FLASHINFER_XQA, f"blocks of {block_size}{suffix}", format, paged, is_decode)
        for cores in ("tensor", "CUDA"):
            planned = partial(prepare_batch, decode=decode, format=format, tensor_cores=cores == "tensor")
            yield Contender("FlashInfer batch", f"{cores} cores{suffix}", format, planned, is_decode)

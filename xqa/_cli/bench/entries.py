"""xqa's other ways in, on the tiny workloads, where the way in is nearly all of a call."""

from collections.abc import Callable
from functools import partial

import torch

import xqa
from xqa._cli.bench.contenders import BLOCK_SIZE, Contender, Prepared
from xqa._cli.bench.inputs import Inputs
from xqa._cli.bench.peers import flash, flashinfer, sdpa
from xqa._cli.bench.workloads import Workload
from xqa.compat import flash_attn, flash_attn_3, flash_mla
from xqa.compat import flashinfer as compat_flashinfer
from xqa.compat.sdpa import scaled_dot_product_attention


def through_module(inputs: Inputs) -> Prepared:
    kv = inputs.paged(inputs.wide, "HND", BLOCK_SIZE)
    return Prepared(partial(xqa.DecodeAttention(), inputs.q, kv, inputs.seq_lens))


def through_op(inputs: Inputs) -> Prepared:
    kv, op = inputs.paged(inputs.wide, "HND", BLOCK_SIZE), torch.ops.xqa.decode_attention
    call = partial(op, inputs.q, kv.k, kv.v, inputs.seq_lens, "HND", block_table=kv.block_table)
    return Prepared(call, lambda out_and_lse: out_and_lse[0])


# A drop-in gets the arguments that the library which it replaces gets as a peer.
ENTRIES: dict[str, Callable[[Inputs], Prepared]] = {
    "DecodeAttention": through_module,
    "torch op": through_op,
    "compat.sdpa": partial(sdpa.prepare, form=partial(sdpa.grouped, call=scaled_dot_product_attention)),
    "compat.flash_attn": partial(flash.prepare_linear, module=flash_attn),
    "compat.flash_attn_3": partial(flash.prepare_linear, module=flash_attn_3),
    "compat.flashinfer": partial(flashinfer.prepare_xqa, decode=compat_flashinfer, block_size=BLOCK_SIZE),
    "compat.flash_mla": partial(flash.prepare_mla, module=flash_mla),
}


def is_for(name: str, work: Workload) -> bool:
    return work.name == ("tiny-latent" if name == "compat.flash_mla" else "tiny")


def contenders(dtype: torch.dtype) -> list[Contender]:
    return [Contender("xqa", name, xqa.KVFormat(dtype), each, partial(is_for, name)) for name, each in ENTRIES.items()]

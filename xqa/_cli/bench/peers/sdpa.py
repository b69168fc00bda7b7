"""What PyTorch offers by itself. One call for each run of like requests spares it reading padding."""

from collections.abc import Callable, Iterator
from contextlib import nullcontext
from functools import partial

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.bias import causal_lower_right
from torch.nn.functional import scaled_dot_product_attention as sdpa

import xqa
from xqa import KVFormat
from xqa._cli.bench.contenders import BLOCK_SIZE, USUAL, Contender, Prepared, offering, only_for
from xqa._cli.bench.inputs import Inputs
from xqa._cli.bench.workloads import Workload

# From q [requests, q_len, heads, dim] and HND keys and values, to a call whose result is in the form of q.
Form = Callable[[Tensor, Tensor, Tensor], Prepared]


def fold(q: Tensor, kv_heads: int) -> Tensor:
    """[requests, kv_heads, q_len x group, dim]: each KV head's queries as one sequence, so that KV is read once."""
    return q.unflatten(2, (kv_heads, -1)).transpose(1, 2).flatten(2, 3).contiguous()


def unfold(q_len: int, out: Tensor) -> Tensor:
    return out.unflatten(2, (q_len, -1)).transpose(1, 2).flatten(2, 3)


def folded(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None = None) -> Prepared:
    """`mask` is that of a call with one query."""
    (_, q_len, heads, _), (_, kv_heads, length, _) = q.shape, k.shape
    tokens = torch.arange(length, device=q.device)
    positions = tokens[-q_len:].repeat_interleave(heads // kv_heads)
    if mask is not None and mask.shape[2] > 1:
        mask = fold(mask, kv_heads)
    elif q_len > 1:
        mask = (tokens <= positions[:, None]).to(q.dtype).log()
    return Prepared(partial(sdpa, fold(q, kv_heads), k, v, mask), partial(unfold, q_len))


def folded_with_keys_as_values(q: Tensor, k: Tensor, v: Tensor) -> Prepared:
    """The fused CPU kernel wants values as wide as the keys."""
    whole = folded(q, k, k)
    return Prepared(whole.call, lambda out: whole.result(out)[..., : v.shape[-1]])


def grouped(q: Tensor, k: Tensor, v: Tensor, call: Callable[..., Tensor] = sdpa) -> Prepared:
    mask = causal_lower_right(q.shape[1], k.shape[2]) if q.shape[1] > 1 else None
    return Prepared(partial(call, q.transpose(1, 2), k, v, mask, enable_gqa=True), lambda out: out.transpose(1, 2))


def two_products(q: Tensor, k: Tensor, v: Tensor) -> Prepared:
    """With many rows, the matrix library may beat the fused kernel."""
    rows = fold(q, k.shape[1]) * q.shape[-1] ** -0.5
    return Prepared(lambda: (rows @ k.mT).softmax(-1) @ v, partial(unfold, 1))


def one_after_another(parts: list[Prepared]) -> Prepared:
    if len(parts) == 1:
        return parts[0]
    return Prepared(
        lambda: [part.call() for part in parts],
        lambda outs: torch.cat([part.result(out).flatten(0, -3) for part, out in zip(parts, outs, strict=True)]),
    )


def prepare(inputs: Inputs, *, form: Form) -> Prepared:
    runs = inputs.workload.alike_requests()
    return one_after_another([form(inputs.queries(run), *inputs.dense(run, "HND")) for run in runs])


def prepare_masked(inputs: Inputs) -> Prepared:
    return folded(inputs.queries(), *inputs.dense(slice(None), "HND"), inputs.mask())


def prepare_indexing(inputs: Inputs) -> Prepared:
    """An append whose slots are worked out beforehand."""
    kv, q_len = inputs.paged(inputs.wide, "NHD", BLOCK_SIZE), inputs.workload.q_lens[0]
    positions = inputs.seq_lens[:, None].long() - q_len + torch.arange(q_len, device=inputs.device)
    slots = (kv.block_table.gather(1, positions // BLOCK_SIZE) * BLOCK_SIZE + positions % BLOCK_SIZE).flatten()
    pairs = [(cache.flatten(0, 1), new) for cache, new in zip((kv.k, kv.v), inputs.new_tokens(), strict=True)]
    return Prepared(
        lambda: [cache.index_copy_(0, slots, new) for cache, new in pairs[: 1 if inputs.workload.latent else 2]],
        lambda _: xqa.decode_attention(inputs.queries(), kv, inputs.seq_lens),
    )


def contenders(device: torch.device, dtype: torch.dtype) -> Iterator[Contender]:
    wide, on_gpu, anything = KVFormat(dtype), device.type == "cuda", (*USUAL, "mixed", "latent", "value_dim")
    variants: dict[str, tuple[Callable[[Inputs], Prepared], Callable[[Workload], bool]]] = {
        "folded": (partial(prepare, form=folded), offering(*anything)),
        "folded, keys as values": (partial(prepare, form=folded_with_keys_as_values), only_for("latent", *anything)),
        "folded, masked": (prepare_masked, only_for("mask")),
        # On a CPU it reads KV once for each head, and wins only by skipping the masked half of a prefill.
        "enable_gqa": (partial(prepare, form=grouped), offering(*anything) if on_gpu else only_for("drafts", *USUAL)),
    }
    backends = {"SDPA flash": SDPBackend.FLASH_ATTENTION, "SDPA cuDNN": SDPBackend.CUDNN_ATTENTION}
    settings = {library: partial(sdpa_kernel, backend) for library, backend in backends.items()}
    for variant, (prepared, enters) in variants.items():
        for library, setting in settings.items() if on_gpu else [("SDPA", nullcontext)]:
            yield Contender(library, variant, wide, prepared, enters, setting)
    yield Contender("PyTorch", "two products", wide, partial(prepare, form=two_products), only_for("latent", "prefix"))
    yield Contender("PyTorch", "index_copy_", wide, prepare_indexing, only_for("append"))

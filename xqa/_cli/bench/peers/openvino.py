"""OpenVINO's paged attention, which also appends the new tokens. The op's inputs are those of release 2026.5."""

from collections.abc import Iterator
from functools import cache, partial
from typing import Any

import openvino as ov
import torch
from torch import Tensor

from xqa import KVFormat
from xqa._cli.bench.contenders import USUAL, Contender, Prepared, offering, with_own_threads
from xqa._cli.bench.inputs import INT8, Inputs

BLOCK_SIZE = 32  # the only one that it takes
# Its names for the types of arithmetic and of the cache.
PRECISIONS = {torch.bfloat16: "bf16", torch.float16: "f16", torch.float32: "f32", torch.int8: "u8"}
# The type and shape of each input after `max_context_len`, all of options that are off.
UNUSED = [
    *[("i32", [0])] * 2,  # scores, and cache rotation
    ("i32", [0, 1]),
    ("f32", [0, 1]),
    ("f32", [0]),  # sparse attention
    *[("i32", [])] * 2,
    ("f32", [0, 1, 1, 1]),  # sinks
    ("i32", []),  # eviction
    *[("i32", [0])] * 4,  # with token types
    ("u8", [0]),  # draft masks
    ("i32", [0]),
]


def parameter(type_name: str, *shape: int) -> Any:
    return ov.op.Parameter(getattr(ov.Type, type_name), ov.PartialShape(list(shape)))


def constant(type_name: str, shape: list[int], value: float = 0) -> Any:
    return ov.op.Constant(getattr(ov.Type, type_name), ov.Shape(shape), [value] * torch.Size(shape).numel())


@cache
def compiled(heads: int, kv_heads: int, dims: tuple[int, int], types: tuple[str, str], threads: int) -> Any:
    (dim, value_dim), (real, stored) = dims, types
    new = [parameter(real, -1, width) for width in (heads * dim, kv_heads * dim, kv_heads * value_dim)]
    caches = [parameter("dynamic", -1, -1, -1, -1) for _ in "kv"]
    indices, longest = [parameter("i32", -1) for _ in range(4)], parameter("i32")
    scale_window_and_slopes = [constant("f32", [], dim**-0.5), constant("i32", []), constant("f32", [0])]
    inputs = [*new, *caches, *indices, *scale_window_and_slopes, longest, *(constant(*each) for each in UNUSED)]
    node = ov.op._PagedAttentionExtension([each.output(0) for each in inputs])
    sizes = {"num_k_heads": kv_heads, "k_head_size": dim, "num_v_heads": kv_heads, "v_head_size": value_dim}
    for name, size in sizes.items():
        node.get_rt_info()[name] = size
    model = ov.Model([node.output(0)], [*new, *caches, *indices, longest])
    settings = {"INFERENCE_PRECISION_HINT": real, "KV_CACHE_PRECISION": stored, "INFERENCE_NUM_THREADS": threads}
    # Pinning would bind the calling thread too, which every other contender uses.
    settings |= {"ENABLE_CPU_PINNING": False, "ENABLE_HYPER_THREADING": True}
    return ov.Core().compile_model(model, "CPU", settings)


def prepare(inputs: Inputs, *, real: torch.dtype, format: KVFormat) -> Prepared:
    work, kv = inputs.workload, inputs.paged(inputs.wide, "NHD", BLOCK_SIZE)
    types, blocks = (PRECISIONS[real], PRECISIONS[format.dtype]), len(kv.k)
    filler, model = (
        compiled(heads, work.kv_heads, (work.dim, work.out_dim), types, torch.get_num_threads())
        for heads in (work.kv_heads, work.heads)
    )
    ports = model.inputs[3:5]
    caches = [ov.Tensor(port.element_type, [blocks, *port.partial_shape[1:].to_shape()]) for port in ports]

    def request_of(model: Any, new: list[Tensor], indices: list[Tensor], longest: int) -> Any:
        request = model.create_infer_request()
        tensors = [*(each.flatten(1) for each in new), *indices, torch.tensor(longest)]
        for port, tensor in zip([*model.inputs[:3], *model.inputs[5:]], tensors, strict=True):
            copy = ov.Tensor(port.element_type, list(tensor.shape))
            torch.from_numpy(copy.data).view(real if tensor.is_floating_point() else torch.int32).copy_(tensor)
            request.set_tensor(port, copy)
        for port, stored in zip(model.inputs[3:5], caches, strict=True):
            request.set_tensor(port, stored)
        return request

    # The op stores its own cache: each block as a short request of its own, which costs little attention.
    k, v, counting = kv.k.flatten(0, 1), kv.v.flatten(0, 1), torch.arange(blocks + 1)
    indices = [torch.zeros_like(counting[1:]), counting * BLOCK_SIZE, counting[:-1], counting]
    request_of(filler, [k, k, v], indices, BLOCK_SIZE).infer()

    starts, used = inputs.ragged_table(kv.block_table, BLOCK_SIZE)
    indices = [inputs.seq_lens - inputs.cu_seqlens_q.diff(), inputs.cu_seqlens_q, used, starts]
    request = request_of(model, [inputs.q, *inputs.new_tokens()], indices, max(work.lengths))
    return Prepared(
        partial(request.infer, share_outputs=True),
        lambda _: torch.from_numpy(request.get_output_tensor().data).view(real),
    )


def contenders(dtype: torch.dtype) -> Iterator[Contender]:
    has_bfloat16 = "BF16" in ov.Core().get_property("CPU", "OPTIMIZATION_CAPABILITIES")
    real = torch.bfloat16 if has_bfloat16 and dtype != torch.float32 else torch.float32
    wide = KVFormat(real if real.itemsize == dtype.itemsize else torch.float16)
    # Its 8-bit cache gave wrong answers for keys of 576 channels and values of 512.
    for format, features in [(wide, ["latent", "value_dim"]), (INT8, [])]:
        variant = f"{PRECISIONS[real]}, cache of {PRECISIONS[format.dtype]}"
        paged, enters = partial(prepare, real=real, format=format), offering(*USUAL, "mixed", *features)
        yield Contender("OpenVINO", variant, format, paged, enters, with_own_threads)

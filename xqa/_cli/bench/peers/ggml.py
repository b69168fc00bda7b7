"""ggml, llama.cpp's tensor library, through the `ggml-python` package."""

import ctypes
import weakref
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import ggml
import torch
from torch import Tensor

from xqa import KVFormat
from xqa._cli.bench.contenders import Contender, Prepared, offering
from xqa._cli.bench.inputs import INT8
from xqa._cli.bench.peers import sdpa

TYPES = {"F16": KVFormat(torch.float16), "BF16": KVFormat(torch.bfloat16), "F32": KVFormat(torch.float32), "Q8_0": INT8}
HEADERS_BYTES = 1 << 20  # of a context, for its tensors' headers and its graph


class Graph:
    """A context, which owns the tensors in it. `graph.name(...)` calls `ggml_name` on it."""

    def __init__(self, data_bytes: int) -> None:
        self._context = ggml.ggml_init(ggml.ggml_init_params(data_bytes + HEADERS_BYTES, None, False))
        weakref.finalize(self, ggml.ggml_free, self._context)

    def __getattr__(self, name: str) -> Any:
        return partial(getattr(ggml, f"ggml_{name}"), self._context)

    def tensor(self, values: Tensor, type_name: str) -> Any:
        floats = values.float().contiguous()
        type_id, dim = getattr(ggml, f"GGML_TYPE_{type_name}"), values.shape[-1]
        tensor = self.new_tensor_4d(type_id, *reversed(values.shape))
        source = ctypes.cast(floats.data_ptr(), ctypes.POINTER(ctypes.c_float))
        ggml.ggml_quantize_chunk(type_id, source, ggml.ggml_get_data(tensor), 0, floats.numel() // dim, dim, None)
        return tensor

    def planned(self, out: Any, arrange: Callable[[Tensor], Tensor]) -> Prepared:
        graph = self.new_graph()
        ggml.ggml_build_forward_expand(graph, out)
        plan = ggml.ggml_graph_plan(graph, torch.get_num_threads())
        scratch = (ctypes.c_uint8 * plan.work_size)()
        plan.work_data = scratch  # which the plan then keeps alive

        def result(_: Any) -> Tensor:
            shape = torch.Size(reversed(out.contents.ne))
            data = (ctypes.c_float * shape.numel()).from_address(ggml.ggml_get_data(out))
            return arrange(torch.frombuffer(data, dtype=torch.float32).view(shape).clone())

        return Prepared(lambda: (ggml.ggml_graph_compute(graph, plan), self), result)  # which keeps the context alive


def attention(q: Tensor, k: Tensor, v: Tensor, *, type_name: str, fused: bool) -> Prepared:
    """llama.cpp's two graphs: `flash_attn_ext`, and products around a softmax, for which V is stored transposed.

    Queries are folded, which llama.cpp does not do, and which makes the products up to twice as fast.
    """
    (_, q_len, _, dim), length = q.shape, k.shape[2]
    rows = sdpa.fold(q, k.shape[1])
    positions = torch.arange(length - q_len, length).repeat_interleave(rows.shape[2] // q_len)
    logits = rows.shape[:3].numel() * length
    floats = 3 * rows.numel() + len(positions) * length * (q_len > 1) + (0 if fused else logits)
    graph = Graph(4 * (floats + k.numel() + v.numel()))

    queries, keys = graph.tensor(rows, "F32"), graph.tensor(k, type_name)
    mask = graph.tensor((torch.arange(length) <= positions[:, None]).log()[None, None], "F16") if q_len > 1 else None
    if fused:
        out = graph.flash_attn_ext(queries, keys, graph.tensor(v, type_name), mask, dim**-0.5, 0, 0)
        ggml.ggml_flash_attn_ext_set_prec(out, ggml.GGML_PREC_F32)
        return graph.planned(out, lambda out: sdpa.unfold(q_len, out.transpose(1, 2)))
    weights = graph.soft_max_ext_inplace(graph.mul_mat(keys, queries), mask, dim**-0.5, 0)
    return graph.planned(graph.mul_mat(graph.tensor(v.mT, type_name), weights), partial(sdpa.unfold, q_len))


def contenders(dtype: torch.dtype) -> Iterator[Contender]:
    """It has no blocks to share a prefix in, and a prefill's products would hold all of its logits."""
    wide = dtype == torch.float32
    graphs = [(False, name) for name in (["F32"] if wide else ["BF16", "F16"])]
    for fused, type_name in [*graphs, (True, "F32" if wide else "F16"), (True, "Q8_0")]:
        variant = f"{'flash_attn_ext' if fused else 'two products'}, {type_name}"
        prepare = partial(sdpa.prepare, form=partial(attention, type_name=type_name, fused=fused))
        enters = offering("drafts", "mixed", "latent", "value_dim", *["prefill"] * fused)
        yield Contender("ggml", variant, TYPES[type_name], prepare, enters)

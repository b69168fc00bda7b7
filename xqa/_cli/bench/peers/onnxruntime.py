"""ONNX Runtime's GroupQueryAttention, which also appends the new tokens. The `onnx` package builds its model."""

from collections.abc import Iterator
from functools import cache, partial
from typing import Any

import onnxruntime as ort
import torch
from onnx import TensorProto, helper
from torch import Tensor

from xqa import KVFormat
from xqa._cli.bench.contenders import Contender, Prepared, offering, with_own_threads
from xqa._cli.bench.inputs import INT8, scale_of
from xqa._cli.bench.peers import sdpa

INPUTS = ["query", "key", "value", "past_key", "past_value", "seqlens_k", "total_sequence_length"]
OUTPUTS = ["output", "present_key", "present_value"]
SCALES = ["k_scale", "v_scale"]


@cache
def session_for(heads: int, kv_heads: int, format: KVFormat, threads: int) -> Any:
    real = TensorProto.FLOAT16 if format.dtype == torch.float16 else TensorProto.FLOAT
    stored = TensorProto.INT8 if format.is_narrow else real

    def declared(names: list[str], element_types: list[int]) -> list[Any]:
        return [helper.make_tensor_value_info(*each, None) for each in zip(names, element_types, strict=True)]

    names, attributes, scales = INPUTS, dict[str, Any](num_heads=heads, kv_num_heads=kv_heads), []
    if format.is_narrow:
        names = [*INPUTS, *[""] * 5, *SCALES]
        attributes |= {"k_quant_type": "PER_TENSOR", "v_quant_type": "PER_TENSOR", "kv_cache_bit_width": 8}
        scales = [helper.make_tensor(name, TensorProto.FLOAT, [1], [scale_of(format)]) for name in SCALES]
    node = helper.make_node("GroupQueryAttention", names, OUTPUTS, domain="com.microsoft", **attributes)
    inputs = declared(INPUTS, [real] * 3 + [stored] * 2 + [TensorProto.INT32] * 2)
    graph = helper.make_graph([node], "attention", inputs, declared(OUTPUTS, [real, stored, stored]), scales)
    model = helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("com.microsoft", 1)])

    options = ort.SessionOptions()
    options.intra_op_num_threads = threads
    options.add_session_config_entry("session.force_spinning_stop", "1")  # between runs, not within one
    return ort.InferenceSession(model.SerializeToString(), options, providers=["CPUExecutionProvider"])


def one_call(q: Tensor, k: Tensor, v: Tensor, *, format: KVFormat) -> Prepared:
    """Past and present are bound to one buffer, so the cache is not copied."""
    (batch, q_len, heads, _), (_, kv_heads, length, _) = q.shape, k.shape
    session = session_for(heads, kv_heads, format, torch.get_num_threads())
    new = [q, *(each[:, :, -q_len:].transpose(1, 2) for each in (k, v))]
    new = [each.flatten(2).to(torch.float32 if format.is_narrow else format.dtype).contiguous() for each in new]
    caches = [(each / scale_of(format)).to(format.dtype) for each in (k, v)]
    lengths = [torch.full((batch,), length - 1, dtype=torch.int32), torch.tensor([length], dtype=torch.int32)]
    out = torch.empty_like(new[0])

    tensors = [*new, *caches, *lengths, out, *caches]
    binding, arrays = session.io_binding(), [tensor.numpy() for tensor in tensors]
    for name, array in zip([*INPUTS, *OUTPUTS], arrays, strict=True):
        bind = binding.bind_input if name in INPUTS else binding.bind_output
        bind(name, "cpu", 0, array.dtype.type, array.shape, array.ctypes.data)
    return Prepared(lambda: (session.run_with_iobinding(binding), tensors), lambda _: out.view(q.shape))


def attention(q: Tensor, k: Tensor, v: Tensor, *, format: KVFormat) -> Prepared:
    """With several new tokens it takes one request at a time."""
    step = len(q) if q.shape[1] == 1 else 1
    parts = zip(q.split(step), k.split(step), v.split(step), strict=True)
    return sdpa.one_after_another([one_call(*part, format=format) for part in parts])


def contenders(dtype: torch.dtype) -> Iterator[Contender]:
    enters = offering("drafts", "prefill", "mixed")  # it has no blocks to share a prefix in
    formats = {"fp32": KVFormat(torch.float32), "INT8": INT8}
    if dtype != torch.float32:
        formats["fp16"] = KVFormat(torch.float16)
    for variant, format in formats.items():
        prepare = partial(sdpa.prepare, form=partial(attention, format=format))
        yield Contender("ONNX Runtime", variant, format, prepare, enters, with_own_threads)

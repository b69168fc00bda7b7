"""What the drop-in calls' tests share. Nothing here calls xqa."""

import inspect
import math

import torch

FP8 = torch.float8_e4m3fn
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])


def signature(function):
    """The parameters without their annotations, as `a b c=1`."""
    parameters = inspect.signature(function).parameters.values()
    return " ".join(str(parameter.replace(annotation=parameter.empty)).replace(" ", "") for parameter in parameters)


def ints(values):
    return torch.tensor(values, dtype=torch.int32)


def offsets_of(counts):
    return ints([0, *counts]).cumsum(0).int()


def from_e2m1(packed):
    return torch.stack([E2M1[packed.int() & 15], E2M1[packed.int() >> 4]], dim=-1).flatten(-2)


def scaled(values, scales):
    """Each group of channels times its scale."""
    return (values.float().unflatten(-1, (scales.shape[-1], -1)) * scales.float()[..., None]).flatten(-2)


def ahead_of(queries, keys):
    """How far each key lies after each query, when the last query is at the last key."""
    return torch.arange(keys) - torch.arange(keys - queries, keys)[:, None]


def attend(q, k, v, seen, scale, softcap=0.0, bias=0.0, sinks=None):
    """One request in float64: q [queries, heads, dim], k and v [keys, kv_heads, dim], seen [queries, keys].

    Returns the output, and the lse as [heads, queries].
    """
    k, v = (x.double().repeat_interleave(q.shape[1] // x.shape[1], dim=1) for x in (k, v))
    logits = torch.einsum("qhd,khd->hqk", q.double(), k) * scale
    logits = (softcap * (logits / softcap).tanh() if softcap else logits) + bias
    logits = logits.masked_fill(~seen, -math.inf)
    lse = logits.logsumexp(dim=-1)
    if sinks is not None:
        lse = lse.logaddexp(sinks.double()[:, None])
    return torch.einsum("hqk,khd->qhd", (logits - lse[..., None]).exp().nan_to_num(0), v).float(), lse.float()


def assert_near(actual, expected):
    """For a result in bfloat16: a rounding of the weights, and one of the result."""
    torch.testing.assert_close(actual.float(), expected, rtol=2**-7, atol=2**-8 * float(expected.abs().max()))


def assert_compiles_whole(step, inputs_for):
    """`step` gives its eager results and writes, from one graph for any batch."""
    compiled = torch.compile(step, backend="aot_eager", fullgraph=True, dynamic=True)
    for batch, stance in ((3, "default"), (5, "fail_on_recompile")):
        inputs = inputs_for(batch)
        twins = [tensor.clone() for tensor in inputs]
        with torch.compiler.set_stance(stance):
            torch.testing.assert_close(compiled(*inputs), step(*twins))
        assert all(map(torch.equal, inputs, twins))


def packed_tokens(size, blocks, block_size, cache_format=None):
    """A random cache of DeepSeek's tokens of `size` bytes, with room between its blocks, and the keys that it holds."""
    shape = blocks, block_size, 1
    count, groups = {656: (512, 4), 584: (448, 7), 528: (512, 16), 288: (256, 32)}[size]
    groups = 4 if cache_format == "v3.2-no-rope" else groups
    values, rotary = torch.randn(*shape, count).to(FP8), torch.randn(*shape, 64).bfloat16()
    scales = (2.0 ** torch.randint(-2, 2, (*shape, groups))).to(torch.float8_e8m0fnu)
    if groups == 4:
        scales = torch.rand(*shape, groups) + 0.5
    if size == 288:
        values, scales = torch.randint(256, (*shape, count), dtype=torch.uint8), torch.rand(*shape, groups).to(FP8)
    keys = scaled(from_e2m1(values) if size == 288 else values, scales)

    def joined(*parts):
        return torch.cat([part.view(torch.uint8) for part in parts], dim=-1)

    if size == 584:
        spare = torch.full((*shape, 1), 255, dtype=torch.uint8)
        stored = joined(joined(values, rotary).flatten(1), joined(scales, spare).flatten(1))
    elif cache_format == "v4.1-split":
        stored = joined(values.flatten(1), scales.flatten(1))
    else:
        stored = joined(values, scales, *[rotary] * (size == 656)).flatten(1)
    cache = torch.nn.functional.pad(stored, (0, 64), value=255)[:, :-64].view(*shape, size)
    return cache, torch.cat([keys, rotary.float()], dim=-1) if size in (656, 584) else keys

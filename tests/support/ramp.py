"""K = 0 and V[t] = t, so that attention over n tokens gives exactly (n - 1) / 2."""

import torch

import xqa
from support.isolation import Log


def ramp_inputs(lengths, *, slots=16, heads=1, kv_heads=1, dim=64, q_len=1, device="cpu", dtype=torch.bfloat16):
    batch = len(lengths)
    v = torch.arange(slots, device=device).view(slots, 1).expand(batch, kv_heads, slots, dim).to(dtype).contiguous()
    q = torch.ones(batch, q_len, heads, dim, dtype=dtype, device=device)
    seq_lens = torch.tensor(lengths, dtype=torch.int32, device=device)
    return q, xqa.KVLinearBuffer(torch.zeros_like(v), v, layout="HND"), seq_lens


def value_of_each(out):
    """The one value that fills each request's output."""
    values = out.flatten(1).float().cpu()
    assert (values == values[:, :1]).all(), values
    return values[:, 0].tolist()


def ramp(impl, **options):
    """2.0, if all is well."""
    return value_of_each(xqa.decode_attention(*ramp_inputs([5]), impl=impl, **options))[0]


def logged_ramp():
    """The JIT's answer, with how many kernels it compiled and what it warned of."""
    log = Log()
    return ramp("jit"), len(log.compilations), log.warnings


if __name__ == "__main__":
    print(xqa.explain(*ramp_inputs([5])).kernel)
    for dtype in (torch.float32, torch.float16, torch.bfloat16):
        print(*value_of_each(xqa.decode_attention(*ramp_inputs([5], dtype=dtype))))

"""Plain attention, which checks xqa's results and stands in for the prefill kernel that vLLM has only on a GPU."""

import inspect
import runpy
from itertools import pairwise
from pathlib import Path
from types import SimpleNamespace

import torch
import vllm


def attention(q, k, v, scale, window=None, softcap=None, alibi_slopes=None, sinks=None):
    """One causal request, as `[tokens, heads, dim]`. The queries are its last tokens."""
    k, v = (half.float().repeat_interleave(q.shape[1] // half.shape[1], dim=1) for half in (k, v))
    logits = torch.einsum("qhd,khd->hqk", q.float(), k) * scale
    distance = torch.arange(len(k) - len(q), len(k))[:, None] - torch.arange(len(k))
    if softcap:
        logits = softcap * torch.tanh(logits / softcap)
    if alibi_slopes is not None:
        logits -= torch.as_tensor(alibi_slopes)[:, None, None] * distance
    logits.masked_fill_((distance < 0) | (distance >= (window or len(k))), -torch.inf)
    total = logits.logsumexp(-1, keepdim=True)
    if sinks is not None:
        total = total.logaddexp(sinks[:, None, None])
    return torch.einsum("hqk,khd->qhd", (logits - total).exp(), v)


def flash_attention(call):
    starts, lengths = call.cu_seqlens_q.tolist(), call.seqused_k.tolist()
    assert call.causal and (starts[0], starts[-1]) == (0, len(call.q))
    assert call.max_seqlen_q >= call.cu_seqlens_q.diff().max() and call.max_seqlen_k >= max(lengths)
    assert call.cu_seqlens_q.dtype == call.seqused_k.dtype == call.block_table.dtype == torch.int32
    window = call.window_size and call.window_size[0] + 1
    for (first, end), length, blocks in zip(pairwise(starts), lengths, call.block_table, strict=True):
        k, v = (half[blocks].flatten(0, 1)[:length] for half in (call.k, call.v))
        options = call.softmax_scale, window, call.softcap, call.alibi_slopes, call.s_aux
        call.out[first:end] = attention(call.q[first:end], k, v, *options)


def pretend_to_be_on_cuda(monkeypatch, flash_version=3):
    """Returns a list that gets the query lengths of each call of a prefill kernel."""
    from vllm.v1.attention.backends import fa_utils
    from vllm.v1.attention.backends.mla.prefill.cpu_sdpa import CPUSDPAMLAPrefillBackend

    from xqa.integrations.vllm import _prefill

    # The package refuses to load without its kernels, but this file of it does not.
    interface = runpy.run_path(str(Path(vllm.__file__).parent / "vllm_flash_attn/flash_attn_interface.py"))
    signature, handed_over = inspect.signature(interface["flash_attn_varlen_func"]), []

    def flash_attn_varlen_func(**arguments):
        bound = signature.bind(**arguments)
        bound.apply_defaults()
        handed_over.append(arguments["cu_seqlens_q"].diff().tolist())
        flash_attention(SimpleNamespace(**bound.arguments))

    def latent_prefill(self, *, run=CPUSDPAMLAPrefillBackend.run_prefill_new_tokens, **arguments):
        handed_over.append(self._prefill_metadata.query_start_loc.diff().tolist())
        return run(self, **arguments)

    def get_flash_attn_version(*, real=fa_utils.get_flash_attn_version, **needs):
        inspect.signature(real).bind(**needs)
        return flash_version

    monkeypatch.setattr(_prefill, "current_platform", SimpleNamespace(is_cuda=lambda: True))
    monkeypatch.setattr(fa_utils, "get_flash_attn_version", get_flash_attn_version)
    monkeypatch.setattr(fa_utils, "flash_attn_varlen_func", flash_attn_varlen_func, raising=False)
    monkeypatch.setattr(CPUSDPAMLAPrefillBackend, "run_prefill_new_tokens", latent_prefill)
    return handed_over

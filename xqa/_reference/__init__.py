"""Decode attention in plain PyTorch, for any device. It takes a call whose arguments the core has checked.

Like the GPU kernels, it stays inside its tensors whatever the indices hold, and gives a faulty request NaN.
"""

import math

import torch

from xqa._dispatch.call import DEFAULTS, Call
from xqa._numbers import narrowed
from xqa._reference.attention import attend, score
from xqa._reference.batch import Batch
from xqa._reference.cache import Arguments, Cache, scale_tensor
from xqa._reference.new_tokens import append, is_past_rope_tables, rotated
from xqa._torch.private import without_autocast


def run(given: Call) -> None:
    call = Arguments(**DEFAULTS | given)
    with torch.no_grad(), without_autocast():
        cache = Cache(call)
        batch = Batch(call, cache)
        if call.k is not None:
            append(call, cache, batch)
        if call.q is None:
            return

        q = rotated(call, batch, call.q)
        if call.scores is not None:
            scores = score(call, cache, batch, q)
            scores.masked_fill_(batch.per_token(batch.faulty, padding=False)[:, None, None], math.nan)
            call.scores.copy_(scores.reshape(call.scores.shape))
            return

        out, lse = attend(call, cache, batch, q)
        faulty = batch.per_token(batch.faulty, padding=False)
        faulty |= (batch.token_numbers() >= 0) & is_past_rope_tables(call)
        out = out / scale_tensor(call.out_scale, call.out_scales, out.device)
        out.masked_fill_(faulty[:, None, None], math.nan)
        call.out.copy_(narrowed(out, call.out.dtype).view(call.out.shape))
        if call.lse is not None:
            lse = lse.masked_fill_(faulty[:, None], math.nan).view(call.q.shape[:-1])
            call.lse.copy_(lse.nan_to_num_(math.nan, math.inf, math.inf).mT if call.flash_lse else lse)

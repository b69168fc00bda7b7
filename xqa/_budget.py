"""Choosing the tokens that a decode step reads, from two points that stand for each small block of keys."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from xqa._attention import attention_scores, decode_attention
from xqa._formats import Encoded, KVFormat
from xqa._options import Impl

_BLOCK = 6  # longer blocks lose single tokens that a head wants, and shorter ones take longer to weigh
_PART = 128  # blocks that a CPU summarises at once, so that their float32 copies stay small


class KeySummaries(NamedTuple):
    """For each block of keys, the two ends of the line along which they differ most."""

    points: Tensor  # int8 [batch, kv_heads, 2 * blocks, dim]
    scales: Tensor  # one for each point
    origin: Tensor  # an early block's mean, so that what all keys have in common takes none of the points' bits
    tokens: int  # in these blocks

    def select(self, rows: Tensor | slice, tokens: int) -> "KeySummaries":
        """Those of these rows, without the blocks that reach past so many tokens."""
        blocks = min(max(tokens, 0), self.tokens) // _BLOCK
        kept = rows, slice(None), slice(2 * blocks)
        return KeySummaries(self.points[kept], self.scales[kept], self.origin[rows], blocks * _BLOCK)


def summarize_keys(keys: Tensor, earlier: KeySummaries | None = None) -> KeySummaries:
    """Of each full block of `[batch, kv_heads, tokens, dim]` keys. With `earlier`, they begin at `earlier.tokens`."""
    if keys.dim() != 4 or keys.dtype.itemsize < 2 or not keys.is_floating_point():
        raise ValueError(f"keys must be floats [batch, kv_heads, tokens, dim], not {keys.dtype}{[*keys.shape]}")
    if earlier is not None and keys[:, :, :0].shape != earlier.points[:, :, :0].shape:
        raise ValueError(f"keys {[*keys.shape]} cannot extend earlier summaries of {[*earlier.points.shape]}")
    by_block = keys[:, :, : keys.shape[2] // _BLOCK * _BLOCK].unflatten(2, (keys.shape[2] // _BLOCK, _BLOCK))
    parts = [by_block] if torch.compiler.is_compiling() else by_block.split(_PART if keys.is_cpu else 16 * _PART, dim=2)
    means = [part.mean(dim=3, keepdim=True, dtype=torch.float32) for part in parts]
    origin = _first_usual(torch.cat(means, dim=2)) if earlier is None else earlier.origin
    encoded: list[Any] = [] if earlier is None else [earlier]
    for part, mean in zip(parts, means, strict=True):
        exact = (mean - origin + _ends(part - mean)).flatten(2, 3).nan_to_num(0, 0, 0)  # padding may be NaN
        encoded.append(KVFormat.NAMED["int8-scaled"].encode(exact))
    points, scales = (torch.cat([each[field] for each in encoded], dim=2) for field in (0, 1))
    return KeySummaries(points, scales, origin, points.shape[2] // 2 * _BLOCK)


def _first_usual(means: Tensor) -> Tensor:
    """The first block's that is not padding, which differs from the next block's either not at all or far too much."""
    means = torch.nn.functional.pad(means.nan_to_num(0, 0, 0), (0, 0, 0, 0, 0, 2))  # there may be no block
    steps = means.diff(dim=2).abs().amax(dim=4, keepdim=True)
    steps = steps.where(steps > 0, torch.inf)
    return means.take_along_dim((steps <= 64 * steps.amin(dim=2, keepdim=True)).max(dim=2, keepdim=True).indices, dim=2)


def _ends(deviations: Tensor) -> Tensor:
    """The two outermost of `[..., tokens, dim]` along their principal axis, projected on it."""
    unit = deviations / deviations.norm(dim=(-2, -1), keepdim=True).clamp(min=1e-30)
    products = unit @ unit.mT
    outlier = products.take_along_dim(products.diagonal(dim1=-2, dim2=-1).argmax(dim=-1)[..., None, None], dim=-2)
    shares = torch.nn.functional.normalize(outlier @ products @ products, dim=-1)  # by power iteration
    return torch.stack([shares.amax(dim=-1), shares.amin(dim=-1)], dim=-2) * (shares @ deviations)


def choose_tokens(
    q: Tensor,
    summaries: KeySummaries,
    seq_lens: Tensor,
    budget: int,
    *,
    seq_starts: Tensor | None = None,
    mask: Tensor | None = None,
    causal: bool = True,
    scale: float | None = None,
    impl: Impl = "auto",
) -> Tensor:
    """The `token_indices` of each query's first tokens, its newest, and the blocks that it is likely to weigh most.

    They are int32 `[*q.shape[:-2], kv_heads, budget]`, and a query that sees a run of no more tokens gets them all.
    `summaries` may lack the newest `budget // 8` tokens. The rest is as in `decode_attention`, with `q` not packed.
    """
    if type(budget) is not int or budget < 2:
        raise ValueError(f"budget must be a number of tokens, 2 or more, not {budget!r}")
    if not isinstance(summaries, KeySummaries) or not isinstance(seq_lens, Tensor):
        raise TypeError("summaries must be what summarize_keys gave, and seq_lens a torch.Tensor")
    if mask is not None and mask.dim() != q.dim():
        raise ValueError(f"mask must have as many dimensions as q, not {[*mask.shape]}")
    batch, kv_heads, points, dim = summaries.points.shape
    if q.dim() not in (3, 4) or not len(q) == batch == len(seq_lens) or q.shape[-1] != dim or q.shape[-2] % kv_heads:
        raise ValueError(f"q {[*q.shape]}, summaries {[*summaries.points.shape]} and seq_lens are not of one call")
    is_single = q.dim() == 3
    if is_single:
        q, mask = q[:, None], None if mask is None else mask[:, None]
    size = _BLOCK if budget >= 4 * _BLOCK else 1  # a list is made of runs of so many tokens
    runs = budget // size
    chosen = min(runs - runs // 6 - 3, points // 2) if size > 1 else 0  # the others are the first and the newest
    numbers = torch.arange(max(runs + size, points, q.shape[1]), dtype=torch.int32, device=q.device)
    starts: Any = 0 if seq_starts is None else seq_starts.int().view(-1, 1, 1, 1)
    behind = q.shape[1] - numbers[: q.shape[1], None, None] if causal and q.shape[1] > 1 else 1
    lasts = seq_lens.int().view(-1, 1, 1, 1) - behind
    if mask is not None:
        tokens = torch.arange(mask.shape[3], dtype=torch.int32, device=q.device)
        mask = mask.amax(dim=2, keepdim=True)
        mask = (mask > -1e4 if mask.is_floating_point() else mask) & (starts <= tokens) & (tokens <= lasts)
        starts, lasts = mask.max(dim=3, keepdim=True).indices, (mask * tokens).amax(dim=3, keepdim=True)

    first, places = starts // size, numbers[: runs + 1]  # one more run, past the end, fills the list
    listed = (lasts // size - (runs - 1) + places).expand(*q.shape[:2], kv_heads, -1).contiguous()
    listed[..., :1] = first
    if chosen:
        blocks = numbers[:points] >> 1
        between = (blocks > first) & (blocks < listed[:, :, :1, 1 + chosen, None])
        if mask is not None:
            padded = torch.nn.functional.pad(mask, (0, summaries.tokens - mask.shape[3]))
            between &= padded.unflatten(3, (-1, size)).any(dim=4)[..., blocks]
        sample = numbers[: points : 2 * (chosen // 8 + 1)].expand(*q.shape[:2], -1)
        weights = _weights(q, summaries, sample, mask=between, causal=False, scale=scale, impl=impl)
        weights, best = weights.topk(chosen, sorted=False)
        listed[..., 1 : 1 + chosen] = best.where(weights > 0, -1)
    listed = torch.where(lasts - starts < budget, starts + size * places, size * listed).int()
    listed = (listed[..., None] + numbers[:size]).flatten(3)[..., :budget]
    return listed[:, 0] if is_single else listed


def _weights(q: Tensor, summaries: KeySummaries, sample: Tensor, **options: Any) -> Tensor:
    """The attention that each block's points get. Each head's is relative to what it gives the `sample` of points."""
    points, scales = summaries[:2]
    kv = KVFormat.cache(Encoded(points, scales), Encoded(points[..., :16], scales), layout="HND", single_use=True)
    counts = q.new_full(q.shape[:1], points.shape[2], dtype=torch.int32)
    _, lse = decode_attention(q, kv, counts, token_indices=sample, return_lse=True, **options)
    scores = attention_scores(q, kv, counts, lse, **options)
    return scores[..., 0::2] + scores[..., 1::2]

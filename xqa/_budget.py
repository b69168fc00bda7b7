"""Choosing the tokens that a decode step reads, from a few points that stand for each window's clusters of keys."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from xqa._attention import attention_scores, decode_attention
from xqa._formats import Encoded, KVFormat
from xqa._options import Impl

_LONGEST_WINDOW = 256  # longer ones lost single tokens that a head wants
_PART = 1 << 21  # floats that a CPU works on at once while it summarises; a GPU takes more
_SAMPLE = 64  # points that tell how large a head's logits run


class KeySummaries(NamedTuple):
    """The keys of each whole window, in clusters. An unusual key has one to itself, so that no mean can hide it."""

    points: Tensor  # int8 [batch, kv_heads, clusters, dim], their means
    scales: Tensor  # one for each point
    clusters: Tensor  # int64 [batch, kv_heads, block size, blocks], each token's
    origin: Tensor  # a mean of early keys, so that what all have in common takes none of the points' bits
    budget: int

    @property
    def tokens(self) -> int:
        return self.clusters.shape[2] * self.clusters.shape[3]

    @property
    def window(self) -> int:
        return _sizes(self.budget)[0]

    def select(self, rows: Tensor | slice, tokens: int) -> "KeySummaries":
        """Those of these rows, without the windows that reach past so many tokens."""
        window, points, block = _sizes(self.budget)
        windows = max(tokens, 0) // window
        kept = rows, slice(None), slice(windows * points)
        clusters = self.clusters[rows, :, :, : windows * window // block].contiguous()
        return KeySummaries(self.points[kept], self.scales[kept], clusters, self.origin[rows], self.budget)


def _sizes(budget: int) -> tuple[int, int, int]:
    """A window's tokens and points, and a block's tokens. The newest tokens, which are always read, fill a window."""
    window = min(max(budget // 48 * 8, 8), _LONGEST_WINDOW)
    return window, min(window // 2, 32 + window // 8), 8 if window == _LONGEST_WINDOW else 4


def summarize_keys(keys: Tensor, budget: int, earlier: KeySummaries | None = None) -> KeySummaries:
    """Of `[batch, kv_heads, tokens, dim]` keys, for that budget. With `earlier`, they begin at `earlier.tokens`."""
    if type(budget) is not int or budget < 2:
        raise ValueError(f"budget must be a number of tokens, 2 or more, not {budget!r}")
    if keys.dim() != 4 or keys.dtype.itemsize < 2 or not keys.is_floating_point():
        raise ValueError(f"keys must be floats [batch, kv_heads, tokens, dim], not {keys.dtype}{[*keys.shape]}")
    if earlier is not None and (keys[:, :, :0].shape, budget) != (earlier.points[:, :, :0].shape, earlier.budget):
        found = f"{[*earlier.points.shape]} for {earlier.budget}"
        raise ValueError(f"keys {[*keys.shape]} for a budget of {budget} cannot extend earlier summaries of {found}")
    window, count, block = _sizes(budget)
    windows = keys.detach()[:, :, : keys.shape[2] // window * window].unflatten(2, (keys.shape[2] // window, window))
    floats = keys.shape[0] * keys.shape[1] * window * (window + keys.shape[3])  # of a window: distances and keys
    step = _PART * (1 if keys.is_cpu else 16) // max(floats, 1) + 1
    parts = [windows] if torch.compiler.is_compiling() else windows.split(step, dim=2)
    if earlier is None or not earlier.tokens:
        means = [part.unflatten(3, (window // 8, 8)).mean(dim=4, dtype=torch.float32) for part in parts]
        origin = _first_usual(torch.cat(means, dim=2).flatten(2, 3))
    else:
        origin = earlier.origin

    pieces: list[Any] = [] if earlier is None else [(earlier.points, earlier.scales, earlier.clusters)]
    done = 0 if earlier is None else earlier.points.shape[2]
    for part in parts:
        points, clusters = _cluster((part - origin[:, :, None]).nan_to_num(0, 0, 0).clamp(-1e15, 1e15), count)
        clusters = clusters + done + count * torch.arange(part.shape[2], device=keys.device)[:, None]
        encoded = KVFormat.NAMED["int8-scaled"].encode(points.flatten(2, 3))
        pieces.append((encoded.data, encoded.scales, clusters.unflatten(3, (window // block, block)).flatten(2, 3).mT))
        done += part.shape[2] * count
    all_points, all_scales, all_clusters = zip(*pieces, strict=True)
    clusters = torch.cat(all_clusters, dim=3).contiguous()
    return KeySummaries(torch.cat(all_points, dim=2), torch.cat(all_scales, dim=2), clusters, origin, budget)


def _first_usual(means: Tensor) -> Tensor:
    """The first that is not of padding, which differs from the next either not at all or far too much."""
    means = torch.nn.functional.pad(means.nan_to_num(0, 0, 0), (0, 0, 0, 2))  # there may be none
    steps = means.diff(dim=2).abs().amax(dim=3, keepdim=True)
    steps = steps.where(steps > 0, torch.inf)
    return means.take_along_dim((steps <= 64 * steps.amin(dim=2, keepdim=True)).max(dim=2, keepdim=True).indices, dim=2)


def _cluster(keys: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """So many means of `[..., tokens, dim]`, and each key's. They gather round the keys that no outer one is near."""
    distances = torch.cdist(keys, keys)
    ranks = distances.sum(dim=-1).argsort(stable=True).argsort()  # from the middle outwards
    novelty = distances.where(ranks[..., None, :] > ranks[..., None], torch.inf).amin(dim=-1)
    clusters = distances.take_along_dim(novelty.topk(count).indices[..., None], dim=-2).min(dim=-2).indices
    members = (clusters[..., None, :] == torch.arange(count, device=keys.device)[:, None]).to(keys.dtype)
    return members @ keys / members.sum(dim=-1, keepdim=True).clamp(min=1), clusters


def choose_tokens(
    q: Tensor,
    summaries: KeySummaries,
    seq_lens: Tensor,
    *,
    seq_starts: Tensor | None = None,
    mask: Tensor | None = None,
    causal: bool = True,
    scale: float | None = None,
    impl: Impl = "auto",
) -> Tensor:
    """The `token_indices` of each query's first tokens, its newest, and the blocks that it is likely to weigh most.

    They are int32 `[*q.shape[:-2], kv_heads, budget]`, and a query that sees a run of no more tokens gets them all.
    `summaries` may lack a `window` of the newest tokens. The rest is as in `decode_attention`, with `q` not packed.
    """
    if not isinstance(summaries, KeySummaries) or not isinstance(seq_lens, Tensor):
        raise TypeError("summaries must be what summarize_keys gave, and seq_lens a torch.Tensor")
    if mask is not None and mask.dim() != q.dim():
        raise ValueError(f"mask must have as many dimensions as q, not {[*mask.shape]}")
    batch, kv_heads, _, dim = summaries.points.shape
    if q.dim() not in (3, 4) or not len(q) == batch == len(seq_lens) or q.shape[-1] != dim or q.shape[-2] % kv_heads:
        raise ValueError(f"q {[*q.shape]}, summaries {[*summaries.points.shape]} and seq_lens are not of one call")
    is_single, budget, blocks = q.dim() == 3, summaries.budget, summaries.clusters.shape[3]
    if is_single:
        q, mask = q[:, None], None if mask is None else mask[:, None]
    window, points, block = _sizes(budget)
    size = block if budget >= 6 * block else 1  # a list is made of runs of so many tokens
    runs = budget // size
    chosen = min(runs - runs // 6 - 3, blocks) if size > 1 else 0  # the others are the first and the newest
    numbers = torch.arange(max(runs + size, blocks, q.shape[1], _SAMPLE), dtype=torch.int32, device=q.device)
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
        newest = listed[:, :, :1, 1 + chosen, None]
        between = (numbers[:blocks] > first) & (numbers[:blocks] < newest)
        if mask is not None:
            padded = torch.nn.functional.pad(mask, (0, summaries.tokens - mask.shape[3]))
            between &= padded.unflatten(3, (-1, size)).any(dim=4)
        begin, end = starts // window + 1, newest // (window // size)  # the windows that hold no padding
        sample = (end - begin) * points * numbers[:_SAMPLE].long() // _SAMPLE + begin * points
        weights = _weights(q, summaries, sample[:, :, 0], causal=False, scale=scale, impl=impl)
        weights, best = weights.where(between, -1).topk(chosen, sorted=False)
        listed[..., 1 : 1 + chosen] = best.where(weights >= 0, -1)
    listed = torch.where(lasts - starts < budget, starts + size * places, size * listed).int()
    listed = (listed[..., None] + numbers[:size]).flatten(3)[..., :budget]
    return listed[:, 0] if is_single else listed


def _weights(q: Tensor, summaries: KeySummaries, sample: Tensor, **options: Any) -> Tensor:
    """The attention that each block would get if its keys were their points. A head's is relative to its `sample`'s."""
    points, scales, clusters = summaries[:3]
    kv = KVFormat.cache(Encoded(points, scales), Encoded(points[..., :16], scales), layout="HND", single_use=True)
    counts = q.new_full(q.shape[:1], points.shape[2], dtype=torch.int32)
    _, lse = decode_attention(q, kv, counts, token_indices=sample.expand(*q.shape[:2], -1), return_lse=True, **options)
    scores = attention_scores(q, kv, counts, lse, **options)
    scores = scores.gather(3, clusters.flatten(2)[:, None].expand(-1, q.shape[1], -1, -1))
    return scores.unflatten(3, clusters.shape[2:]).sum(dim=3)

"""A description of a test problem, and seeded random ones."""

import math
import random
from dataclasses import dataclass, replace

import torch

from support.formats import E5M2, E8M0, FORMATS, FP4, FP8, WIDE, Format


@dataclass(frozen=True)
class Spec:
    seq_lens: tuple[int, ...] = (5, 70)
    q_lens: int | tuple[int, ...] = 1  # a tuple means packed queries
    padding_tokens: int = 0  # packed tokens that belong to no request
    heads: int = 8
    kv_heads: int = 2
    dim: int = 64
    v_dim: int | None = None
    values_in_keys: bool = False
    dtype: torch.dtype = torch.bfloat16
    kv_dtype: torch.dtype | None = None
    k_format: Format | None = None  # in place of kv_dtype
    v_format: Format | None = None  # by default that of K
    kv_scales: str | None = None  # "float", "tensor" or "per_head"; a narrow cache always has some
    channel_scales: bool = False  # in place of kv_scales
    fp8_out: bool = False
    out_scale: str | None = None  # "float" or "tensor"
    index_dtype: torch.dtype = torch.int32

    cache: str = "paged"  # or "linear", "beams", "cyclic", "cyclic_beams"
    layout: str = "NHD"
    block_size: int = 16
    fused: bool = False  # K and V are views of one pool, and q, k, v and out of wider tensors
    misalign: int = 0  # elements by which every vector is offset
    token_scales: str = "apart"  # or "strided"; or "inline", where a token is V, its scales, K and its scales
    spare_rows: int = 0  # in the tables and the draft mask

    seq_starts: tuple[int, ...] | None = None
    draft_mask: str | None = None  # "tree", or "any" for random bits
    scale: float | None = None
    window: int | None = None
    sink_tokens: int = 0
    causal: bool = True
    lookahead: int | None = None
    mask: str | None = None  # "bool", "bias" in the queries' dtype, or "float32"; which axes are shared is drawn
    chunk: int | None = None
    listed: int | None = None  # the length of the lists in token_indices
    lists_per_head: bool = False
    shared_prefix: int = 0
    qv: bool = False
    softcap: float | None = None
    sinks: bool = False
    alibi: bool = False
    slopes_per_request: bool = False
    table_dtype: torch.dtype = torch.float32  # of sinks, slopes and the rotary tables

    append: bool = False
    rope: str | None = None  # "half" or "interleaved"; implies append
    rotated_dim: int | None = None
    rope_positions: bool = False
    batch_invariant: bool = False
    seed: int = 0

    @property
    def counts(self):
        return [self.q_lens] * len(self.seq_lens) if isinstance(self.q_lens, int) else list(self.q_lens)

    @property
    def dims(self):
        return self.dim, self.v_dim or self.dim

    @property
    def formats(self):
        k = self.k_format or Format(self.kv_dtype)
        return [replace(form, storage=form.storage or self.dtype) for form in (k, self.v_format or k)]


# In `draw_spec`, for a field of RARE: draw a value for every seed, or for one seed in three.
SOME, MAYBE = "some", "maybe"

_ODD_FORMATS = [Format(E5M2, torch.float32, 16), Format(torch.int8, FP8, 32), Format(FP4, torch.float32)]
_FORMATS = [form for form in (*FORMATS.values(), *_ODD_FORMATS, Format(torch.int8, E8M0)) if form.exists]
RARE = {
    "k_format": _FORMATS,
    "v_format": [WIDE, WIDE, Format(FP8), *_FORMATS],
    "channel_scales": [True],
    "token_scales": ["strided", "inline"],
    "fp8_out": [True],
    "out_scale": ["float", "tensor"],
    "spare_rows": [2],
    "causal": [False],
    "chunk": [1, 3, 16, 32, 50, 128],
    "listed": [0, 1, 7, 16, 40, 64, 65, 150],
    "lists_per_head": [True],
    "shared_prefix": [1, 16, 37, 64, 150],
    "qv": [True],
    "slopes_per_request": [True],
    "rope_positions": [True],
    "lookahead": [0, 1, 3, 20],
    "mask": ["bool", "bool", "bias", "float32"],
}
ANYTHING = dict.fromkeys(RARE, MAYBE)


def tree_mask(parents):
    """A draft sees the path from itself to its root, whose parent is -1."""
    mask = torch.zeros(len(parents), len(parents), dtype=torch.bool)
    for draft in range(len(parents)):
        node = draft
        while node >= 0:
            mask[draft, node], node = True, parents[node]
    return mask


def draw_spec(seed, *, max_rows=None, **fixed):
    """Draws every option independently, but those in `fixed`. `max_rows` is the most query heads x tokens per KV head.

    Those of RARE are drawn only where `fixed` says SOME or MAYBE, as `**ANYTHING` does for all of them.
    With `max_rows`, and the types, dims, softcap, alibi, draft_mask and misalign fixed, all seeds share a GPU kernel.
    """
    rng = random.Random(seed)

    def pick(name, *choices):
        choice = rng.choice(choices)
        return fixed.get(name, choice)

    def sometimes(name, *choices):
        return pick(name, *choices, *[getattr(Spec, name)] * (2 * len(choices)))

    batch, kv_heads = rng.randint(1, 4), pick("kv_heads", 1, 2, 3)
    group, longest = rng.choice([1, 2, 3, 4, 7, 8, 17]), rng.choice([1, 1, 2, 5, 9])
    if max_rows is not None:
        group = min(group, max_rows)
        longest = max_rows // group
    packed = rng.random() < 0.4
    counts = [longest, *(rng.randint(0, longest) for _ in range(batch - 1))]
    rng.shuffle(counts)
    lengths = [rng.randint(0, rng.choice([3, 20, 70, 70, 300])) for _ in range(batch)]
    dim = pick("dim", 8, 24, 64, 72, 128)
    cache = pick("cache", "paged", "paged", "paged", "linear", "beams", "cyclic", "cyclic_beams")
    spec = Spec(
        seq_lens=tuple(lengths),
        q_lens=tuple(counts) if packed else longest,
        padding_tokens=rng.choice([0, 0, 3]) if packed else 0,
        heads=group * kv_heads,
        kv_heads=kv_heads,
        dim=dim,
        v_dim=sometimes("v_dim", 8, max(8, dim // 16 * 8)),
        values_in_keys=rng.random() < 0.15,
        dtype=pick("dtype", torch.float32, torch.float16, torch.bfloat16),
        kv_dtype=sometimes("kv_dtype", FP8, torch.int8),
        kv_scales=pick("kv_scales", None, None, "float", "tensor", "per_head"),
        index_dtype=pick("index_dtype", torch.int32, torch.int64),
        cache=cache,
        layout=pick("layout", "HND", "NHD"),
        block_size=pick("block_size", 1, 5, 16, 16, 32, 64, 100),
        fused=pick("fused", False, True),
        misalign=sometimes("misalign", 1, 2, 4),
        seq_starts=sometimes("seq_starts", tuple(rng.randint(0, length + 2) for length in lengths)),
        draft_mask=sometimes("draft_mask", "tree", "any"),
        scale=sometimes("scale", 0.2, 0.05, 0.1, -0.1, 0.0),
        window=rng.choice([1, 3, 16, 50]) if "cyclic" in cache or rng.random() < 0.4 else None,
        sink_tokens=sometimes("sink_tokens", 1, 4, 20),
        softcap=sometimes("softcap", 2.0, 30.0),
        sinks=sometimes("sinks", True),
        alibi=sometimes("alibi", True),
        table_dtype=sometimes("table_dtype", torch.float16, torch.bfloat16),
        append=pick("append", False, True),
        rope=sometimes("rope", "half", "interleaved"),
        rotated_dim=sometimes("rotated_dim", 2, 6, dim // 2),
        batch_invariant=sometimes("batch_invariant", True),
        seed=seed,
    )
    for name, choices in RARE.items():
        if fixed.get(name) in (SOME, MAYBE):
            fixed[name] = rng.choice(choices) if fixed[name] == SOME or rng.random() < 1 / 3 else getattr(Spec, name)
    return _made_valid(replace(spec, **fixed))


def _made_valid(spec):
    """Settles the pairs of options that have no meaning together."""
    k, v = spec.formats
    if spec.values_in_keys:
        v = k
    # Channels that the format cannot divide get a simpler one.
    dims = [math.gcd(*spec.dims)] * 2 if spec.values_in_keys else spec.dims
    k, v = (
        Format(
            FP8 if form.storage == FP4 and dim % 2 else form.storage,
            form.scale,
            0 if dim % (form.group or 1) else form.group,
        )
        for form, dim in zip((k, v), dims, strict=True)
    )
    changes = {"k_format": k, "v_format": v} if spec.k_format or spec.v_format else {}
    if not spec.causal:
        changes["draft_mask"] = None
    else:
        changes["lookahead"] = None
    if spec.chunk and "cyclic" in spec.cache and spec.seed % 2:
        changes["window"] = None
    if spec.shared_prefix:  # a request other than the first may be empty, as those that pad a graph are
        changes["seq_lens"] = tuple(
            0 if index > 0 and length < 2 else spec.shared_prefix + max(length, count)
            for index, (length, count) in enumerate(zip(spec.seq_lens, spec.counts, strict=True))
        )
    return replace(spec, **changes)

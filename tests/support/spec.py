"""A description of a test problem, and seeded random ones."""

import random
from dataclasses import dataclass, replace

import torch

FP8 = torch.float8_e4m3fn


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
    kv_scales: str | None = None  # "float", "tensor" or "per_head"; an 8-bit cache always has some
    index_dtype: torch.dtype = torch.int32

    cache: str = "paged"  # or "linear", "beams", "cyclic", "cyclic_beams"
    layout: str = "NHD"
    block_size: int = 16
    fused: bool = False  # K and V are views of one pool, and q, k, v and out of wider tensors
    misalign: int = 0  # elements by which every vector is offset

    seq_starts: tuple[int, ...] | None = None
    draft_mask: str | None = None  # "tree", or "any" for random bits
    scale: float | None = None
    window: int | None = None
    sink_tokens: int = 0
    softcap: float | None = None
    sinks: bool = False
    alibi: bool = False
    table_dtype: torch.dtype = torch.float32  # of sinks, slopes and the rotary tables

    append: bool = False
    rope: str | None = None  # "half" or "interleaved"; implies append
    rotated_dim: int | None = None
    batch_invariant: bool = False
    seed: int = 0

    @property
    def counts(self):
        return [self.q_lens] * len(self.seq_lens) if isinstance(self.q_lens, int) else list(self.q_lens)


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
    return replace(spec, **fixed)

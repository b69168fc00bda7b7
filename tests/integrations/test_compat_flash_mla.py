"""FlashMLA's call against its documented meaning, written out here one query at a time."""

import math

import pytest
import torch
from compat_reference import FP8, ahead_of, assert_compiles_whole, assert_near, attend, ints, packed_tokens, signature

from xqa.compat.flash_mla import flash_mla_with_kvcache, get_mla_metadata

BATCH, HEADS, BLOCKS, BLOCK = 3, 4, 9, 5
LENGTHS = ints([11, 0, 2])
TABLE = ints([[4, 0, 7], [99, 99, 99], [6, -1, -1]])
SINK = torch.tensor([2.0, math.inf, -math.inf, 30.0])


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def cache_and_keys(size, block=BLOCK, kv_heads=1, cache_format=None):
    """`size` is a packed token's bytes, or None for a cache in bfloat16."""
    if size is not None:
        return packed_tokens(size, BLOCKS, block, cache_format)
    keys = torch.randn(BLOCKS, block, kv_heads, 576).bfloat16()
    return keys, keys


def call(q, cache, table=None, lengths=None, head_dim_v=512, **options):
    metadata = get_mla_metadata(lengths, HEADS, 1)
    options.setdefault("is_fp8_kvcache", cache.element_size() == 1)
    return flash_mla_with_kvcache(q, cache, table, lengths, head_dim_v, *metadata, **options)


def reference(q, keys_seen_by, scale=None, sink=None):
    out, lse = torch.empty(*q.shape[:-1], 512), torch.empty(q.shape[:-1])
    for b, i in torch.cartesian_prod(*map(torch.arange, q.shape[:2])).tolist():
        keys = keys_seen_by(b, i)
        inputs = q[b, i, None], keys, keys[..., :512], torch.tensor(True), scale or q.shape[-1] ** -0.5
        out[b, i], lse[b, i] = attend(*inputs, sinks=sink)[0][0], attend(*inputs)[1][:, 0]
    return out, lse.masked_fill(lse == -math.inf, math.inf).mT


def check(actual, expected):
    assert actual[0].dtype == torch.bfloat16
    assert_near(actual[0], expected[0])
    torch.testing.assert_close(actual[1], expected[1], atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(("size", "kv_heads"), [(None, 1), (None, 2), (656, 1), (584, 1)])
@pytest.mark.parametrize(("q_len", "causal", "scale"), [(1, False, None), (3, False, 0.02), (3, True, None)])
def test_dense(size, kv_heads, q_len, causal, scale):
    cache, keys = cache_and_keys(size, kv_heads=kv_heads)
    q = torch.randn(BATCH, q_len, HEADS, keys.shape[-1]).bfloat16()

    def keys_seen_by(b, i):
        tokens = torch.arange(LENGTHS[b])
        tokens = tokens[ahead_of(q_len, len(tokens))[i] <= 0] if causal else tokens
        return keys[TABLE[b, tokens // BLOCK], tokens % BLOCK]

    check(call(q, cache, TABLE, LENGTHS, causal=causal, softmax_scale=scale), reference(q, keys_seen_by, scale))


def lists(places, count):
    """Places in any order, some twice, among gaps. One query has none."""
    indices = torch.randint(-places // 3, places, (BATCH, 2, count), dtype=torch.int32).clamp(min=-1)
    indices[1, 0] = -1
    return indices


@pytest.mark.parametrize("sink", [None, SINK])
@pytest.mark.parametrize("cut", [False, True])
@pytest.mark.parametrize(
    ("size", "extra_size", "cache_format"),
    [(None, None, None), (656, None, None), (584, None, None), (584, 584, None), (528, None, "v3.2-no-rope")]
    + [(528, extra, name) for extra in (528, 288) for name in ("v4.1-interleaved", "v4.1-split")],
)
def test_sparse(size, extra_size, cache_format, cut, sink):
    cache, keys = cache_and_keys(size, cache_format=cache_format)
    q, indices = torch.randn(BATCH, 2, HEADS, keys.shape[-1]).bfloat16(), lists(BLOCKS * BLOCK, 12)
    options = {"indices": indices, "topk_length": ints([12, 5, 0]) if cut else None, "attn_sink": sink}
    options["cache_format"] = cache_format
    sources = [(keys, indices, options["topk_length"])]
    if extra_size:
        extra, extra_keys = cache_and_keys(extra_size, block=2, cache_format=cache_format)
        sources.append((extra_keys, lists(BLOCKS * 2, 7), ints([0, 7, 3]) if cut else None))
        options |= {
            "extra_k_cache": extra,
            "extra_indices_in_kvcache": sources[1][1],
            "extra_topk_length": sources[1][2],
        }

    def keys_seen_by(b, i):
        listed = [(keys, places[b, i, : counts[b] if cut else None]) for keys, places, counts in sources]
        return torch.cat([keys.flatten(0, 1)[places[places >= 0]] for keys, places in listed])

    check(call(q, cache.view(FP8) if size else cache, **options), reference(q, keys_seen_by, sink=sink))


def test_parts_are_rounded_only_once_they_are_merged():
    """The two means are 1 + 2**-8 and 1 + 2**-7. Rounded first, they would give 1."""
    cache = (1 + 2**-7 * torch.tensor([0, 1, 1, 1])).bfloat16().view(2, 2, 1, 1).repeat(1, 1, 1, 576)
    q, places = torch.zeros(1, 1, HEADS, 576).bfloat16(), ints([[[0, 1]]])
    out, _ = call(q, cache[:1], indices=places, extra_k_cache=cache[1:], extra_indices_in_kvcache=places)
    assert out.eq(1 + 2**-7).all()


PLACES = ints([[[0]]] * BATCH)
PACKED = {"cache": torch.zeros(BLOCKS, BLOCK, 1, 656, dtype=torch.uint8)}
TOKEN = torch.zeros(576).bfloat16()
V4 = {"q": torch.ones(BATCH, 1, HEADS, 512).bfloat16()}


@pytest.mark.parametrize(
    ("wrong", "error", "name"),
    [
        ({"table": None}, ValueError, "block_table"),
        ({"lengths": LENGTHS + 1}, ValueError, "block_table"),
        ({"q": torch.ones(BATCH, HEADS, 576)}, ValueError, "q must be"),
        ({"head_dim_v": 600}, ValueError, "head_dim_v"),
        ({"indices": PLACES, "causal": True}, ValueError, "causal"),
        ({"indices": PLACES[:2]}, ValueError, "indices"),
        ({"indices": PLACES, "topk_length": ints([1])}, ValueError, "topk_length"),
        ({"topk_length": LENGTHS}, ValueError, "need indices"),
        ({"indices": PLACES, "extra_indices_in_kvcache": PLACES}, ValueError, "extra_k_cache"),
        ({"indices": PLACES, "extra_topk_length": LENGTHS}, ValueError, "extra_topk_length"),
        ({"attn_sink": SINK[:1]}, ValueError, "attn_sink"),
        ({"attn_sink": [0.0] * HEADS}, TypeError, "attn_sink"),
        ({"is_fp8_kvcache": True}, ValueError, "656, 584, 528 or 288 bytes"),
        (PACKED | {"is_fp8_kvcache": False}, ValueError, "is_fp8_kvcache"),
        (PACKED | {"head_dim_v": 256}, ValueError, "values of 512"),
        (PACKED | V4, ValueError, "queries of 576"),
        (V4 | {"cache": PACKED["cache"][..., :584]}, ValueError, "contiguous"),
        (V4 | {"cache": PACKED["cache"][..., :528]}, ValueError, "cache_format must be one of .*v4.1-split"),
        (V4 | {"cache": PACKED["cache"][..., :288], "cache_format": "v3.2-no-rope"}, ValueError, "cache_format"),
        (PACKED | {"cache_format": "v4.1-split"}, ValueError, "cache_format"),
        ({"cache_format": "v4.1-split"}, ValueError, "cache_format"),
        ({"indices": PLACES, "cache": TOKEN.expand(2**31, 1, 1, 576)}, ValueError, f"k_cache .* {2**30 - 1} tokens"),
        ({"indices": PLACES, "cache": TOKEN.expand(2**24, 64, 1, 576)}, ValueError, f"k_cache .* {2**30 - 1} tokens"),
    ],
)
def test_refusals(wrong, error, name):
    valid = {"q": torch.ones(BATCH, 1, HEADS, 576).bfloat16(), "cache": cache_and_keys(None)[0]}
    with pytest.raises(error, match=name):
        call(**valid | {"table": TABLE, "lengths": LENGTHS} | wrong)


@pytest.mark.parametrize(("size", "cache_format"), [(656, None), (584, None), (528, "v4.1-split")])
def test_the_call_compiles_whole_with_a_dynamic_batch(size, cache_format):
    cache, keys = cache_and_keys(size, cache_format=cache_format)

    def step(q, places, lengths):
        return call(q, cache, indices=places, topk_length=lengths, attn_sink=SINK, cache_format=cache_format)

    def inputs_for(batch):
        q = torch.randn(batch, 2, HEADS, keys.shape[-1]).bfloat16()
        return q, torch.randint(BLOCKS * BLOCK, (batch, 2, 7)), torch.randint(7, (batch,))

    assert_compiles_whole(step, inputs_for)


def test_the_signature_is_the_librarys_own():
    assert signature(flash_mla_with_kvcache) == (
        "q k_cache block_table cache_seqlens head_dim_v tile_scheduler_metadata num_splits=None softmax_scale=None "
        "causal=False is_fp8_kvcache=False indices=None attn_sink=None extra_k_cache=None "
        "extra_indices_in_kvcache=None topk_length=None extra_topk_length=None cache_format=None"
    )

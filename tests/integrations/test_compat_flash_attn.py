"""FlashAttention's calls against their documented meanings, written out here one request at a time."""

import math

import pytest
import torch
from compat_reference import FP8, ahead_of, assert_compiles_whole, assert_near, attend, ints, offsets_of, signature

import xqa
from xqa.compat import flash_attn, flash_attn_3
from xqa.compat.flash_attn import flash_attn_func, flash_attn_varlen_func

version_2, version_3 = flash_attn.flash_attn_with_kvcache, flash_attn_3.flash_attn_with_kvcache

BATCH, HEADS, KV_HEADS, DIM, SLOTS, PAGE = 3, 4, 2, 32, 24, 8
LENGTHS = ints([9, 1, 17])
TABLE = ints([[4, 0, 7], [2, 8, 5], [6, 3, 1]])
ANGLES = torch.arange(SLOTS)[:, None] * torch.linspace(0.1, 1.0, 8)
ROTARY = {"rotary_cos": ANGLES.cos(), "rotary_sin": ANGLES.sin()}
SLOPES = torch.tensor([[0.5, 0.1, 0.0, 0.2], [0.0, 1.0, 0.3, 0.1], [0.2, 0.2, 0.7, 0.0]])
DESCALES = torch.tensor([[0.5, 1.5], [1.25, 0.75], [0.25, 1.0]])


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def rotated(x, positions, interleaved):
    turn = torch.polar(torch.ones(()), ANGLES[positions])[:, None]
    pairs = x[..., :16].unflatten(-1, (8, 2)) if interleaved else x[..., :16].unflatten(-1, (2, 8)).mT
    pairs = torch.view_as_real(torch.complex(*pairs.unbind(-1)) * turn)
    return torch.cat([(pairs if interleaved else pairs.mT).flatten(-2), x[..., 16:]], dim=-1)


def attend_request(b, q, k, v, options):
    ahead = ahead_of(len(q), len(k))
    left, right = options.get("window_size", (-1, -1))
    right = 0 if options.get("causal") else right
    seen = ((ahead >= -left) | (left < 0)) & ((ahead <= right) | (right < 0))
    if chunk := options.get("attention_chunk"):
        seen &= torch.arange(len(k)) // chunk == (torch.arange(len(k)) - ahead) // chunk
    slopes = options.get("alibi_slopes", torch.zeros(HEADS)).expand(BATCH, -1)[b]
    scale = options.get("softmax_scale", q.shape[-1] ** -0.5)
    return attend(q, k, v, seen, scale, options.get("softcap", 0.0), -slopes[:, None, None] * ahead.abs())


def with_cache_reference(queries, k_cache, v_cache, keys=None, values=None, qv=None, **options):
    """Each of `queries`, `keys`, `values` and `qv` is indexed by request. Writes the caches."""

    def of_request(name, default):
        return int(torch.as_tensor(options.get(name, default)).expand(BATCH)[b])

    def descaled(x, name):
        descale = options.get(name, torch.ones(BATCH, KV_HEADS))[b]
        return x * descale.repeat_interleave(x.shape[1] // KV_HEADS)[:, None]

    results, slot = [], torch.arange(SLOTS)
    for b, q in enumerate(queries):
        length, row = of_request("cache_seqlens", SLOTS), of_request("cache_batch_idx", b)
        table = options.get("block_table", options.get("page_table"))
        rows, slots = (torch.full_like(slot, row), slot) if table is None else (table[row, slot // PAGE], slot % PAGE)
        if keys is not None:
            new, k = slot[length : length + len(keys[b])], keys[b]
            if "rotary_cos" in options:
                first, interleaved = of_request("rotary_seqlens", length), options.get("rotary_interleaved", True)
                advance = bool(options.keys() & {"causal", "window_size", "attention_chunk"})
                q = rotated(q, first + advance * torch.arange(len(q)), interleaved)
                k = rotated(k, first + torch.arange(len(k)), interleaved)
            k_cache[rows[new], slots[new]], v_cache[rows[new], slots[new]] = k, values[b]
            length += len(new)
        k, v = (cache[rows, slots][of_request("cache_leftpad", 0) : length] for cache in (k_cache, v_cache))
        q, k, v = descaled(q, "q_descale"), descaled(k, "k_descale"), descaled(v, "v_descale")
        if qv is not None:
            q, k = torch.cat([q, qv[b]], dim=-1), torch.cat([k, v], dim=-1)
        results.append(attend_request(b, q, k, v, options))
    return results


def gathered(results, *, packed=False, empty=math.inf):
    outs, lses = zip(*results, strict=True)
    out, lse = (torch.cat(outs), torch.cat(lses, dim=1)) if packed else (torch.stack(outs), torch.stack(lses))
    return out, lse.masked_fill(lse == -math.inf, empty)


MASKS = {
    "defaults": {},
    "causal": {"causal": True},
    "window": {"window_size": (3, 0)},
    "window on both sides": {"window_size": (2, 1)},
    "window on the left alone": {"window_size": (0, -1)},
    "window on the right alone": {"window_size": (-1, 1)},
    "window as a tensor": {"window_size": torch.tensor([2, 1])},
    "window as two tensors": {"window_size": tuple(torch.tensor([2, 1]))},
    "causal overrides the right": {"window_size": (4, 2), "causal": True},
    "logit changes": {"softmax_scale": 0.4, "softcap": 3.0},
}
ALIBI = {
    "slopes": {"alibi_slopes": SLOPES[0], "causal": True},
    "slopes per request": {"alibi_slopes": SLOPES},
    "slopes in a window": {"alibi_slopes": SLOPES, "window_size": (5, 1)},
}
CACHES = {
    "one length for all": {"cache_seqlens": 5},
    "one length, as a tensor": {"cache_seqlens": torch.tensor(5)},
    "empty caches": {"cache_seqlens": 0, "causal": True},
    "rows": {"cache_batch_idx": ints([7, 0, 4]), "num_splits": 1},
    "left padding": {"cache_leftpad": ints([4, 1, 0])},
    "rotary": ROTARY,
    "rotary, causal, half-split": {**ROTARY, "causal": True, "rotary_interleaved": False},
    "rotary, local, padded": {**ROTARY, "window_size": (3, 1), "cache_leftpad": ints([4, 1, 0])},
}
VERSION_2 = MASKS | ALIBI | CACHES | {"paged, with spare rows": {"block_table": TABLE.repeat(2, 1), "causal": True}}
VERSION_3 = MASKS | CACHES
VERSION_3 |= {
    "paged": {"page_table": TABLE, "causal": True, "pack_gqa": True, "sm_margin": 8},
    "rows of the page table": {"page_table": TABLE, "cache_batch_idx": ints([2, 0, 1])},
    "chunks": {"attention_chunk": 4, "causal": True, "cache_leftpad": ints([3, 1, 0])},
    "chunks in a window": {"attention_chunk": 5, "window_size": (3, 1)},
    "rotary, chunks": {**ROTARY, "attention_chunk": 5},
    "rotary, own positions": {**ROTARY, "rotary_seqlens": ints([2, 15, 0])},
    "rotary, own positions, causal": {**ROTARY, "rotary_seqlens": ints([2, 15, 0]), "causal": True},
    "qv": {"qv": True, "causal": True},
    "qv, rotary": {**ROTARY, "qv": True},
    "qv, descales": {"qv": True, "k_descale": DESCALES[:1].expand(BATCH, -1), "v_descale": DESCALES},
    "shared descales": {f"{x}_descale": row.expand(BATCH, -1) for x, row in zip("qkv", DESCALES, strict=True)},
    "descales per request": {"q_descale": DESCALES, "k_descale": DESCALES.flip(0), "v_descale": DESCALES.flip(1)},
    "one descale": {"q_descale": DESCALES, "softcap": 2.0},
}


def cases(table, lengths):
    return [(case, q_len, new) for case in table for q_len, new in lengths if new or "rotary" not in case]


@pytest.mark.parametrize(
    ("case", "q_len", "new_len"), cases(VERSION_2, [(1, 0), (1, 1), (3, 0), (3, 3), (3, 1), (2, 4)])
)
def test_version_2(case, q_len, new_len):
    options = {"cache_seqlens": LENGTHS} | VERSION_2[case]
    q = torch.randn(BATCH, q_len, HEADS, DIM)
    new = torch.randn(2, BATCH, new_len, KV_HEADS, DIM) if new_len else ()
    caches = torch.randn(2, 9, PAGE if "block_table" in options else SLOTS, KV_HEADS, DIM)
    expected_caches = caches.clone()
    expected = gathered(with_cache_reference(q, *expected_caches, *new, **options))
    torch.testing.assert_close(version_2(q, *caches, *new, **options, return_softmax_lse=True), expected)
    torch.testing.assert_close(caches, expected_caches)


RAGGED = [4, 0, 3]


@pytest.mark.parametrize(
    ("case", "q_len", "new_len"),
    cases(
        VERSION_3,
        [(1, 0), (3, 3), (3, 1), (RAGGED, 0), (RAGGED, RAGGED), (RAGGED, [1, 2, 0]), (RAGGED, 2), (3, RAGGED)],
    ),
)
def test_version_3(case, q_len, new_len):
    """A list of lengths stands for packed tokens."""

    def tokens(length, *inner):
        each = [torch.randn(count, *inner) for count in (length if isinstance(length, list) else [length] * BATCH)]
        return each, torch.cat(each) if isinstance(length, list) else torch.stack(each)

    options, value_dim = {"cache_seqlens": LENGTHS} | VERSION_3[case], 48
    drawn = {"q": tokens(q_len, HEADS, DIM)}
    if options.pop("qv", False):
        drawn["qv"] = tokens(q_len, HEADS, value_dim)
    if new_len:
        drawn |= {"k": tokens(new_len, KV_HEADS, DIM), "v": tokens(new_len, KV_HEADS, value_dim)}
    pool = torch.randn(9, PAGE if "page_table" in options else SLOTS, KV_HEADS, DIM + value_dim)
    expected_pool = pool.clone()
    q, k, v, qv = (drawn[name][0] if name in drawn else None for name in ("q", "k", "v", "qv"))
    results = with_cache_reference(q, *expected_pool.split([DIM, value_dim], -1), k, v, qv, **options)

    options |= {name: whole for name, (_, whole) in drawn.items()}
    if q_len is RAGGED:
        options |= {"cu_seqlens_q": offsets_of(q_len), "max_seqlen_q": max(q_len)}
    if isinstance(new_len, list):
        options["cu_seqlens_k_new"] = options["cu_seqlens_q"] if new_len is q_len else offsets_of(new_len)
    options["scheduler_metadata"] = flash_attn_3.get_scheduler_metadata(BATCH, 4, SLOTS, HEADS, KV_HEADS, DIM, LENGTHS)
    out, lse, _, _ = version_3(k_cache=pool[..., :DIM], v_cache=pool[..., DIM:], return_softmax_lse=True, **options)
    torch.testing.assert_close((out, lse), gathered(results, packed=q_len is RAGGED, empty=-math.inf))
    torch.testing.assert_close(pool, expected_pool)


@pytest.mark.parametrize("descale", [DESCALES, DESCALES[:1].expand(BATCH, -1)])
def test_version_3_in_fp8(descale):
    q, new = torch.randn(BATCH, 2, HEADS, DIM).to(FP8), torch.randn(2, BATCH, 2, KV_HEADS, DIM).to(FP8)
    caches = torch.randn(2, BATCH, SLOTS, KV_HEADS, DIM).to(FP8)
    options = {"cache_seqlens": LENGTHS, **dict.fromkeys(["q_descale", "k_descale", "v_descale"], descale)}
    expected_caches = caches.float()
    expected, _ = gathered(with_cache_reference(q.float(), *expected_caches, *new.float(), **options))
    out = version_3(q, *caches, *new, **options)
    assert out.dtype == torch.bfloat16 and torch.equal(caches.float(), expected_caches)
    assert_near(out, expected)


def test_version_3_with_queries_padded_for_a_graph():
    q, new = torch.randn(20, HEADS, DIM), torch.randn(2, BATCH, 1, KV_HEADS, DIM)
    caches, options = torch.randn(2, BATCH, SLOTS, KV_HEADS, DIM), {"cache_seqlens": LENGTHS, "causal": True, **ROTARY}
    expected, _ = gathered(with_cache_reference(q[:7].split(RAGGED), *caches.clone(), *new, **options), packed=True)
    out = version_3(q, *caches, *new, cu_seqlens_q=offsets_of(RAGGED), max_seqlen_q=torch.tensor(4), **options)
    torch.testing.assert_close(out, torch.cat([expected, torch.zeros(13, HEADS, DIM)]))


@pytest.mark.parametrize("call", [version_2, version_3])
def test_without_lengths_the_whole_cache_is_seen(call):
    q, caches = torch.randn(BATCH, 2, HEADS, DIM), torch.randn(2, BATCH, SLOTS, KV_HEADS, DIM)
    torch.testing.assert_close(call(q, *caches), gathered(with_cache_reference(q, *caches))[0])


@pytest.mark.parametrize("call", [version_2, version_3])
def test_a_fixed_count_of_splits_asks_for_batch_invariance(call, xqa_calls):
    for num_splits in (0, 2):
        call(torch.ones(1, 1, HEADS, DIM), *torch.ones(2, 1, SLOTS, KV_HEADS, DIM), num_splits=num_splits)
    assert [options.get("batch_invariant", False) for options in xqa_calls] == [False, True]


@pytest.mark.parametrize("call", [version_2, version_3])
def test_shards_merge_with_an_empty_one_among_them(call):
    q, caches = torch.randn(BATCH, 1, HEADS, DIM), torch.randn(2, BATCH, SLOTS, KV_HEADS, DIM)
    shards = [
        call(q, *caches[:, :, first:], cache_seqlens=count, return_softmax_lse=True)
        for first, count in [(0, 5), (5, 0), (5, 19)]
    ]
    out, _ = xqa.merge_states(
        torch.stack([shard[0] for shard in shards]), torch.stack([shard[1].mT for shard in shards])
    )
    torch.testing.assert_close(out, gathered(with_cache_reference(q, *caches))[0])


@pytest.mark.parametrize("case", MASKS | ALIBI)
@pytest.mark.parametrize(("q_len", "length"), [(1, 7), (6, 6), (4, 11), (9, 3), (2, 0)])
def test_func(case, q_len, length):
    options, q = (MASKS | ALIBI)[case], torch.randn(BATCH, q_len, HEADS, DIM)
    k, v = torch.randn(2, BATCH, length, DIM, KV_HEADS).mT
    expected = gathered([attend_request(b, q[b], k[b], v[b], options) for b in range(BATCH)])
    out, lse, _ = flash_attn_func(q, k, v, **options, deterministic=True, return_attn_probs=True)
    torch.testing.assert_close((out, lse), expected)
    assert torch.equal(flash_attn_func(q, k, v, **options), out)


@pytest.mark.parametrize("case", MASKS | ALIBI)
@pytest.mark.parametrize("paged", [False, True])
@pytest.mark.parametrize(
    ("q_lens", "lengths"), [([5, 0, 7], [5, 0, 7]), ([2, 6, 3], [19, 2, 0]), ([1, 1, 1], [0, 0, 0])]
)
def test_varlen_func(case, paged, q_lens, lengths):
    options, q = (MASKS | ALIBI)[case], torch.randn(sum(q_lens), HEADS, DIM)
    pages = torch.randn(2, 9, PAGE, KV_HEADS, DIM)
    requests = [pages[:, TABLE[b]].flatten(1, 2)[:, :length] for b, length in enumerate(lengths)]
    expected = gathered(
        [attend_request(b, q.split(q_lens)[b], *requests[b], options) for b in range(BATCH)], packed=True
    )
    kv, table = (pages, TABLE) if paged else (torch.cat(requests, dim=1), None)
    sizes = offsets_of(q_lens), offsets_of(lengths), max(q_lens), max(lengths)
    out, lse, _ = flash_attn_varlen_func(q, *kv, *sizes, **options, return_attn_probs=True, block_table=table)
    torch.testing.assert_close((out, lse), expected)


BOTH_REFUSE = [
    ({"cache_seqlens": None}, ValueError, "cache_seqlens"),
    ({"cache_seqlens": SLOTS}, ValueError, "seq_lens"),
    ({"cache_seqlens": -1}, ValueError, "cache_seqlens"),
    ({"cache_seqlens": LENGTHS - 2}, ValueError, "cache_seqlens"),
    ({"cache_seqlens": LENGTHS[:2]}, ValueError, "cache_seqlens"),
    ({"cache_seqlens": [1, 2, 3]}, TypeError, "cache_seqlens"),
    ({"cache_seqlens": 2.5}, TypeError, "cache_seqlens"),
    ({"v": None}, ValueError, "k and v"),
    ({"k": torch.ones(2, 2, KV_HEADS, DIM)}, ValueError, "k must hold the 3 requests"),
    ({"k": torch.ones(6, KV_HEADS, DIM)}, ValueError, "k must be"),
    ({"num_splits": -1}, ValueError, "num_splits"),
    ({"cache_batch_idx": [0, 1, 2]}, TypeError, "cache_batch_idx"),
    ({"cache_leftpad": LENGTHS[:2]}, ValueError, "seq_starts"),
    ({"cache_leftpad": -LENGTHS}, ValueError, "seq_starts"),
    ({"window_size": 3}, TypeError, "window_size"),
    ({"window_size": (1.5, 0)}, TypeError, "window_size"),
    ({"softcap": None}, TypeError, "softcap"),
    ({"rotary_cos": ANGLES}, ValueError, "rotary_sin"),
    ({"rotary_cos": ANGLES[:17], "rotary_sin": ANGLES[:17]}, ValueError, "rotary_cos has 17 positions"),
    (dict.fromkeys(ROTARY, torch.ones(SLOTS, DIM)), ValueError, "rotary_cos"),
]
VERSION_2_REFUSES = [
    ({"alibi_slopes": torch.rand(BATCH + 1, HEADS)}, ValueError, "alibi_slopes"),
    ({"alibi_slopes": torch.rand(HEADS + 1)}, ValueError, "alibi_slopes"),
    ({"block_table": ints([[99, 0]] * BATCH), "cache_seqlens": SLOTS}, ValueError, "block_table"),
    ({"cache_batch_idx": LENGTHS, "block_table": TABLE}, ValueError, "cache_batch_idx"),
]
PACKED = {"q": torch.ones(BATCH, HEADS, DIM), "cu_seqlens_q": ints([0, 1, 2, 3])}
VERSION_3_REFUSES = [
    (PACKED, TypeError, "max_seqlen_q"),
    ({"cu_seqlens_q": ints([0, 1, 2, 3]), "max_seqlen_q": 1}, ValueError, "q must be"),
    ({"qv": torch.ones(BATCH, 1, HEADS, DIM + 1)}, ValueError, "qv"),
    ({"qv": torch.ones(BATCH, 1, HEADS, DIM), "q_descale": DESCALES}, NotImplementedError, "q_descale"),
    ({"k_descale": torch.ones(BATCH, HEADS)}, ValueError, "k_descale"),
    (PACKED | {"cu_seqlens_q": ints([0, 2, 2, 3]), "max_seqlen_q": 1}, ValueError, "max_q_len"),
    ({"v_descale": DESCALES.to("meta")}, ValueError, "v_descale"),
    ({"v_descale": 2.0}, TypeError, "v_descale"),
    ({"k_descale": DESCALES, "k": torch.ones(BATCH, 2, KV_HEADS, DIM).half()}, TypeError, "descale"),
    ({"attention_chunk": None}, TypeError, "attention_chunk"),
    ({**ROTARY, "rotary_seqlens": LENGTHS[:2]}, ValueError, "rotary_seqlens"),
    ({"page_table": TABLE, "cache_batch_idx": ints([0, 1, -1])}, ValueError, "cache_batch_idx"),
]


@pytest.mark.parametrize(
    ("call", "wrong", "error", "name"),
    [(version_2, *row) for row in BOTH_REFUSE + VERSION_2_REFUSES]
    + [(version_3, *row) for row in BOTH_REFUSE + VERSION_3_REFUSES],
)
def test_a_wrong_call_is_refused_before_it_writes(call, wrong, error, name):
    caches, (k, v) = torch.zeros(2, BATCH, SLOTS, KV_HEADS, DIM), torch.ones(2, BATCH, 2, KV_HEADS, DIM)
    valid = {"q": torch.ones(BATCH, 1, HEADS, DIM), "k": k, "v": v, "cache_seqlens": LENGTHS}
    with pytest.raises(error, match=name):
        call(k_cache=caches[0], v_cache=caches[1], **valid | wrong)
    assert not caches.any()


@pytest.mark.parametrize("backend", [None, "inductor"])
def test_rotary_drafts_over_a_wrong_table_write_nothing(backend):
    caches, new = torch.zeros(2, 4, PAGE, KV_HEADS, DIM), torch.ones(1, 2, KV_HEADS, DIM)

    def step(k_cache, v_cache, table):
        return version_2(new, k_cache, v_cache, new, new, cache_seqlens=PAGE, block_table=table, **ROTARY)

    step, (k_cache, v_cache) = torch.compile(step, fullgraph=True) if backend else step, map(torch.clone, caches)
    with pytest.raises(ValueError, match="block_table"):
        step(k_cache, v_cache, ints([[99, 1]]))
    assert not v_cache.any()
    torch.testing.assert_close(step(k_cache, v_cache, ints([[0, 1]])) > 0, new > 0)
    assert v_cache[1, :2].eq(1).all()


def test_a_two_sided_window_needs_no_square_mask(xqa_calls):
    """One of this side would take a terabyte."""
    q, offsets, options = torch.randn(10, HEADS, DIM), ints([0, 10]), {"window_size": (2, 2)}
    out = flash_attn_varlen_func(q, q, q, offsets, offsets, 2**20, 2**20, **options)
    torch.testing.assert_close(out, attend_request(0, q, q, q, options)[0])
    assert xqa_calls[0]["lookahead"] == 2


@pytest.mark.parametrize(
    ("wrong", "error", "name"),
    [
        ({"dropout_p": 0.1}, NotImplementedError, "dropout_p"),
        ({"cu_seqlens_k": ints([0, 4, 2])}, ValueError, "cu_seqlens_k"),
        ({"cu_seqlens_k": ints([0, 4])}, ValueError, "cu_seqlens_k"),
        ({"cu_seqlens_k": ints([0, 4, 7])}, ValueError, "seq_lens"),
        ({"cu_seqlens_q": None}, TypeError, "cu_seqlens_q"),
        ({"max_seqlen_q": 3}, ValueError, "max_q_len"),
        ({"block_table": TABLE}, ValueError, "k must be"),
    ],
)
def test_varlen_func_refuses(wrong, error, name):
    valid = dict.fromkeys("qkv", torch.ones(6, HEADS, DIM)) | {"max_seqlen_q": 4, "max_seqlen_k": 4}
    with pytest.raises(error, match=name):
        flash_attn_varlen_func(**valid | dict.fromkeys(["cu_seqlens_q", "cu_seqlens_k"], ints([0, 4, 6])) | wrong)


def test_func_refuses():
    q = torch.ones(2, 4, HEADS, DIM, requires_grad=True)
    with pytest.raises(NotImplementedError, match="dropout_p"):
        flash_attn_func(q, q, q, 0.1)
    with pytest.raises(ValueError, match="k and v must hold the 1 requests"):
        flash_attn_func(q[:1], q, q)
    with pytest.raises(RuntimeError, match="backward"):
        flash_attn_func(q, q, q).sum().backward()


def full_attention_step(q, cache, lengths):
    new = q[:, :, :KV_HEADS]
    return version_2(q, cache[:, 0], cache[:, 1], new, new, cache_seqlens=lengths, **ROTARY)


def packed_step(q, cache, lengths):
    q, offsets = q.flatten(0, 1), 2 * torch.arange(q.shape[0] + 1)
    options = {"cu_seqlens_q": offsets, "cu_seqlens_k_new": offsets, "max_seqlen_q": 2, "rotary_seqlens": lengths - 1}
    new, descale = q[:, :KV_HEADS], cache[:, 0, 0, :, 0].abs()
    return version_3(q, *cache.unbind(1), new, new, cache_seqlens=lengths, k_descale=descale, **options, **ROTARY)


def prefill_step(q, cache, lengths):
    tokens, offsets = q.flatten(0, 1), 2 * torch.arange(q.shape[0] + 1)
    return flash_attn_func(q, *cache.unbind(1)), flash_attn_varlen_func(tokens, tokens, tokens, offsets, offsets, 2, 2)


@pytest.mark.parametrize("step", [full_attention_step, packed_step, prefill_step])
def test_the_calls_compile_whole_with_a_dynamic_batch(step):
    def inputs_for(batch):
        cache = torch.randn(batch, 2, SLOTS, KV_HEADS, DIM)
        return torch.randn(batch, 2, HEADS, DIM), cache, torch.arange(3, 3 + batch, dtype=torch.int32)

    assert_compiles_whole(step, inputs_for)


def test_signatures_are_the_librarys_own():
    logits = "softmax_scale=None causal=False window_size=(-1,-1)"
    cache = "rotary_cos=None rotary_sin=None cache_seqlens=None cache_batch_idx=None cache_leftpad=None"
    tail = f"dropout_p=0.0 {logits} softcap=0.0 alibi_slopes=None deterministic=False return_attn_probs=False"
    assert signature(flash_attn_func) == f"q k v {tail}"
    assert signature(flash_attn_varlen_func) == (
        f"q k v cu_seqlens_q cu_seqlens_k max_seqlen_q max_seqlen_k {tail} block_table=None"
    )
    assert signature(version_2) == (
        f"q k_cache v_cache k=None v=None {cache} block_table=None {logits} softcap=0.0 rotary_interleaved=True "
        "alibi_slopes=None num_splits=0 return_softmax_lse=False"
    )
    assert signature(version_3) == (
        f"q k_cache v_cache k=None v=None qv=None {cache} page_table=None cu_seqlens_q=None cu_seqlens_k_new=None "
        f"max_seqlen_q=None rotary_seqlens=None q_descale=None k_descale=None v_descale=None {logits} "
        "attention_chunk=0 softcap=0.0 rotary_interleaved=True scheduler_metadata=None num_splits=0 pack_gqa=None "
        "sm_margin=0 return_softmax_lse=False"
    )

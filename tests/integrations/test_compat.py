"""The drop-in calls against their libraries' documented meanings, written out here in float64."""

import inspect
import math

import pytest
import torch

from xqa.compat.flash_attn import flash_attn_with_kvcache
from xqa.compat.flashinfer import xqa_batch_decode_with_kv_cache

BATCH, HEADS, KV_HEADS, DIM, SLOTS, PAGE = 3, 4, 2, 32, 24, 8
LENGTHS = torch.tensor([9, 1, 17], dtype=torch.int32)
TABLE = torch.tensor([[4, 0, 7], [2, 8, 5], [6, 3, 1]], dtype=torch.int32)
ANGLES = torch.arange(SLOTS)[:, None] * torch.linspace(0.1, 1.0, 8)
ROTARY = {"rotary_cos": ANGLES.cos(), "rotary_sin": ANGLES.sin()}


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def defaults(function):
    return [(name, p.default) for name, p in inspect.signature(function).parameters.items()]


def attend(q, k, v, seen, scale, softcap=0.0, bias=0.0, sinks=None):
    """One request: q [queries, heads, dim], k and v [keys, kv_heads, dim], seen [queries, keys]."""
    k, v = (x.double().repeat_interleave(HEADS // KV_HEADS, dim=1) for x in (k, v))
    logits = torch.einsum("qhd,khd->hqk", q.double(), k) * scale
    logits = (softcap * (logits / softcap).tanh() if softcap else logits) + bias
    logits = logits.masked_fill(~seen, -math.inf)
    lse = logits.logsumexp(dim=-1)
    if sinks is not None:
        lse = lse.logaddexp(sinks.double()[:, None])
    return torch.einsum("hqk,khd->qhd", (logits - lse[..., None]).exp().nan_to_num(0), v), lse


def rotated(x, positions, interleaved):
    turn = torch.polar(torch.ones(()), ANGLES[positions])[:, None]
    pairs = x[..., :16].unflatten(-1, (8, 2)) if interleaved else x[..., :16].unflatten(-1, (2, 8)).mT
    pairs = torch.view_as_real(torch.view_as_complex(pairs.contiguous()) * turn)
    return torch.cat([(pairs if interleaved else pairs.mT).flatten(-2), x[..., 16:]], dim=-1)


def flash_reference(q, k_cache, v_cache, k=None, v=None, **given):
    args = dict(defaults(flash_attn_with_kvcache)) | given
    left, right = args["window_size"]
    outs, lses = [], []
    for b, query in enumerate(q):
        lengths, rows, table = args["cache_seqlens"], args["cache_batch_idx"], args["block_table"]
        length = SLOTS if lengths is None else int(torch.as_tensor(lengths).expand(BATCH)[b])
        slot = torch.arange(SLOTS)
        at = (torch.full_like(slot, b if rows is None else rows[b]), slot)
        at = at if table is None else (table[b, slot // PAGE], slot % PAGE)
        if k is not None:
            new, key = slot[length : length + k.shape[1]], k[b]
            if args["rotary_cos"] is not None:
                advance = args["causal"] or (left, right) != (-1, -1)
                query = rotated(query, length + advance * torch.arange(len(query)), args["rotary_interleaved"])
                key = rotated(key, new, args["rotary_interleaved"])
            k_cache[at[0][new], at[1][new]], v_cache[at[0][new], at[1][new]] = key, v[b]
            length += len(new)
        ahead = slot[:length] - (torch.arange(len(query))[:, None] + length - len(query))
        seen = (slot[:length] >= (0 if args["cache_leftpad"] is None else args["cache_leftpad"][b])).expand_as(ahead)
        seen = seen & ((left < 0) | (ahead >= -left)) & (ahead <= (0 if args["causal"] else right % (SLOTS + 1)))
        slopes = torch.zeros(HEADS) if args["alibi_slopes"] is None else args["alibi_slopes"].expand(BATCH, -1)[b]
        keys, values = k_cache[at][:length], v_cache[at][:length]
        scale = args["softmax_scale"] or DIM**-0.5
        out, lse = attend(query, keys, values, seen, scale, args["softcap"], -slopes[:, None, None] * ahead.abs())
        outs.append(out)
        lses.append(lse.masked_fill(lse == -math.inf, math.inf))
    return torch.stack(outs).float(), torch.stack(lses).float()


FLASH_OPTIONS = {
    "defaults": {},
    "causal": {"causal": True},
    "one length for all": {"cache_seqlens": 5},
    "empty caches": {"cache_seqlens": 0, "causal": True},
    "window": {"window_size": (3, 0)},
    "window on both sides": {"window_size": (2, 1)},
    "window on the left alone": {"window_size": (0, -1)},
    "causal overrides the right": {"window_size": (4, 2), "causal": True},
    "rows": {"cache_batch_idx": torch.tensor([7, 0, 4], dtype=torch.int32)},
    "left padding": {"cache_leftpad": torch.tensor([4, 1, 0], dtype=torch.int32)},
    "paged": {"block_table": TABLE, "causal": True},
    "logit changes": {"softmax_scale": 0.4, "softcap": 3.0, "alibi_slopes": torch.tensor([0.5, 0.1, 0.0, 0.2])},
    "expanded slopes": {"alibi_slopes": torch.tensor([0.5, 0.1, 0.0, 0.2]).expand(BATCH, -1), "num_splits": 1},
    "rotary": ROTARY,
    "rotary, causal, half-split": {**ROTARY, "causal": True, "rotary_interleaved": False},
    "rotary, local, padded": {**ROTARY, "window_size": (3, 1), "cache_leftpad": torch.tensor([4, 1, 0])},
}


@pytest.mark.parametrize(
    ("case", "q_len", "new_len"),
    [
        (case, q_len, new_len)
        for case in FLASH_OPTIONS
        for q_len, new_len in [(1, 0), (1, 1), (3, 0), (3, 3), (3, 1), (2, 4)]
        if new_len or "rotary" not in case
    ],
)
def test_flash_attn(case, q_len, new_len):
    options = {"cache_seqlens": LENGTHS} | FLASH_OPTIONS[case]
    q = torch.randn(BATCH, q_len, HEADS, DIM)
    new = torch.randn(2, BATCH, new_len, KV_HEADS, DIM) if new_len else ()
    caches = torch.randn(2, 9, PAGE if "block_table" in options else SLOTS, KV_HEADS, DIM)
    expected_caches = caches.clone()
    expected = flash_reference(q, *expected_caches, *new, **options)
    torch.testing.assert_close(flash_attn_with_kvcache(q, *caches, *new, **options, return_softmax_lse=True), expected)
    torch.testing.assert_close(caches, expected_caches)


def test_flash_attn_without_lengths_sees_the_whole_cache():
    q, caches = torch.randn(BATCH, 2, HEADS, DIM), torch.randn(2, BATCH, SLOTS, KV_HEADS, DIM)
    torch.testing.assert_close(flash_attn_with_kvcache(q, *caches), flash_reference(q, *caches)[0])


@pytest.mark.parametrize(
    ("wrong", "error", "name"),
    [
        ({"alibi_slopes": torch.rand(BATCH, HEADS)}, NotImplementedError, "alibi_slopes"),
        ({"alibi_slopes": torch.rand(HEADS + 1)}, ValueError, "alibi_slopes"),
        ({"cache_seqlens": None}, ValueError, "cache_seqlens"),
        ({"cache_seqlens": SLOTS}, ValueError, "seq_lens"),
        ({"v": None}, ValueError, "k and v"),
        ({"rotary_cos": ANGLES}, ValueError, "rotary_sin"),
        ({"cache_batch_idx": LENGTHS, "block_table": TABLE}, ValueError, "cache_batch_idx"),
        ({"num_splits": -1}, ValueError, "num_splits"),
        ({"cache_seqlens": -1}, ValueError, "cache_seqlens"),
        ({"cache_seqlens": LENGTHS - 2}, ValueError, "cache_seqlens"),
        ({"cache_seqlens": [1, 2, 3]}, TypeError, "cache_seqlens"),
        ({"cache_batch_idx": [0, 1, 2]}, TypeError, "cache_batch_idx"),
        ({"window_size": 3}, TypeError, "window_size"),
        ({"softcap": None}, TypeError, "softcap"),
        ({"rotary_cos": ANGLES[:17], "rotary_sin": ANGLES[:17]}, ValueError, "rotary_cos has 17 positions"),
        (dict.fromkeys(ROTARY, torch.ones(SLOTS, DIM)), ValueError, "rotary_cos"),
    ],
)
def test_flash_attn_refuses_before_writing(wrong, error, name):
    caches, (k, v) = torch.zeros(2, BATCH, SLOTS, KV_HEADS, DIM), torch.ones(2, BATCH, 2, KV_HEADS, DIM)
    with pytest.raises(error, match=name):
        flash_attn_with_kvcache(
            torch.ones(BATCH, 1, HEADS, DIM), *caches, **{"k": k, "v": v, "cache_seqlens": LENGTHS} | wrong
        )
    assert not caches.any()


def full_attention_step(q, cache, lengths):
    new = q[:, :, :KV_HEADS]
    return flash_attn_with_kvcache(q, cache[:, 0], cache[:, 1], new, new, cache_seqlens=lengths, **ROTARY)


def draft_step(q, cache, lengths):
    table, mask = torch.arange(q.shape[0])[:, None], lengths.new_full((q.shape[0], 2, 1), 3)
    return xqa_batch_decode_with_kv_cache(q.flatten(0, 1), cache, q, table, lengths, SLOTS, q_len_per_req=2, mask=mask)


@pytest.mark.parametrize("step", [full_attention_step, draft_step])
def test_the_calls_compile_whole_with_a_dynamic_batch(step):
    compiled = torch.compile(step, backend="aot_eager", fullgraph=True, dynamic=True)
    for batch, stance in ((3, "default"), (5, "fail_on_recompile")):
        q, cache = torch.randn(batch, 2, HEADS, DIM), torch.randn(batch, 2, SLOTS, KV_HEADS, DIM)
        lengths, twin = torch.arange(3, 3 + batch, dtype=torch.int32), cache.clone()
        with torch.compiler.set_stance(stance):
            torch.testing.assert_close(compiled(q, cache, lengths), step(q, twin, lengths))
        assert torch.equal(cache, twin)


def test_signatures_are_the_libraries_own():
    required = inspect.Parameter.empty
    assert defaults(flash_attn_with_kvcache) == [
        *dict.fromkeys(["q", "k_cache", "v_cache"], required).items(),
        *dict.fromkeys(["k", "v", "rotary_cos", "rotary_sin", "cache_seqlens", "cache_batch_idx"]).items(),
        *dict.fromkeys(["cache_leftpad", "block_table", "softmax_scale"]).items(),
        *{"causal": False, "window_size": (-1, -1), "softcap": 0.0, "rotary_interleaved": True}.items(),
        *{"alibi_slopes": None, "num_splits": 0, "return_softmax_lse": False}.items(),
    ]
    assert defaults(xqa_batch_decode_with_kv_cache) == [
        *dict.fromkeys(["query", "kv_cache", "workspace_buffer", "block_tables", "seq_lens"], required).items(),
        *{"max_seq_len": required, "bmm1_scale": 1.0, "bmm2_scale": 1.0, "window_left": -1, "out": None}.items(),
        *{"sinks": None, "kv_layout": "NHD", "enable_pdl": None, "q_len_per_req": 1, "o_scale": 1.0}.items(),
        *dict.fromkeys(["mask", "kv_cache_sf", "q_cu_seq_lens"]).items(),
    ]


def flashinfer_call(query, cache, lengths=LENGTHS, table=TABLE, **options):
    workspace = torch.zeros(16, dtype=torch.uint8)
    return xqa_batch_decode_with_kv_cache(
        query, cache, workspace, table, lengths, int(table.shape[1]) * PAGE, **options
    )


def flashinfer_reference(queries, cache, lengths=LENGTHS, table=TABLE, masks=None, **options):
    outs = []
    for b, query in enumerate(queries):
        length, count = int(lengths[b]), len(query)
        k, v = (cache.float()[table[b], part].flatten(0, 1)[:length] for part in (0, -1))
        seen = torch.ones(count, length, dtype=torch.bool)
        if masks is not None:
            seen[:, length - count :] = masks[b]
        if "window_left" in options:
            seen = seen.triu(length - count - options["window_left"])
        out, _ = attend(query, k, v, seen, options.get("bmm1_scale", 1.0), sinks=options.get("sinks"))
        outs.append(out * options.get("bmm2_scale", 1.0))
    return torch.cat(outs).float()


@pytest.mark.parametrize("form", ["stacked", "pair", "HND", "shared"])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"bmm1_scale": 0.2, "bmm2_scale": 3.0, "window_left": 4, "sinks": torch.tensor([0.0, 1.0, -2.0, 3.0])},
        {"bmm1_scale": torch.tensor(0.2), "bmm2_scale": torch.tensor([3.0]), "window_left": 0},
    ],
)
def test_flashinfer(form, options):
    query, cache = torch.randn(BATCH, HEADS, DIM), torch.randn(9, 1 if form == "shared" else 2, PAGE, KV_HEADS, DIM)
    given = {"pair": cache.unbind(1), "HND": cache.transpose(2, 3).contiguous()}.get(form, cache)
    layout = {"kv_layout": "HND"} if form == "HND" else {}
    actual = flashinfer_call(query, given, LENGTHS.to(torch.uint32), **layout, **options)
    torch.testing.assert_close(actual, flashinfer_reference(query[:, None], cache, **options))


@pytest.mark.parametrize("counts", [[3, 3, 3], [35, 35, 35], [2, 0, 35], [4, 1, 0]])
def test_flashinfer_drafts(counts):
    q_len, table, lengths = max(counts), torch.randperm(18).int().view(3, 6), torch.tensor([40, 35, 48])
    query, cache = torch.randn(sum(counts), HEADS, DIM), torch.randn(18, 2, PAGE, KV_HEADS, DIM)
    masks = [(torch.rand(count, count) < 0.5).tril() | torch.eye(count, dtype=torch.bool) for count in counts]
    rows = [sum(1 << j for j, seen in enumerate(row) if seen) for mask in masks for row in mask.tolist()]
    words = [[row >> 16 * word & 0xFFFF for word in range(2 * -(-q_len // 32))] for row in rows]
    options = {"mask": torch.tensor(words, dtype=torch.uint16), "q_len_per_req": q_len, "bmm1_scale": 0.2}
    expected = flashinfer_reference(query.split(counts), cache, lengths, table, masks, bmm1_scale=0.2)
    if len(set(counts)) == 1:
        options["mask"], expected = (x.unflatten(0, (BATCH, q_len)) for x in (options["mask"], expected))
    else:
        options["q_cu_seq_lens"] = torch.tensor([0, *counts]).cumsum(0).int()
    torch.testing.assert_close(flashinfer_call(query, cache, lengths, table, **options), expected)

    out = torch.empty_like(query)
    assert flashinfer_call(query, cache, lengths, table, out=out, **options) is out
    torch.testing.assert_close(out, expected.view_as(out))


@pytest.mark.parametrize(("dtype", "precision"), [(torch.bfloat16, 2**-7), (torch.float8_e4m3fn, 2**-4 + 2**-7)])
def test_flashinfer_fp8(dtype, precision):
    query = torch.randn(BATCH, HEADS, DIM).bfloat16()
    cache = torch.randn(9, 2, PAGE, KV_HEADS, DIM).to(torch.float8_e4m3fn)
    scales = {"bmm1_scale": 0.1, "bmm2_scale": 300.0}
    expected, out = flashinfer_reference(query[:, None], cache, **scales), torch.empty(query.shape, dtype=dtype)
    assert expected.max() > 448
    if dtype == torch.float8_e4m3fn:
        scales["o_scale"], expected = 4.0, expected.clamp(-448, 448)
    flashinfer_call(query, cache, out=out, **scales)
    torch.testing.assert_close(out.float(), expected, rtol=precision, atol=300 * 2**-7)


@pytest.mark.parametrize(
    ("wrong", "error", "name"),
    [
        ({"kv_cache_sf": torch.zeros(1)}, NotImplementedError, "kv_cache_sf"),
        ({"o_scale": 2.0}, NotImplementedError, "o_scale"),
        ({"kv_layout": "nhd"}, ValueError, "kv_layout"),
        ({"q_len_per_req": 3}, ValueError, "q_len_per_req"),
        ({"mask": None}, ValueError, "mask"),
        ({"sinks": [0.0] * HEADS}, TypeError, "sinks"),
        ({"mask": torch.ones(BATCH, 2, 1, dtype=torch.uint16)}, ValueError, "mask"),
        ({"out": torch.empty(HEADS, 2 * BATCH, DIM)}, ValueError, "out"),
    ],
)
def test_flashinfer_refuses(wrong, error, name):
    options = {"q_len_per_req": 2, "mask": torch.ones(BATCH, 2, 2, dtype=torch.uint16)} | wrong
    with pytest.raises(error, match=name):
        flashinfer_call(torch.ones(2 * BATCH, HEADS, DIM), torch.ones(9, 2, PAGE, KV_HEADS, DIM), **options)

"""FlashInfer's calls against their documented meanings, written out here one request at a time."""

import math

import pytest
import torch
from compat_reference import (
    FP8,
    ahead_of,
    assert_compiles_whole,
    assert_near,
    attend,
    from_e2m1,
    ints,
    offsets_of,
    packed_tokens,
    scaled,
    signature,
)

from xqa.compat.flashinfer import (
    trtllm_batch_decode_with_kv_cache,
    trtllm_batch_decode_with_kv_cache_mla,
    xqa_batch_decode_with_kv_cache,
)

BATCH, HEADS, KV_HEADS, DIM, PAGE, RANK = 3, 4, 2, 64, 8, 48
LENGTHS = ints([9, 4, 17])
TABLE = ints([[4, 0, 7], [2, 8, 5], [6, 3, 1]])
SINKS = torch.tensor([0.0, 1.0, -2.0, 3.0])
WORKSPACE = torch.zeros(16, dtype=torch.uint8)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def xqa_call(query, cache, lengths=LENGTHS, table=TABLE, **options):
    return xqa_batch_decode_with_kv_cache(query, cache, WORKSPACE, table, lengths, 48, **options)


def trtllm_call(query, cache, lengths=LENGTHS, table=TABLE, **options):
    options = {"kv_layout": "NHD"} | options
    return trtllm_batch_decode_with_kv_cache(query, cache, WORKSPACE, table, lengths, 48, **options)


def mla_call(query, cache, lengths=LENGTHS, table=TABLE, rank=RANK, rotary=DIM - RANK, **options):
    return trtllm_batch_decode_with_kv_cache_mla(
        query, cache, WORKSPACE, 128, rank, rotary, table, lengths, 48, **options
    )


both_calls = pytest.mark.parametrize("call", [xqa_call, trtllm_call])


def reference(queries, k, v, lengths=LENGTHS, table=TABLE, masks=None, **options):
    """`k` and `v` are "NHD" pages. Returns the packed output, and the lse in base 2."""
    outs, lses = [], []
    for b, query in enumerate(queries):
        length, count = int(lengths[b]), len(query)
        keys, values = (pages.float()[table[b]].flatten(0, 1)[:length] for pages in (k, v))
        ahead = ahead_of(count, length)
        seen = (ahead <= 0) & (ahead >= -options.get("window_left", length))
        if masks is not None:
            seen[:, length - count :] = masks[b]
        out, lse = attend(query, keys, values, seen, options.get("bmm1_scale", 1.0), sinks=options.get("sinks"))
        outs.append(out * options.get("bmm2_scale", 1.0))
        lses.append(lse.T / math.log(2))
    return torch.cat(outs), torch.cat(lses)


def pages(count=9, parts=2):
    return torch.randn(count, parts, PAGE, KV_HEADS, DIM)


OPTIONS = [
    {"bmm1_scale": 0.2, "bmm2_scale": 3.0, "window_left": 4, "sinks": SINKS},
    {"bmm1_scale": torch.tensor(0.2), "bmm2_scale": torch.tensor([3.0]), "window_left": torch.tensor(0)},
]


@both_calls
@pytest.mark.parametrize("form", ["stacked", "pair", "HND", "shared"])
@pytest.mark.parametrize("options", [{}, *OPTIONS])
def test_one_token(call, form, options):
    query, cache = torch.randn(BATCH, HEADS, DIM) / 4, pages(parts=1 if form == "shared" else 2)
    given = {"pair": cache.unbind(1), "HND": cache.transpose(2, 3).contiguous()}.get(form, cache)
    layout = {"kv_layout": "HND"} if form == "HND" else {}
    actual = call(query, given, LENGTHS.to(torch.uint32), TABLE.repeat(2, 1), **layout, **options)
    torch.testing.assert_close(actual, reference(query[:, None], cache[:, 0], cache[:, -1], **options)[0])


def draft_options(call, counts):
    if len(set(counts)) == 1:
        return {"q_len_per_req": counts[0]}
    if call is xqa_call:
        return {"q_len_per_req": max(counts), "q_cu_seq_lens": offsets_of(counts)}
    return {"q_len_per_req": None, "max_q_len": max(counts), "cum_seq_lens_q": offsets_of(counts)}


def trees(counts):
    """A mask for each request, and their rows as bits."""
    masks = [(torch.rand(count, count) < 0.5).tril() | torch.eye(count, dtype=torch.bool) for count in counts]
    rows = [sum(1 << j for j, seen in enumerate(row) if seen) for mask in masks for row in mask.tolist()]
    words = [[row >> 16 * word & 0xFFFF for word in range(2 * -(-max(counts) // 32))] for row in rows]
    return masks, torch.tensor(words, dtype=torch.uint16)


@both_calls
@pytest.mark.parametrize("counts", [[3, 3, 3], [35, 35, 35], [2, 0, 35], [4, 1, 0]])
def test_draft_trees(call, counts):
    table, lengths = torch.randperm(18).int().view(3, 6), torch.tensor([40, 35, 48])
    query, cache, (masks, bits) = torch.randn(sum(counts), HEADS, DIM), pages(18), trees(counts)
    options = {"mask": bits, "bmm1_scale": 0.2, **draft_options(call, counts)}
    expected, _ = reference(query.split(counts), *cache.unbind(1), lengths, table, masks, bmm1_scale=0.2)
    if len(set(counts)) == 1 and call is xqa_call:
        options["mask"], expected = (x.unflatten(0, (BATCH, -1)) for x in (bits, expected))
    torch.testing.assert_close(call(query, cache, lengths, table, **options), expected)

    out = torch.empty_like(query)
    assert call(query, cache, lengths, table, out=out, **options) is out
    torch.testing.assert_close(out, expected.view_as(out))


@both_calls
@pytest.mark.parametrize("counts", [[2, 2, 2], [3, 1, 0]])
def test_queries_padded_for_a_graph_need_no_rows_in_the_mask(call, counts):
    query, cache, (masks, bits) = torch.randn(6, HEADS, DIM) / 4, pages(), trees(counts[:2])
    out = call(query, cache, ints([9, 4, 0]), mask=bits, **draft_options(call, counts)).view_as(query)
    expected, _ = reference(query[:4].split(counts[:2]), *cache.unbind(1), masks=masks)
    torch.testing.assert_close(out, torch.cat([expected, torch.zeros(2, HEADS, DIM)]))
    with pytest.raises(ValueError, match="mask has 3 rows, but the queries need 4"):
        call(query, cache, ints([9, 4, 0]), mask=bits[:3], **draft_options(call, counts))


@pytest.mark.parametrize("counts", [[1, 1, 1], [3, 3, 3], [4, 0, 2]])
@pytest.mark.parametrize("options", OPTIONS)
def test_trtllm_drafts_are_causal_and_the_lse_is_in_base_2(counts, options):
    query, cache = torch.randn(sum(counts), HEADS, DIM), pages()
    expected = reference(query.split(counts), *cache.unbind(1), **options)
    options = options | draft_options(trtllm_call, counts)
    torch.testing.assert_close(trtllm_call(query, cache, return_lse=True, **options), expected)
    lse = torch.empty(HEADS, len(query)).T
    torch.testing.assert_close((trtllm_call(query, cache, lse=lse, **options), lse), expected)
    assert trtllm_call(query, cache, lse=lse, return_lse=True, **options)[1] is lse


def test_trtllm_takes_the_scale_in_base_2_first_and_sinks_in_a_list():
    query, cache = torch.randn(BATCH, HEADS, DIM), pages()
    options = {"bmm1_scale": 7.0, "bmm1_scale_log2": torch.tensor([0.2 * math.log2(math.e)]), "sinks": [SINKS]}
    expected, _ = reference(query[:, None], *cache.unbind(1), bmm1_scale=0.2, sinks=SINKS)
    torch.testing.assert_close(trtllm_call(query, cache, skip_softmax_threshold_scale_factor=9.0, **options), expected)


@pytest.mark.parametrize("q_len", [1, 2])
def test_trtllm_with_a_table_for_each_kv_head(q_len):
    query, cache = torch.randn(BATCH * q_len, HEADS, DIM) / 4, pages()
    tables, lengths = torch.stack([TABLE, TABLE.flip(0, 1)]), torch.stack([LENGTHS, LENGTHS.flip(0)])
    first, second = (
        reference(query.split(q_len), *cache.unbind(1), lengths[head], tables[head], sinks=SINKS) for head in (0, 1)
    )
    expected = [torch.cat([a[:, :2], b[:, 2:]], dim=1) for a, b in zip(first, second, strict=True)]
    options = {"enable_block_sparse_attention": True, "q_len_per_req": q_len, "sinks": SINKS, "return_lse": True}
    torch.testing.assert_close(trtllm_call(query, cache, lengths, tables, **options), expected)


@both_calls
@pytest.mark.parametrize(("dtype", "precision"), [(torch.bfloat16, 2**-7), (FP8, 2**-4 + 2**-7)])
def test_fp8(call, dtype, precision):
    query, cache = torch.randn(BATCH, HEADS, DIM).bfloat16(), pages().to(FP8)
    scales, out = {"bmm1_scale": 0.1, "bmm2_scale": 300.0}, torch.empty(BATCH, HEADS, DIM, dtype=dtype)
    expected, _ = reference(query[:, None], *cache.unbind(1), **scales)
    assert expected.max() > 448
    if dtype == FP8:
        scales["o_scale"], expected = 4.0, expected.clamp(-448, 448)
    call(query, cache, out=out, **scales)
    torch.testing.assert_close(out.float(), expected, rtol=precision, atol=300 * 2**-7)


@pytest.mark.parametrize(("out_dtype", "precision"), [(None, 2**-4), (torch.bfloat16, 2**-7), (torch.float16, 2**-10)])
def test_trtllm_with_fp8_queries(out_dtype, precision):
    query, cache = torch.randn(BATCH, HEADS, DIM).to(FP8), pages().to(FP8)
    out = trtllm_call(query, cache, bmm1_scale=0.1, out_dtype=out_dtype)
    assert out.dtype == (out_dtype or FP8)
    expected, _ = reference(query[:, None], *cache.unbind(1), bmm1_scale=0.1)
    torch.testing.assert_close(out.float(), expected, rtol=precision, atol=precision)


def interleaved(scales):
    """Within a head's page, the scale of token t and group g is number (t // 4 * groups + g) * 4 + t % 4."""
    groups, stored = scales.shape[-1], torch.empty_like(scales)
    for t in range(PAGE):
        for g in range(groups):
            row, column = divmod((t // 4 * groups + g) * 4 + t % 4, groups)
            stored[:, row, :, column] = scales[:, t, :, g]
    return stored


@pytest.mark.parametrize("layout", ["NHD", "HND"])
@pytest.mark.parametrize("count", [9, 40])
@pytest.mark.parametrize(("call", "backend"), [(xqa_call, None), (trtllm_call, "xqa"), (trtllm_call, "trtllm-gen")])
def test_nvfp4(call, backend, count, layout):
    query, table = torch.randn(BATCH, HEADS, DIM), ints([[4, 0, -1], [8, 99, 99], [6, 3, 1]])
    cache = torch.randint(256, (count, 2, PAGE, KV_HEADS, DIM // 2), dtype=torch.uint8)
    scales = torch.rand(count, 2, PAGE, KV_HEADS, DIM // 16).to(FP8)
    options = {"bmm1_scale": 0.1, "bmm2_scale": 0.5}
    expected, _ = reference(query[:, None], *scaled(from_e2m1(cache), scales).unbind(1), table=table % 9, **options)
    if backend == "trtllm-gen":
        scales[:, 1] = interleaved(scales[:, 1])
    if layout == "HND":
        cache, scales = (x.transpose(2, 3).contiguous() for x in (cache, scales))
    options |= (
        {"kv_cache_sf": scales.unbind(1), "backend": backend} if backend else {"kv_cache_sf": scales.view(torch.uint8)}
    )
    torch.testing.assert_close(call(query, cache, table=table, kv_layout=layout, **options), expected)


def test_nvfp4_with_a_table_for_each_kv_head():
    query, cache = torch.randn(BATCH, HEADS, DIM), torch.randint(256, (9, 2, PAGE, KV_HEADS, DIM // 2)).byte()
    options = {"kv_cache_sf": torch.rand(9, 2, PAGE, KV_HEADS, DIM // 16).to(FP8), "backend": "trtllm-gen"}
    options |= {"bmm1_scale": torch.tensor(0.1), "bmm2_scale": 0.5}
    out = trtllm_call(query, cache, LENGTHS.expand(2, -1), TABLE.expand(2, -1, -1), **SPARSE, **options)
    torch.testing.assert_close(out, trtllm_call(query, cache, **options))


def mla_queries(counts, dim=DIM, dtype=torch.float32):
    """Each request's queries, and the arguments that hand them over."""
    queries = [torch.randn(count, HEADS, dim).to(dtype) for count in counts]
    if len(set(counts)) == 1:
        return queries, {"query": torch.stack(queries)}
    return queries, {"query": torch.cat(queries), "cum_seq_lens_q": offsets_of(counts), "max_q_len": max(counts)}


@pytest.mark.parametrize("counts", [[1, 1, 1], [3, 3, 3], [4, 0, 2]])
@pytest.mark.parametrize("options", [{"bmm1_scale": 0.2, "bmm2_scale": 3.0, "sinks": SINKS}, OPTIONS[1]])
def test_mla(counts, options):
    options = {name: value for name, value in options.items() if name != "window_left"}
    (queries, given), cache = mla_queries(counts), torch.randn(9, PAGE, 1, DIM)
    out, lse = reference(queries, cache, cache[..., :RANK], **options)
    out = out.view(*given["query"].shape[:-1], RANK)
    torch.testing.assert_close(mla_call(cache=cache[:, :, 0], return_lse=True, **given, **options), (out, lse))
    natural = {"return_lse": True, "backend": "cute-dsl", "return_lse_base": "basee"}
    torch.testing.assert_close(mla_call(cache=cache[:, :, 0], **natural, **given, **options)[1], lse * math.log(2))
    buffers = {"out": torch.empty_like(out), "lse": torch.empty(out.shape[:-1])}
    assert mla_call(cache=cache.transpose(1, 2), **buffers, **given, **options) is buffers["out"]
    torch.testing.assert_close(buffers, {"out": out, "lse": lse.view(out.shape[:-1])})


def test_mla_in_fp8_gives_bfloat16():
    (queries, given), cache = mla_queries([2, 2, 2], dtype=FP8), torch.randn(9, PAGE, 1, DIM).to(FP8)
    out = mla_call(cache=cache[:, :, 0], bmm1_scale=0.1, **given)
    assert out.dtype == torch.bfloat16
    assert_near(out.flatten(0, 1), reference(queries, cache, cache[..., :RANK], bmm1_scale=0.1)[0])


@pytest.mark.parametrize("counts", [[2, 2, 2], [4, 0, 2]])
@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize("limit", [None, "by request", "by query", "sparse_mla_top_k_lens"])
def test_mla_sparse(counts, packed, limit):
    cache, keys = packed_tokens(656, 9, PAGE) if packed else [torch.randn(9, PAGE, 1, 576).bfloat16()] * 2
    queries, given = mla_queries(counts, 576, torch.bfloat16)
    places, kept = torch.randint(-20, 9 * PAGE, (6, 10)).clamp(min=-1), ints([3, 10, 0, 7, 1, 9])
    given |= {"lengths": None, "table": places.view(*given["query"].shape[:-2], 10), "sparse_mla_top_k": 10}
    if limit == "by request":
        given["lengths"], kept = LENGTHS, LENGTHS.repeat_interleave(ints(counts))
    elif limit is not None:
        given["lengths" if limit == "by query" else limit] = kept
    expected = []
    for query, row, count in zip(torch.cat(queries), places, kept if limit else [10] * 6, strict=True):
        k = keys.flatten(0, 1)[row[:count][row[:count] >= 0]]
        expected.append(attend(query[None], k, k[..., :512], torch.tensor(True), 0.04, sinks=SINKS)[0])
    out = mla_call(cache=cache[:, :, 0], rank=512, rotary=64, bmm1_scale=0.04, sinks=[SINKS], **given)
    assert_near(out.flatten(0, -3), torch.cat(expected))


NVFP4 = {"cache": torch.zeros(9, 2, PAGE, KV_HEADS, DIM // 2, dtype=torch.uint8)}
NVFP4_SCALES = torch.zeros(9, 2, PAGE, KV_HEADS, DIM // 16, dtype=FP8)
BOTH_REFUSE = [
    ({"kv_cache_sf": NVFP4_SCALES}, TypeError, "kv_cache_sf"),
    (NVFP4, ValueError, "kv_cache_sf"),
    (NVFP4 | {"kv_cache_sf": NVFP4_SCALES.float()}, TypeError, "kv_cache_sf"),
    (NVFP4 | {"kv_cache_sf": NVFP4_SCALES[..., :2]}, ValueError, "kv_cache_sf"),
    ({"cache": torch.ones(9, 3, PAGE, KV_HEADS, DIM)}, ValueError, "kv_cache"),
    ({"cache": [1, 2]}, TypeError, "kv_cache"),
    ({"o_scale": 2.0}, NotImplementedError, "o_scale"),
    ({"kv_layout": "nhd"}, ValueError, "kv_layout"),
    ({"q_len_per_req": 3}, ValueError, "q_len_per_req"),
    ({"window_left": 1.5}, TypeError, "window_left"),
    ({"sinks": [0.0] * HEADS}, TypeError, "sinks"),
    ({"mask": torch.ones(BATCH, 2, 1, dtype=torch.uint16)}, ValueError, "mask"),
    ({"mask": torch.ones(BATCH, 2, 4, dtype=torch.uint16)}, ValueError, "mask"),
    ({"mask": torch.ones(BATCH, 2, 4, dtype=torch.bool)}, ValueError, "mask"),
    ({"out": torch.empty(HEADS, 2 * BATCH, DIM)}, ValueError, "out"),
]
SPARSE = {"enable_block_sparse_attention": True}
TRTLLM_REFUSES = [
    ({"out_dtype": "nvfp4"}, NotImplementedError, "out_dtype"),
    ({"o_sf_scale": 300.0}, NotImplementedError, "o_sf_scale"),
    ({"uses_shared_paged_kv_idx": False}, NotImplementedError, "uses_shared_paged_kv_idx"),
    ({"backend": "fa2"}, ValueError, "backend"),
    ({"out_dtype": FP8, "out": torch.empty(2 * BATCH, HEADS, DIM)}, TypeError, "out_dtype"),
    ({"cum_seq_lens_q": offsets_of([2, 2, 2])}, ValueError, "max_q_len"),
    ({"lse": torch.empty(HEADS, 2 * BATCH)}, ValueError, "lse"),
    ({"lse": torch.empty(2 * BATCH, HEADS).half()}, TypeError, "lse"),
    ({"lse": torch.empty(HEADS).expand(2 * BATCH, -1)}, RuntimeError, "single memory location"),
    (NVFP4 | {"kv_cache_sf": NVFP4_SCALES}, ValueError, "backend must name"),
    (
        {"cache": NVFP4["cache"][:, :, :6], "kv_cache_sf": NVFP4_SCALES[:, :, :6], "backend": "trtllm-gen"},
        ValueError,
        "page size",
    ),
    (SPARSE | {"table": torch.stack([TABLE, TABLE + 9]), "lengths": LENGTHS.expand(2, -1)}, ValueError, "block_table"),
    (SPARSE, ValueError, "for each of 2 heads"),
    (SPARSE | {"window_left": 3}, ValueError, "window_left"),
]


@pytest.mark.parametrize(
    ("call", "wrong", "error", "name"),
    [(xqa_call, *row) for row in [*BOTH_REFUSE, ({"mask": None}, ValueError, "mask")]]
    + [(trtllm_call, *row) for row in BOTH_REFUSE + TRTLLM_REFUSES],
)
def test_a_wrong_call_is_refused_before_it_writes(call, wrong, error, name):
    out = torch.zeros(2 * BATCH, HEADS, DIM)
    valid = {"cache": pages(), "q_len_per_req": 2, "mask": torch.ones(BATCH, 2, 2, dtype=torch.uint16), "out": out}
    with pytest.raises(error, match=name):
        call(torch.ones(2 * BATCH, HEADS, DIM), **valid | wrong)
    assert not out.any()


@pytest.mark.parametrize(
    ("wrong", "error", "name"),
    [
        ({"enable_dcp": True}, NotImplementedError, "enable_dcp"),
        ({"uses_shared_paged_kv_idx": False}, NotImplementedError, "uses_shared_paged_kv_idx"),
        ({"backend": "cute-dsl", "return_lse": True}, ValueError, "return_lse_base"),
        ({"return_lse_base": "e"}, ValueError, "return_lse_base"),
        (
            {"sparse_mla_top_k": 3, "table": TABLE[:, None], "cache": torch.ones(DIM).expand(2**28, PAGE, DIM)},
            ValueError,
            f"kv_cache .* {2**30 - 1} tokens",
        ),
        ({"rank": 32}, ValueError, "kv_lora_rank"),
        ({"lengths": None}, ValueError, "seq_lens"),
        ({"sparse_mla_top_k_lens": LENGTHS}, ValueError, "sparse_mla_top_k_lens"),
        ({"sparse_mla_top_k": 3}, ValueError, "block_tables"),
        ({"sparse_mla_top_k": 3, "table": TABLE[:, None], "lengths": LENGTHS[:2]}, ValueError, "seq_lens"),
        ({"cum_seq_lens_q": offsets_of([1, 1, 1])}, ValueError, "query"),
        ({"max_q_len": 1}, ValueError, "max_q_len"),
        ({"cache": torch.ones(9, 2, PAGE, DIM)}, ValueError, "kv_cache"),
        ({"cache": torch.ones(9, PAGE, 584, dtype=torch.uint8)}, ValueError, "656 bytes"),
        ({"cache": torch.ones(9, PAGE, 656, dtype=torch.uint8), "bmm2_scale": 2.0}, NotImplementedError, "bmm2_scale"),
    ],
)
def test_mla_refuses(wrong, error, name):
    with pytest.raises(error, match=name):
        mla_call(torch.ones(BATCH, 1, HEADS, DIM), **{"cache": torch.ones(9, PAGE, DIM)} | wrong)


def test_the_calls_compile_whole_with_a_dynamic_batch():
    def step(q, cache, lengths):
        table, mask = torch.arange(q.shape[0])[:, None], lengths.new_full((q.shape[0], 2, 1), 3)
        return (
            xqa_call(q.flatten(0, 1), cache, lengths, table, q_len_per_req=2, mask=mask),
            trtllm_call(q.flatten(0, 1), cache, lengths, table, q_len_per_req=2, return_lse=True),
            mla_call(q, cache[:, 0, :, 0], lengths, table),
        )

    assert_compiles_whole(step, lambda n: (torch.randn(n, 2, HEADS, DIM), pages(n), torch.arange(3, 3 + n).int()))


def test_signatures_are_the_librarys_own():
    head = "query kv_cache workspace_buffer block_tables seq_lens max_seq_len bmm1_scale=1.0 bmm2_scale=1.0"
    assert signature(xqa_batch_decode_with_kv_cache) == (
        f"{head} window_left=-1 out=None sinks=None kv_layout='NHD' enable_pdl=None q_len_per_req=1 o_scale=1.0 "
        "mask=None kv_cache_sf=None q_cu_seq_lens=None"
    )
    assert signature(trtllm_batch_decode_with_kv_cache) == (
        f"{head} window_left=-1 out=None out_dtype=None o_sf_scale=None o_sf_vec_size=None sinks=None kv_layout='HND' "
        "enable_pdl=None backend='auto' q_len_per_req=1 o_scale=1.0 mask=None max_q_len=None cum_seq_lens_q=None "
        "skip_softmax_threshold_scale_factor=None kv_cache_sf=None uses_shared_paged_kv_idx=True lse=None "
        "return_lse=False bmm1_scale_log2=None multi_ctas_kv_counter_buffer=None enable_block_sparse_attention=False "
        "bf16q_fp8kv_transform_mode=None"
    )
    assert signature(trtllm_batch_decode_with_kv_cache_mla) == (
        "query kv_cache workspace_buffer qk_nope_head_dim kv_lora_rank qk_rope_head_dim block_tables seq_lens "
        "max_seq_len sparse_mla_top_k=0 out=None bmm1_scale=1.0 bmm2_scale=1.0 sinks=None "
        "skip_softmax_threshold_scale_factor=None enable_pdl=None backend='auto' is_var_seq=True "
        "uses_shared_paged_kv_idx=True lse=None return_lse=False cute_dsl_impl='auto' kv_scale_format='auto' "
        "cum_seq_lens_q=None max_q_len=None multi_ctas_kv_counter_buffer=None sparse_mla_top_k_lens=None "
        "enable_dcp=False cp_world=1 cp_rank=0 causal_seqlens_kv_global=None use_fp16_softmax=None "
        "return_lse_base=None"
    )

"""A wrong call raises, names the argument and writes nothing, through the API and through the torch ops alike."""

import math
import re

import pytest
import torch
from support import FP8, ramp_cache, zero_queries
from support.formats import bits

import xqa

HALF = torch.float16


def ints(*shape):
    return torch.zeros(shape, dtype=torch.int32)


def valid_arguments():
    """Those of torch.ops.xqa.append_and_decode_out."""
    kv = ramp_cache([3, 5])
    new = zero_queries(2, heads=2) + 9
    return {
        **{"q": zero_queries(2), "k_cache": kv.k, "v_cache": kv.v, "k": new, "v": new.clone(), "layout": "NHD"},
        **{"seq_lens": torch.tensor([3, 5]), "block_table": kv.block_table, "out": zero_queries(2) + 7},
    }


CACHE_OPTIONS = ("cyclic_from", "cache_indirection", "k_token_scales", "v_token_scales")


def through_api(k_cache, v_cache, layout, block_table, rope_cos=None, rope_sin=None, **options):
    cache = {name: options.pop(name) for name in CACHE_OPTIONS if name in options}
    cache |= {f"{x}_scale": options.pop(f"{x}_scales", options.pop(f"{x}_scale", 1.0)) for x in "kv"}
    if "out_scales" in options:
        options["out_scale"] = options.pop("out_scales")
    if block_table is None:
        kv = xqa.KVLinearBuffer(k_cache, v_cache, layout=layout, **cache)
    else:
        kv = xqa.KVBlockArray(k_cache, v_cache, block_table, layout=layout, **cache)
    xqa.decode_attention(kv=kv, rope=None if rope_cos is None else xqa.Rope(rope_cos, rope_sin), **options)


def through_op(**arguments):
    torch.ops.xqa.append_and_decode_out(lse=None, **arguments)


def assert_refused(call, impl, change, error, text):
    valid = valid_arguments()
    written = [valid[name] for name in ("k_cache", "v_cache", "out")]
    before = [bits(tensor).clone() for tensor in written]
    changes = {name: value(valid) if callable(value) else value for name, value in change.items()}
    with pytest.raises(error, match=re.escape(text)):
        call(**{**valid, "impl": impl, **changes})
    assert all(torch.equal(bits(tensor), was) for tensor, was in zip(written, before, strict=True))


def caches(*shape, dtype=HALF):
    return {"k_cache": torch.zeros(shape).to(dtype), "v_cache": torch.zeros(shape).to(dtype)}


def rope(*shape, dtype=torch.float32):
    return {"rope_cos": torch.ones(shape, dtype=dtype), "rope_sin": torch.ones(shape, dtype=dtype)}


LINEAR = {"block_table": None}
INT8 = caches(2, 16, 2, 64, dtype=torch.int8)
SCALES = torch.ones(2, 16, 2, 1)
ODD_ADDRESS = torch.frombuffer(bytearray(9), dtype=torch.int32, offset=1)

WRONG_VALUES = [
    ({"mask": ints(2, 16).bool()}, "mask must be in the form of q"),
    ({"mask": ints(2, 8, 1, 16).bool()}, "mask must be in the form of q"),
    ({"mask": ints(2, 2, 16).bool()}, "[..., heads, tokens] = [2, 8, 16], not [2, 2, 16]"),
    ({"mask": ints(3, 1, 16).float()}, "mask must be in the form of q"),
    ({"mask": torch.tensor(True)}, "mask must be in the form of q"),
    ({"mask": lambda valid: valid["out"]}, "out is written, so it must not overlap mask"),
    ({"lookahead": 2}, "lookahead shows a query later tokens, so it needs causal=False"),
    ({"lookahead": -1, "causal": False}, "lookahead must not be negative"),
    ({"q": zero_queries(2, heads=7)}, "q has 7 heads"),
    ({"q": zero_queries(2, 8, heads=1)}, "SDPA's query needs .transpose(1, 2)"),
    ({"q": zero_queries(2, heads=0)}, "q has 0 heads"),
    ({"q": zero_queries(1, 1, heads=1).expand(2, 1, 2**17, 64)}, "q has 131072 heads; the limit is 65535"),
    ({"q": zero_queries(1).expand(2**30, 8, 64)}, "q has 1073741824 requests"),
    ({"q": zero_queries(2, dim=32)}, "q must be [..., heads, the cache's dim]"),
    ({"q": zero_queries()}, "q must be [batch, heads, dim]"),
    ({"q": torch.tensor(1.0)}, "q must be [batch, heads, dim]"),
    ({"q": zero_queries(2, 1, 1)}, "q has too many dimensions"),
    ({"layout": "HND"}, "is the layout right?"),
    ({"layout": "nhd"}, "layout must be 'HND' or 'NHD'"),
    ({"k_cache": lambda a: a["k_cache"][0]}, "kv.k must be [rows, slots, kv_heads, dim]"),
    ({"v_cache": lambda a: a["v_cache"][:1]}, "kv.v must be"),
    ({"k_cache": torch.zeros(2, 16, 2, 128, dtype=HALF)[..., ::2]}, "kv.k must have stride 1"),
    (caches(2, 16, 2, 584), "kv.k has 584 channels in its head dim; the limit is 576"),
    (caches(2, 16, 2, 576), "kv.v has 576 channels in its head dim; the limit is 512"),
    (caches(2, 16, 0, 64), "kv needs at least one head"),
    ({"block_table": ints(1, 1)}, "block_table must be [batch, blocks] with at least 2 rows"),
    ({"block_table": ints(2)}, "block_table must be [batch, blocks]"),
    (LINEAR | caches(1, 16, 2, 64), "kv has 1 rows"),
    (LINEAR | {"cyclic_from": 16}, "cyclic_from"),
    (LINEAR | {"cyclic_from": -1}, "cyclic_from"),
    (LINEAR | {"cache_indirection": ints(2, 15)}, "cache_indirection must be [batch, slots]"),
    ({"k_scale": 0.0}, "k_scale must be positive"),
    ({"k_scale": 1e300}, "k_scale must be finite"),
    ({"v_scale": math.nan}, "v_scale must be positive"),
    ({"k_scales": torch.ones(3)}, "k_scale must hold one value"),
    ({"v_scales": torch.ones(1, 2)}, "v_scale must hold one value"),
    ({"seq_lens": ints(3)}, "seq_lens must be [batch] = [2]"),
    ({"seq_lens": ints(2, 1)}, "seq_lens must be [batch]"),
    ({"seq_lens": ODD_ADDRESS}, "seq_lens must start at a multiple of its element size"),
    ({"seq_starts": ints(1)}, "seq_starts must be [batch]"),
    ({"cu_seqlens_q": ints(2)}, "cu_seqlens_q"),
    ({"cu_seqlens_q": ints(0)}, "cu_seqlens_q must be [batch + 1]"),
    ({"cu_seqlens_q": ints(3), "q": zero_queries(2, 1)}, "q must be [tokens, heads, dim]"),
    ({"cu_seqlens_q": ints(3), "max_q_len": -1}, "max_q_len"),
    ({"cu_seqlens_q": ints(3), "max_q_len": 2, "draft_mask": ints(2, 1, 1).bool()}, "draft_mask must be"),
    ({"max_q_len": 1}, "max_q_len goes with cu_seqlens_q"),
    ({"draft_mask": ints(2, 2, 2).bool()}, "draft_mask must be [batch, q_len, q_len]"),
    ({"scale": math.nan}, "scale must be finite"),
    ({"scale": -1e39}, "scale must be finite"),
    ({"softcap": 0.0}, "softcap must be positive"),
    ({"softcap": math.inf}, "softcap must be positive and finite"),
    ({"window": 0}, "window"),
    ({"window": -1}, "window"),
    ({"sink_tokens": -1}, "sink_tokens"),
    ({"sinks": torch.zeros(2)}, "sinks must be [heads] = [8]"),
    ({"alibi_slopes": torch.zeros(3, 8)}, "alibi_slopes must be [heads] or [batch, heads] = [2, 8]"),
    ({"k": zero_queries(2)}, "k must be [..., kv_heads, dim]"),
    ({"v": zero_queries(2, 1, heads=2)}, "v must be [..., kv_heads, value dim]"),
    ({"v": None}, "v is required"),
    ({"v_cache": lambda a: a["k_cache"]}, "v must be left out or be the same view of k"),
    (rope(16, 33), "rope.cos must be [positions, rotated_dim / 2]"),
    (rope(16, 0), "rope.cos must be [positions, rotated_dim / 2]"),
    (rope(16), "rope.cos must be [positions, rotated_dim / 2]"),
    (rope(16, 8) | {"rope_sin": torch.ones(15, 8)}, "rope.sin must be the shape of rope.cos"),
    ({"out": zero_queries(1)}, "out must be [..., heads, value dim] = [2, 8, 64]"),
    ({"out": zero_queries(1).expand(2, 8, 64)}, "out is written, so its elements must not overlap"),
    ({"out": zero_queries(2).as_strided((2, 8, 64), (256, 32, 1))}, "out is written, so its elements must not overlap"),
    ({"out": lambda a: a["q"]}, "out is written, so it must not overlap q"),
    ({"out": lambda a: a["v_cache"][:, 8:, 1]}, "out is written, so it must not overlap kv.v"),
    ({"k": lambda a: a["k_cache"][:, 0]}, "kv.k is written, so it must not overlap k"),
    (
        {"k_cache": lambda a: a["k_cache"][:1].expand(2, -1, -1, -1)},
        "kv.k is written, so its elements must not overlap",
    ),
    (
        {"k_cache": lambda a: a["k_cache"][:, :15], "v_cache": lambda a: a["k_cache"][:, 1:]},
        "kv.k is written, so it must not overlap kv.v",
    ),
    ({"kernel_type": "volta"}, "kernel_type must be 'ampere' or 'hopper', not 'volta'"),
    ({"k_scales": torch.ones(2, 32)}, "k_scale must hold one value, or be [kv_heads] or [kv_heads, dim] = [2, 64]"),
    ({"k_token_scales": SCALES}, "k_token_scales goes with a cache of 8 or 4 bits, but kv.k is float16"),
    (INT8 | {"k_token_scales": SCALES[..., 0]}, "k_token_scales must be [rows, slots, kv_heads, groups]"),
    (
        INT8 | {"v_token_scales": SCALES[:, 1:]},
        "v_token_scales must be [rows, slots, kv_heads, groups] = [2, 16, 2, 1]",
    ),
    (INT8 | {"k_token_scales": torch.ones(2, 16, 2, 0)}, "k_token_scales has 0 groups for 64 channels"),
    (INT8 | {"k_token_scales": torch.ones(2, 16, 2, 3)}, "k_token_scales has 3 groups"),
    (INT8 | {"k_token_scales": torch.ones(2, 16, 2, 8)}, "a group is the whole head or a multiple of 16 channels"),
    (INT8 | {"k_token_scales": SCALES[:1].expand_as(SCALES)}, "k_token_scales is written, so its elements must not"),
    (
        INT8 | {"k_token_scales": SCALES, "v_token_scales": SCALES},
        "k_token_scales is written, so it must not overlap v_",
    ),
    (
        INT8 | {"k_token_scales": INT8["k_cache"][..., :4].view(torch.float32)},
        "kv.k is written, so it must not overlap k_token_scales",
    ),
    (INT8 | {"v_cache": INT8["k_cache"], "v": None, "k_token_scales": SCALES}, "v is required"),
    ({"qv": zero_queries(2, dim=32)}, "qv must be [..., heads, value dim] = [2, 8, 64]"),
    ({"qv": lambda a: a["out"]}, "out is written, so it must not overlap qv"),
    (
        {"causal": False, "draft_mask": ints(2, 1, 1).bool()},
        "causal=False shows each query every new token, so it does not go with draft_mask",
    ),
    ({"draft_mask": ints(1, 1, 1).bool()}, "draft_mask must be [batch, q_len, q_len] = [2, 1, 1]"),
    (LINEAR | {"cache_indirection": ints(1, 16)}, "cache_indirection must be [batch, slots] with at least 2 rows"),
    ({"chunk": 0}, "chunk must be at least 1"),
    ({"token_indices": ints()}, "token_indices must be"),
    ({"token_indices": ints(2)}, "token_indices must be"),
    ({"token_indices": ints(3, 4)}, "token_indices must be [..., kv_heads, n] or [..., n] = [2, 4]"),
    ({"token_indices": ints(2, 8, 4)}, "token_indices must be [..., n] or [..., kv_heads, n] = [2, 2, 4]"),
    ({"token_indices": ints(1).expand(2, 2**30)}, "token_indices has 1073741824 entries in a list"),
    ({"shared_prefix": -1}, "shared_prefix must not be negative"),
    ({"shared_prefix": 17}, "shared_prefix is 17, past the cache's capacity, 16"),
    (
        LINEAR | {"shared_prefix": 2, "cyclic_from": 1},
        "shared_prefix is 2, but request 0 overwrites its slots from cyclic_from",
    ),
    ({"rope_positions": ints(2)}, "rope_positions names rows of the tables of rope, so it needs rope"),
    (rope(16, 8) | {"rope_positions": ints(2, 1)}, "rope_positions must be one per new token = [2]"),
    ({"out_scale": 0.0}, "out_scale must be positive"),
    ({"out_scales": torch.ones(2)}, "out_scale must be one value"),
    ({"impl": "fast"}, "'auto', 'precompiled', 'jit', 'cpu', 'torch', not 'fast'"),
]

WRONG_DTYPES = [
    ({"q": zero_queries(2).bfloat16()}, "q must have the dtype of the cache, float16"),
    ({"q": zero_queries(2).double()}, "q has a dtype or layout that xqa does not take: float64"),
    (
        {"q": zero_queries(2).to(FP8)} | caches(2, 16, 2, 64, dtype=FP8),
        "q must have dtype float32, float16 or bfloat16",
    ),
    (caches(2, 16, 2, 64, dtype=torch.uint8), "kv.k has a dtype"),
    (caches(2, 16, 2, 64, dtype=torch.float8_e4m3fnuz), "kv.k has a dtype"),
    (caches(2, 16, 2, 64, dtype=torch.int32), "kv.k must have dtype"),
    ({"v_cache": lambda a: a["v_cache"].float()}, "kv.v, unless it is narrow, must have the dtype of q"),
    ({"seq_lens": torch.tensor([3.0, 5.0])}, "seq_lens must have dtype int32 or int64"),
    ({"seq_starts": ints(2).bool()}, "seq_starts must have dtype"),
    ({"block_table": ints(2, 1).short()}, "block_table has a dtype"),
    ({"cu_seqlens_q": torch.zeros(3)}, "cu_seqlens_q must have dtype"),
    ({"draft_mask": torch.ones(2, 1, 1)}, "draft_mask must have dtype bool"),
    ({"k_scales": torch.ones(2).half()}, "k_scale must have dtype float32"),
    ({"sinks": ints(8)}, "sinks must have dtype"),
    ({"sinks": torch.ones(8).to_sparse()}, "sinks has a dtype or layout"),
    ({"k": zero_queries(2, heads=2).float()}, "k must have the dtype of q"),
    ({"v": zero_queries(2, heads=2).float()}, "v must have the dtype of k"),
    ({"out": zero_queries(2).bfloat16()}, "out, unless it is float32 or float8_e4m3fn, must have the dtype of q"),
    (rope(16, 8, dtype=torch.int32), "rope.cos must have dtype"),
    ({"v_cache": lambda a: a["v_cache"].view(torch.uint8)}, "uint8. It could hold FP8 or FP4"),
    (
        INT8 | {"k_token_scales": SCALES.half()},
        "k_token_scales must have dtype float32, float8_e4m3fn or float8_e8m0fnu",
    ),
    ({"qv": zero_queries(2).float()}, "qv must have the dtype of q"),
    ({"token_indices": torch.zeros(2, 4)}, "token_indices must have dtype int32 or int64"),
    (rope(16, 8) | {"rope_positions": torch.zeros(2)}, "rope_positions must have dtype"),
    (
        {"out": zero_queries(2).to(torch.float8_e5m2)},
        "out, unless it is float32 or float8_e4m3fn, must have the dtype of q",
    ),
    ({"out_scales": torch.ones(1).half()}, "out_scale must have dtype float32"),
]

# The dispatcher refuses these itself, in its own words.
WRONG_TYPES = [
    ({"q": None}, "q must be a tensor"),
    ({"q": 1.0}, "q must be a tensor"),
    ({"seq_lens": [3, 5]}, "seq_lens must be a tensor"),
    ({"seq_lens": 5}, "seq_lens must be a tensor"),
    ({"k_cache": None}, "k must be a tensor"),
    ({"block_table": [[0], [1]]}, "block_table must be a tensor"),
    ({"sinks": [0.0] * 8}, "sinks must be a tensor"),
    ({"out": "q"}, "out must be a tensor"),
    ({"window": 4.0}, "window must be an int"),
    ({"window": True}, "window must be an int"),
    ({"window": (3, 0)}, "window must be an int"),
    ({"window": torch.tensor(3.0)}, "window must be an int"),
    ({"scale": "1"}, "scale must be a float"),
    ({"scale": torch.ones(2)}, "scale must be a float"),
    ({"k_scale": None}, "k_scale must be a float"),
    ({"check": "no"}, "check must be a bool"),
    ({"causal": None}, "causal must be a bool"),
    ({"chunk": 4.0}, "chunk must be an int"),
    ({"chunk": torch.tensor(4, device="meta")}, "chunk must be an int, or a CPU tensor of one value"),
    ({"out_scale": None}, "out_scale must be a float"),
    ({"token_indices": [[0], [1]]}, "token_indices must be a tensor"),
    (INT8 | {"k_token_scales": 1.0}, "k_token_scales must be a tensor"),
    ({"slots": ints(2)}, "unexpected keyword argument 'slots'"),
]


def cases(table):
    return pytest.mark.parametrize("change, text", table, ids=[text for _, text in table])


both_ways = pytest.mark.parametrize("call", [through_api, through_op])


@both_ways
def test_the_unchanged_call_is_valid(call, host):
    arguments = valid_arguments()
    call(**arguments, impl=host.impl)
    assert arguments["out"][:, 0, 0].tolist() == pytest.approx([10 / 3, 3], rel=1e-3)


@both_ways
@cases(WRONG_VALUES)
def test_wrong_value(call, change, text):
    for impl in ("auto", "precompiled", "jit", "cpu", "torch"):
        assert_refused(call, impl, change, ValueError, text)


@both_ways
@cases(WRONG_DTYPES)
def test_wrong_dtype(call, change, text):
    for impl in ("auto", "precompiled", "jit", "cpu", "torch"):
        assert_refused(call, impl, change, TypeError, text)


@cases(WRONG_TYPES)
def test_wrong_python_type(change, text):
    assert_refused(through_api, "auto", change, TypeError, text)


@both_ways
@pytest.mark.parametrize("name", ["q", "k_cache", "seq_lens", "block_table", "out"])
def test_mixed_devices(call, name):
    assert_refused(call, "auto", {name: lambda a: a[name].to("meta")}, ValueError, "meta")


@pytest.mark.parametrize("name", ["q", "seq_lens", "block_table"])
def test_one_tensor_left_on_the_host(device, name):
    if device == "cpu":
        pytest.skip("needs --device")
    arguments = {key: x.to(device) if torch.is_tensor(x) and key != name else x for key, x in valid_arguments().items()}
    with pytest.raises(ValueError, match=f"{name} is on (device )?cpu"):
        through_api(**arguments)


@pytest.mark.parametrize("grad", [False, True], ids=["direct", "through_op"])
@pytest.mark.parametrize(
    "options", [{"v": zero_queries(1, heads=2)}, {"rope_positions": ints(1)}, {"rope": xqa.Rope(*torch.ones(2, 9, 8))}]
)
def test_options_of_an_append_need_k(options, grad):
    with pytest.raises(ValueError, match=r"k is required|needs k|needs rope"):
        xqa.decode_attention(zero_queries(1).requires_grad_(grad), ramp_cache([5]), torch.tensor([5]), **options)


@pytest.mark.parametrize(
    "seq_lens, options, text",
    [
        (None, {}, "seq_lens is required"),
        (ints(2), {"slots": ints(2)}, "slots stands in place of seq_lens"),
        (None, {"slots": ints(3)}, "slots must be one per new token"),
        (None, {"slots": ints(2), "rope": xqa.Rope(*torch.ones(2, 9, 8))}, "does not go with slots"),
    ],
)
def test_wrong_append(host, seq_lens, options, text):
    with pytest.raises(ValueError, match=text):
        host.append(ramp_cache([3, 5]), zero_queries(2, heads=2), zero_queries(2, heads=2), seq_lens, **options)


@pytest.mark.parametrize("call", [xqa.decode_attention, xqa.explain])
@pytest.mark.parametrize("grad", [False, True], ids=["direct", "through_op"])
@pytest.mark.parametrize(
    "q_shape, value_dim, options, text",
    [
        ((1, 2**30, 1, 128), 128, {"return_lse": True}, "q has 1073741824 tokens"),
        ((1, 2**20, 2**15, 128), 128, {}, "tokens x heads"),
        ((1, 1, 1, 2**40), 128, {}, "the cache's dim"),
        ((1, 2**29, 1, 0), 512, {}, "the cache's dim"),
        ((1, 1, 1, 128), 2**40, {}, "kv.v"),
        ((1, 2**29, 3, 128), 128, {"window": 0}, "window"),
    ],
)
def test_limits_come_before_the_results_are_allocated(call, grad, q_shape, value_dim, options, text):
    q = torch.zeros((), requires_grad=grad).expand(q_shape)
    v = torch.zeros(()).expand(1, 1, 4, value_dim) if value_dim > 512 else torch.zeros(1, 1, 4, value_dim)
    with pytest.raises(ValueError, match=text):
        call(q, xqa.KVLinearBuffer(torch.zeros(1, 1, 4, 128), v, layout="HND"), torch.tensor([4]), **options)


def test_limits_come_before_an_lse_is_allocated_beside_out():
    q, kv = zero_queries(1, 1).expand(1, 2**40, 8, 64), ramp_cache([5])
    with torch.profiler.profile(), pytest.raises(ValueError, match="q has 1099511627776 tokens"):
        xqa.decode_attention(q, kv, torch.tensor([5]), out=zero_queries(1), return_lse=True)


@pytest.mark.parametrize("grad", [False, True], ids=["direct", "through_op"])
@pytest.mark.parametrize("function, name", [(xqa.index_scores, "head_weights"), (xqa.attention_scores, "lse")])
@pytest.mark.parametrize(
    "given, options, error, text",
    [
        (torch.ones(1, 2), {}, ValueError, "{} must be [..., heads] = [1, 8]"),
        (ints(1, 8), {}, TypeError, "{} must have dtype float32"),
        (None, {}, TypeError, "{} must be a tensor"),
        (torch.ones(1, 8), {"window": 0}, ValueError, "window"),
        (torch.ones(1, 8), {"sinks": torch.ones(8)}, TypeError, "scores() got an unexpected keyword argument 'sinks'"),
        (torch.ones(1, 8), {"mask": ints(1, 1, 16)}, TypeError, "mask, unless it is bool or float32, must have"),
        (torch.ones(1, 8), {"cyclic_from": 0}, ValueError, "cyclic_from, under which a slot is no token's index"),
        (torch.ones(1, 8), {"q": zero_queries(1, 1).expand(1, 2**40, 8, 64)}, ValueError, "q has 1099511627776 tokens"),
    ],
)
def test_wrong_scores(function, name, grad, given, options, error, text):
    options = dict(options)
    q, kv = options.pop("q", zero_queries(1)), ramp_cache([5], "linear", cyclic_from=options.pop("cyclic_from", None))
    with pytest.raises(error, match=re.escape(text.format(name))):
        function(q.detach().requires_grad_(grad), kv, torch.tensor([5]), given, **options)


def test_wrong_objects():
    q, kv, lengths = zero_queries(1), ramp_cache([5]), torch.tensor([5])
    with pytest.raises(TypeError, match="layout"):
        xqa.KVLinearBuffer(kv.k, kv.v)
    with pytest.raises(TypeError, match="kv must be a KVLinearBuffer or a KVBlockArray"):
        xqa.decode_attention(q, (kv.k, kv.v), lengths)
    with pytest.raises(TypeError, match="rope must be a Rope"):
        xqa.decode_attention(q, kv, lengths, rope=(q, q))
    with pytest.raises(ValueError, match="do not go with block_table"):
        torch.ops.xqa.decode_attention(q, kv.k, kv.v, lengths, "NHD", kv.block_table, cyclic_from=0)


def test_overlap_is_judged_byte_for_byte():
    """Random views of one buffer are refused as q and out exactly when they share an element."""
    generator = torch.Generator().manual_seed(0)
    kv, lengths = ramp_cache([5, 5], kv_heads=1, dim=4), torch.tensor([5, 5])
    buffer, verdicts = torch.zeros(200, dtype=HALF), set()

    def random_view():
        step, head_gap, row_gap, offset = torch.randint(6, (4,), generator=generator).tolist()
        head = 4 * (step + 1) + head_gap
        return (2, 2, 4), (2 * head + row_gap, head, step + 1), 5 * offset

    for _ in range(300):
        views = random_view(), random_view()
        first, second = ({*torch.arange(200).as_strided(*view).flatten().tolist()} for view in views)
        try:
            xqa.decode_attention(buffer.as_strided(*views[0]), kv, lengths, out=buffer.as_strided(*views[1]))
            refused = False
        except ValueError:
            refused = True
        assert refused == bool(first & second), views
        verdicts.add(refused)
    assert verdicts == {False, True}

"""Each instruction set of the CPU implementation."""

import math
import subprocess
import sys
from itertools import product

import pytest
import torch
from support import ANYTHING, FP8, Problem, assert_means, assert_rows_close, draw_spec, ramp_cache, zero_queries
from support.cpus import NEEDS, SUPPORTED, beside_a_guard_page
from support.formats import E5M2, E8M0, FORMATS, FP4, FP8_PER_32, MXFP4, NVFP4, Format, bits, store, widen

import xqa

WIDE = [torch.float32, torch.float16, torch.bfloat16]
TYPE_PAIRS = [(dtype, storage) for dtype in WIDE for storage in (dtype, FP8, E5M2, torch.int8)]


def explained_kernel():
    return xqa.explain(zero_queries(1), ramp_cache([5]), torch.tensor([5])).kernel


def attend(q, k, v, k_token_scales=None, v_token_scales=None, **options):
    """Over whole rows of an NHD linear buffer."""
    lengths = torch.full((len(k),), k.shape[1])
    kv = xqa.KVLinearBuffer(k, v, layout="NHD", k_token_scales=k_token_scales, v_token_scales=v_token_scales)
    return xqa.decode_attention(q, kv, lengths, impl="cpu", **options)


def every_value(dtype):
    codes = torch.arange(256**dtype.itemsize, dtype=torch.int32)
    return codes.to(torch.uint8 if dtype.itemsize == 1 else torch.int16).view(dtype)


def assert_same(got, want):
    torch.testing.assert_close(got.float(), want.float(), rtol=0, atol=0, equal_nan=True)


def test_the_best_supported_is_the_default(monkeypatch):
    monkeypatch.delenv("XQA_CPU_ISA", raising=False)
    assert explained_kernel() == SUPPORTED[0]


def test_the_variable_chooses(isa):
    assert explained_kernel() == isa


@pytest.mark.parametrize("isa", ["amx", "avx512_bf16"], indirect=True)
def test_only_the_amx_path_asks_linux_for_its_registers(isa):
    program = (
        "import ctypes, torch, xqa\n"
        "k = torch.ones(1, 3, 1, 8)\n"
        "xqa.decode_attention(torch.ones(1, 1, 8), xqa.KVLinearBuffer(k, k, layout='NHD'), torch.tensor([3]))\n"
        "permitted = ctypes.c_ulong()\n"
        "ctypes.CDLL(None).syscall(158, 0x1022, ctypes.byref(permitted))\n"  # arch_prctl(ARCH_GET_XCOMP_PERM)
        "print(permitted.value >> 18 & 1)"
    )
    assert int(subprocess.check_output([sys.executable, "-c", program])) == (isa == "amx")


@pytest.mark.parametrize("name", ["AVX2", "sse9", *(isa for isa in NEEDS if isa not in SUPPORTED)])
def test_a_wrong_name_is_refused_before_any_write(name, monkeypatch):
    monkeypatch.setenv("XQA_CPU_ISA", name)
    out = zero_queries(1) + 7
    with pytest.raises(ValueError, match=f"XQA_CPU_ISA is '{name}'.*{', '.join(SUPPORTED)}"):
        xqa.decode_attention(zero_queries(1), ramp_cache([5]), torch.tensor([5]), out=out)
    assert (out == 7).all()


@pytest.mark.parametrize("seed", range(5000, 5040))
def test_random_combinations(isa, seed):
    Problem(draw_spec(seed)).check("cpu")
    Problem(draw_spec(seed, **ANYTHING)).check("cpu")


@pytest.mark.parametrize("seed", range(5100, 5120))
def test_a_heads_only_row_beside_any_options(isa, seed):
    Problem(draw_spec(seed, max_rows=1, **ANYTHING)).check("cpu")


@pytest.mark.parametrize("storage", [FP8, E5M2, torch.int8, FP4], ids=str)
@pytest.mark.parametrize("scale", [torch.float32, FP8, E8M0], ids=str)
def test_every_kind_of_token_scale(isa, storage, scale):
    """Long groups multiply scores and weights, and short ones each channel, in place or from a copy of the scales."""
    shapes = [(192, 0, "apart"), (192, 64, "strided"), (64, 16, "apart"), (80, 16, "inline"), (128, 32, "apart")]
    for dim, group, placing in [*shapes, (64, 32, "strided"), (96, 48, "apart")]:
        for heads in (2, 6, 18):
            form = Format(storage, scale, group).require()
            Problem(k_format=form, dim=dim, heads=heads, token_scales=placing, qv=dim == 192).check("cpu")


@pytest.mark.parametrize(
    "shape",
    [
        {"heads": 128, "kv_heads": 1, "dim": 576, "v_dim": 512, "values_in_keys": True, "seq_lens": (130,)},
        {"heads": 16, "kv_heads": 4, "dim": 512, "dtype": torch.float32, "layout": "HND", "seq_lens": (200,)},
        {"heads": 71, "kv_heads": 1, "q_lens": 3, "seq_lens": (200,)},
        {"heads": 70, "kv_heads": 70, "dim": 8, "alibi": True, "seq_lens": (200,)},
        {"heads": 36, "kv_heads": 3, "dim": 96, "kv_dtype": FP8, "seq_lens": (200,)},
        {"dim": 200, "v_dim": 160, "kv_dtype": torch.int8, "block_size": 1, "seq_lens": (200,)},
        {"q_lens": (150, 1), "window": 70, "sink_tokens": 67, "seq_lens": (300, 300)},
        {"heads": 128, "kv_heads": 2, "dim": 576, "v_dim": 512, "qv": True, "seq_lens": (70,)},
        {"heads": 140, "kv_heads": 2, "q_lens": 2, "listed": 150, "seq_lens": (300,)},
    ],
    ids=[
        "latent",
        "widest",
        "split_groups",
        "many_bands",
        "odd_quads",
        "ragged_slabs",
        "prefill",
        "widest_qv",
        "lists",
    ],
)
def test_shapes_at_the_kernels_edges(isa, shape):
    Problem(**shape).check("cpu")


@pytest.mark.parametrize("dtype, storage", [pair for pair in TYPE_PAIRS if pair[1] != torch.float32], ids=str)
def test_every_stored_value_is_read_exactly(isa, dtype, storage):
    values = every_value(storage)
    if storage == torch.bfloat16:  # vdpbf16ps takes subnormals for zero
        values = values.where(values.abs() >= torch.finfo(storage).tiny, 0)
    v = values.view(-1, 1, 1, 128)
    for heads in (1, 9):
        out = attend(zero_queries(len(v), heads=heads, dim=128, dtype=dtype), torch.zeros(v.shape).to(storage), v)
        assert_same(out, v[:, 0].float().expand_as(out))


@pytest.mark.parametrize("form", [NVFP4, MXFP4, FP8_PER_32], ids=["nvfp4", "mxfp4", "fp8_per_32"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_every_stored_value_is_scaled_exactly(isa, dtype, form):
    scales = every_value(form.require().scale)
    if form.scale == E8M0:  # those whose products are normal numbers
        scales = scales[20:240]
    v = every_value(torch.uint8).repeat(len(scales), 1).view(-1, 1, 1, 128).view(form.storage)
    dim = 256 if form.storage == FP4 else 128
    scales = bits(scales).repeat_interleave(2 * form.groups(dim)).view(len(v), 1, 1, -1).view(form.scale)
    kv = xqa.KVLinearBuffer(torch.zeros(len(v), 1, 1, dim, dtype=dtype), v, layout="NHD", v_token_scales=scales)
    for heads in (1, 9):
        q = zero_queries(len(v), heads=heads, dim=dim, dtype=dtype)
        out = xqa.decode_attention(q, kv, torch.ones(len(v), dtype=torch.int32), impl="cpu")
        assert_same(out, widen(v, scales)[:, 0].expand_as(out))


@pytest.mark.parametrize("dtype, storage", [pair for pair in TYPE_PAIRS if pair[0] != torch.float32], ids=str)
def test_every_new_value_is_rounded_to_nearest_even(isa, dtype, storage):
    new = every_value(dtype).view(1, -1, 1, 128)
    k, v = (torch.zeros(new.shape).to(storage) for _ in "kv")
    kv = xqa.KVLinearBuffer(k, v, layout="NHD", k_scale=0.3, v_scale=4.0)
    xqa.append_kv(kv, new, new, torch.tensor([new.shape[1]]), impl="cpu")
    for stored, scale in [(k, 0.3), (v, 4.0)]:
        want = new.float() / torch.tensor([scale])
        if storage in (FP8, E5M2):
            want = want.clamp(torch.finfo(storage).min, torch.finfo(storage).max)
        elif storage == torch.int8:
            want = want.nan_to_num(0).clamp(-127, 127).round()
        assert_same(stored, want.to(storage))


@pytest.mark.parametrize("dtype", WIDE, ids=str)
def test_a_nan_key_spoils_only_its_own_heads(isa, dtype):
    kv = ramp_cache([100], "linear", dtype=dtype)
    kv.k[0, 70, 1, 3] = math.nan
    out = xqa.decode_attention(zero_queries(1, dtype=dtype), kv, torch.tensor([100]))
    assert_means(out[:, :4], [49.5])
    assert out[:, 4:].isnan().all()


@pytest.mark.parametrize("rows", range(5, 68, 4))
def test_a_nan_in_one_head_stays_out_of_the_padding_of_the_next(isa, rows):
    """Rows and tokens are padded to whole registers, in scratch memory that the head before has used."""
    torch.manual_seed(0)
    for length in (7, 24, 40, 56, 75):
        q, (k, v) = torch.randn(1, 3 * rows, 96).bfloat16(), torch.randn(2, 1, length, 3, 96).bfloat16()
        want = attend(q, k, v)
        k[:, :, 1] = v[:, :, 1] = math.nan
        want[:, rows : 2 * rows] = math.nan
        attend(q * math.nan, *torch.full((2, 1, 64, 3, 96), math.nan).bfloat16())
        assert_same(attend(q, k, v), want)


@pytest.mark.parametrize("size", [0.0, 1e-38, 1e-20, 1.0, 1e20, math.inf, math.nan])
def test_int8_keys_meet_queries_of_any_size(isa, size):
    """Integer products scale each row by itself. The second has an outlier, and the seventh fills its sums."""
    torch.manual_seed(0)
    q, (k, v) = torch.randn(1, 15, 576), torch.randint(-128, 128, (2, 1, 90, 1, 576), dtype=torch.int8)
    q[0, 1, 5], k[0, :, 0, 5], q[0, 6], k[0, 7] = 40, 0, -1, -128
    q[0, 0] *= size
    scale = 1 / (72 * 24 * (size if 1e-30 < size < math.inf else 1))
    q[0, 1:] *= size if 1e-30 < size < math.inf else 1
    q, v = q.bfloat16(), v[..., :64]
    want = (q.double() @ k[0, :, 0].double().T * scale).softmax(-1) @ v[0, :, 0].double()
    for rows in (4, 7, 15):
        out, first = attend(q[:, :rows], k, v, scale=scale), int(not math.isfinite(size))
        assert_rows_close(out[:, first:], want[:, first:rows])
        assert out[:, :first].isnan().all()


@pytest.mark.parametrize("outlier", [30, 1e3, 1e4, 1e9, 1e30])
@pytest.mark.parametrize("large_channels", [1, 100])
def test_query_outliers_cost_int8_keys_nothing(isa, outlier, large_channels):
    """The keys are 0 where a query is large. Some tiles' scales are so small that integers still serve them."""
    torch.manual_seed(0)
    q, v = torch.randn(1, 14, 128), torch.randn(1, 500, 2, 128).bfloat16()
    k, scales = torch.randint(-127, 128, (1, 500, 2, 128), dtype=torch.int8), torch.full((1, 500, 2, 1), 0.03)
    k[..., :large_channels], q[:, 12, :large_channels], scales[:, 128:256] = 0, outlier, 1e-6
    q = q.bfloat16()
    logits = torch.einsum("kgd,tkd->kgt", q.double().view(2, 7, 128), (k * scales.double())[0]) / 128**0.5
    want = torch.einsum("kgt,tkd->kgd", logits.softmax(-1), v[0].double()).reshape(q.shape)
    assert_rows_close(attend(q, k, v, k_token_scales=scales), want)


@pytest.mark.parametrize(
    "options",
    [
        {"cache": "paged"},
        {"cache": "linear"},
        {"cache": "beams"},
        {"cache": "linear", "q_lens": 5, "window": 40, "sink_tokens": 3, "seq_starts": (7, 0)},
        {"cache": "cyclic", "window": 40, "sink_tokens": 3},
        {"cache": "linear", "q_lens": 5, "chunk": 49, "causal": False},
        {"cache": "linear", "q_lens": 5, "draft_mask": "tree"},
        {"cache": "linear", "shared_prefix": 21},
    ],
    ids=str,
)
def test_a_list_of_neighbours_is_read_as_runs(isa, options):
    """They end with a block, at an entry that is no token, and with what the query sees."""
    problem = Problem(seq_lens=(150, 99), k_format=Format(torch.int8, torch.float32), **options)
    want = problem.run("torch")[0].double()
    order = torch.cat([torch.arange(90, 160), torch.arange(-3, 90)])
    problem.options["token_indices"] = order.expand(*problem.q.shape[:-2], -1)
    assert_rows_close(problem.run("cpu")[0], want)


@pytest.mark.parametrize("rise", [0.5, 1.9, 2.1, 30.0])
def test_logits_that_rise_with_every_tile(isa, rise):
    """A row's maximum may lag behind its logits, but only so far."""
    torch.manual_seed(0)
    q, (k, v) = torch.zeros(1, 24, 64), torch.randn(2, 1, 4096, 1, 64).bfloat16()
    q[0, :, 0] = torch.linspace(-rise, rise, 24)
    k[0, :, 0, 0] = torch.arange(4096) // 64
    logits = q.bfloat16().double() @ k[0, :, 0].double().T
    out, lse = attend(q.bfloat16(), k, v, scale=1.0, return_lse=True)
    assert_rows_close(out, logits.softmax(-1) @ v[0, :, 0].double())
    torch.testing.assert_close(lse, logits.logsumexp(-1).float(), rtol=1e-6, atol=1e-4)


def test_torchs_own_bfloat16_products_go_on_working(isa):
    """They use AMX too, with a configuration of their own."""
    torch.manual_seed(0)
    a, q, k = (torch.randn(shape).bfloat16() for shape in [(200, 200), (1, 12, 64), (1, 2000, 1, 64)])
    assert torch.equal(*[(a @ a, attend(q, k, k))[0] for _ in range(2)])
    assert torch.equal(*[(attend(q, k, k), a @ a)[0] for _ in range(2)])


@pytest.mark.parametrize("softcap", [1e-2, 50.0, 1e6])
def test_softcap_keeps_float32_accuracy(isa, softcap):
    Problem(dtype=torch.float32, softcap=softcap).check("cpu")


def test_a_million_tokens_keep_float32_accuracy(isa):
    torch.manual_seed(0)
    q, k, v = torch.randn(1, 4, 16), torch.randn(1, 50, 1, 16), 3 + torch.randn(1, 50, 1, 16)
    repeated = xqa.KVBlockArray(k, v, torch.zeros(1, 20_000, dtype=torch.int32), layout="NHD")
    want = (q.double() @ k[0, :, 0].double().T / 4).softmax(-1) @ v[0, :, 0].double()
    assert_rows_close(xqa.decode_attention(q, repeated, torch.tensor([1_000_000])), want)


@pytest.mark.parametrize("dtype, storage", TYPE_PAIRS, ids=str)
def test_nothing_outside_a_tensor_is_touched(isa, dtype, storage):
    torch.manual_seed(0)
    for heads, (dim, length) in product((3, 22), [(8, 1), (40, 67), (72, 128), (96, 5), (128, 131), (64, 24)]):
        q = torch.randn(1, heads, dim).to(dtype)
        k, v = ((3 * torch.randn(1, length, 1, dim)).to(storage) for _ in "kv")
        want = attend(q, k, v)
        for at_end in (False, True):
            *inputs, out = (beside_a_guard_page(x, at_end) for x in (q, k, v, torch.zeros_like(q)))
            assert torch.equal(attend(*inputs, out=out), want)


@pytest.mark.parametrize("name", [name for name, form in FORMATS.items() if form.scale is not None])
def test_nothing_outside_the_token_scales_is_touched(isa, name):
    torch.manual_seed(0)
    form = FORMATS[name].require()
    for heads, (dim, length) in product((3, 22), [(3 * (form.group or 6), 67), (128, 5)]):
        q = torch.randn(1, heads, dim).bfloat16()
        (k, k_scales), (v, v_scales) = (store(torch.randn(1, length, 1, dim), form) for _ in "kv")
        inputs = q, k, v, k_scales, v_scales
        for at_end in (False, True):
            assert torch.equal(attend(*(beside_a_guard_page(x, at_end) for x in inputs)), attend(*inputs))

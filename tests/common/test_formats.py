"""Each format's codes and scales, on inputs whose answers are exact."""

import math

import pytest
import torch
from support import assert_means, ramp_cache, zero_queries
from support.formats import E5M2, E8M0, FORMATS, FP4, FP8, MXFP4, NVFP4, Format, bits, narrow, store, widen

import xqa

SCALED = [name for name, form in FORMATS.items() if form.scale is not None]


def blank_cache(target, form, slots, dim=64, **options):
    """One request and one KV head, all zero."""
    form.require()

    def zeros(width, dtype):
        return target.put(torch.zeros(1, slots, 1, width * dtype.itemsize, dtype=torch.uint8)).view(dtype)

    if form.scale is not None:
        options |= {f"{side}_token_scales": zeros(form.groups(dim), form.scale) for side in "kv"}
    return xqa.KVLinearBuffer(*(zeros(form.width(dim), form.storage) for _ in "kv"), layout="NHD", **options)


def read_back(target, kv, dim=64, dtype=torch.bfloat16):
    """The real values of a cache's first token."""
    return target.decode(zero_queries(1, heads=1, dim=dim, dtype=dtype), kv, [1])[0, 0].cpu().double()


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("storage", [E5M2, FP4], ids=["e5m2", "fp4"])
def test_every_finite_code_is_read_exactly(target, storage, dtype):
    dim = 512 if storage == FP4 else 256
    kv = blank_cache(target, Format(storage), 1, dim)
    codes = torch.arange(256, dtype=torch.uint8)
    bits(kv.v).copy_(bits(codes.where(codes % 128 < 0x7C, 0) if storage == E5M2 else codes))
    assert torch.equal(read_back(target, kv, dim, dtype), widen(kv.v).flatten())


def test_the_even_channel_is_in_the_low_bits(target):
    kv = blank_cache(target, Format(FP4), 1)
    bits(kv.v)[..., 0] = 0x72
    assert read_back(target, kv)[:3].tolist() == [1, 6, 0]


@pytest.mark.parametrize("name", SCALED)
def test_each_group_of_each_token_has_its_own_scale(target, name):
    form = FORMATS[name]
    kv, groups = blank_cache(target, form, 70), form.groups(64)
    scales = 2.0 ** (torch.arange(70 * groups) % 7 - 3).view(70, 1, groups)
    bits(kv.v).copy_(bits(narrow(torch.ones(64), form.storage)))
    bits(kv.v_token_scales).copy_(bits(narrow(scales, form.scale)))
    out = target.decode(zero_queries(1, 4, heads=1), kv, [67], window=2)
    want = (scales[62:66] + scales[63:67]).repeat_interleave(64 // groups, dim=-1) / 2
    assert torch.equal(out[0].cpu().float(), want)


@pytest.mark.parametrize("size", [2.0**-40, 2.0**40])
@pytest.mark.parametrize("name", ["int8_per_token", "fp8_per_32", "mxfp4"])
def test_scales_far_from_one(target, name, size):
    form = FORMATS[name]
    kv = blank_cache(target, form, 1)
    bits(kv.v).copy_(bits(narrow(torch.ones(64), form.storage)))
    bits(kv.v_token_scales).copy_(bits(narrow(torch.tensor([size]), form.scale)))
    assert (read_back(target, kv) == size).all()


@pytest.mark.parametrize("scale", [FP8, E8M0, torch.float32], ids=["e4m3", "e8m0", "float32"])
def test_a_small_scale_does_not_lose_faint_tokens(target, scale):
    """Only the tokens 12 nats below the first have values."""
    kv = blank_cache(target, Format(torch.int8, scale), 16)
    kv.k[0, 0, 0, 0], kv.v[0, 1:] = 12, 100
    bits(kv.k_token_scales).copy_(bits(narrow(torch.ones(1), scale)))
    bits(kv.v_token_scales).copy_(bits(narrow(torch.tensor([2.0**-7]), scale)))
    out = target.decode(zero_queries(1, heads=1, dtype=torch.bfloat16) + 1, kv, [16], scale=1.0).cpu().double()
    faint = 15 * math.exp(-12)
    assert (out / (100 * 2.0**-7 * faint / (1 + faint)) - 1).abs().max() < 0.01


@pytest.mark.parametrize(
    "storage, values, stored",
    [
        (FP4, [0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5, 5.5, 7, -math.inf], [0, 1, 1, 2, 2, 4, 4, 6, 6, -6]),
        (E5M2, [9, 11, 2**-17, 3 * 2**-17, 65504, -math.inf], [8, 12, 0, 2**-15, 57344, -57344]),
    ],
    ids=["fp4", "e5m2"],
)
def test_appending_rounds_to_even_and_saturates(target, storage, values, stored):
    kv, new = blank_cache(target, Format(storage), 1), zero_queries(1, heads=1)
    new[..., : len(values)] = torch.tensor(values)
    target.append(kv, new, new, [1])
    assert widen(kv.k).flatten()[: len(values)].tolist() == widen(kv.v).flatten()[: len(values)].tolist() == stored


@pytest.mark.parametrize(
    "form, largest, scale, real",
    [
        (FORMATS["int8_per_token"], 63.5, 0.5, 63.5),
        (FORMATS["fp8_per_token"], -112, 0.25, -112),
        (NVFP4, 6.25, 1, 6),  # the scale rounds down, and the value saturates
        (NVFP4, 6e4, 448, 6 * 448),
        (NVFP4, 2**-10, 0, 0),
        (MXFP4, 6, 1, 6),
        (MXFP4, 6.25, 2, 6),  # E8M0 rounds up
        (MXFP4, 0, 2**-127, 0),
        (Format(torch.int8, torch.float32), 0, 0, 0),
        (Format(FP8, E8M0), 449, 2, 448),
    ],
)
def test_a_scale_is_the_largest_value_over_the_formats(target, form, largest, scale, real):
    kv, new = blank_cache(target, form, 1), zero_queries(1, heads=1)
    new[..., 3] = largest
    target.append(kv, new, new, [1])
    for stored, scales in (kv.k, kv.k_token_scales), (kv.v, kv.v_token_scales):
        assert widen(scales).flatten()[0] == scale
        assert widen(stored, scales).flatten().tolist() == [0, 0, 0, real] + [0] * 60


@pytest.mark.parametrize("name", SCALED)
def test_appending_is_bit_exact_for_tokens_of_any_size(target, name):
    torch.manual_seed(0)
    form = FORMATS[name]
    kv = blank_cache(target, form, 40, k_scale=0.37)
    new = (torch.randn(1, 40, 1, 64) * 2.0 ** torch.arange(-20, 20).view(40, 1, 1)).bfloat16()
    target.append(kv, new, new, [40])
    want = store(new.float() / torch.tensor(0.37), form)
    assert all(torch.equal(bits(a).cpu(), bits(b)) for a, b in zip((kv.k, kv.k_token_scales), want, strict=True))


@pytest.mark.parametrize("name", SCALED)
def test_an_appended_nan_is_not_hidden(target, name):
    kv, new = blank_cache(target, FORMATS[name], 1), zero_queries(1, heads=1) + 1
    new[..., 5] = math.nan
    target.append(kv, torch.ones_like(new), new, [1])
    assert read_back(target, kv)[5].isnan()


def test_a_scale_for_each_channel(target):
    scales = 2.0 ** (torch.arange(128) % 5).view(2, 64)
    out = target.decode(zero_queries(1), ramp_cache([5], device=target.device, v_scale=target.put(scales)), [5])
    assert torch.equal(out[0].cpu().float(), 2 * scales.repeat_interleave(4, dim=0))


@pytest.mark.parametrize("side", "kv")
@pytest.mark.parametrize("storage", [torch.bfloat16, torch.int8], ids=["bf16", "int8"])
def test_channel_scales_on_one_side_leave_the_others_scale_exact(target, storage, side):
    """With `qv` both sides are in the logit, which for a single token is `lse`."""
    torch.manual_seed(0)
    scales = {"k_scale": 0.37, "v_scale": 0.37, f"{side}_scale": target.put(torch.ones(1, 64))}
    kv = blank_cache(target, Format(storage), 1, **scales)
    kv.k.fill_(100), kv.v.fill_(100)
    q = (1 + torch.rand(1, 8, 1)).bfloat16().repeat(1, 1, 64)
    _, lse = target.decode(q, kv, [1], qv=q, scale=1 / 64, return_lse=True)
    torch.testing.assert_close(lse.cpu(), 137 * q[..., 0].float(), rtol=2e-6, atol=0)


@pytest.mark.parametrize("length", [5, 1001], ids=["whole", "split"])
@pytest.mark.parametrize("dtype, over, stored", [(FP8, 8, 8), (FP8, 8.4, 8), (FP8, 1e4, 448), (torch.float16, 8, 8)])
def test_out_holds_the_result_over_out_scale(target, length, dtype, over, stored):
    kv, out = ramp_cache([length, 0], device=target.device), target.put(zero_queries(2).fill_(1).to(dtype))
    scale = (length - 1) / 2 / over
    for out_scale in scale, torch.tensor([scale]):
        target.decode(zero_queries(2), kv, [length, 0], out=out, out_scale=out_scale)
        assert_means(out.half(), [stored, 0])


def test_a_float32_out_is_not_rounded_to_the_queries_dtype(target):
    lengths = [6, 0, 1002]
    kv, out = ramp_cache(lengths, device=target.device), target.put(zero_queries(3).float() + math.nan)
    kv.v.add_(1024)  # float16 has no halves from here on
    target.decode(zero_queries(3), kv, lengths, out=out)
    assert_means(out, [1026.5, 0, 1524.5])


def test_rope_at_given_positions(target):
    """Only at row 1 do these tables turn channel 0, into channel 32. They are shorter than the requests."""
    cos, sin = torch.ones(2, 32), torch.zeros(2, 32)
    cos[1], sin[1] = 0, 1
    rope, new = xqa.Rope(target.put(cos), target.put(sin)), zero_queries(2, heads=2)
    new[..., 0] = 1
    kv = ramp_cache([5, 5], "linear", device=target.device)
    target.decode(zero_queries(2), kv, [5, 5], k=new, v=new, rope=rope, rope_positions=[1, 0])
    target.append(kv, new, new, None, slots=[16, -1], rope=rope, rope_positions=[1, 99])
    assert kv.k[[0, 1, 1], [4, 4, 0], 0].argmax(dim=-1).tolist() == [32, 0, 32]


@pytest.mark.parametrize("name", ["fp8", "int8", "int8-scaled", "fp16"])
def test_a_channel_whose_calibrated_scale_is_zero_holds_zero(target, name):
    new, scale = torch.full((1, 2, 64), 2.0).half(), torch.full((2, 64), 0.25)
    new[..., 3], scale[:, 3], scale[:, 5] = 0, 0, 0
    scales = {"k_scale": target.put(scale), "v_scale": target.put(scale)}
    kv = xqa.KVFormat.of(name).allocate(1, 4, 2, 64, layout="NHD", device=target.device, **scales)
    out, lse = target.decode(zero_queries(1) + 0.5, kv, [1], k=new, v=new, return_lse=True)
    assert torch.equal(out.cpu(), (8 * scale[:1]).expand(1, 8, 64).half())
    torch.testing.assert_close(lse.cpu(), torch.full((1, 8), 62 / 8), atol=0, rtol=1e-3)

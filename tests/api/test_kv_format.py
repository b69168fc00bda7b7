"""KVFormat against the tests' own definition of each format, and against what appending stores."""

import pytest
import torch
from support import formats
from support.formats import FP4, FP8, Format, bits

import xqa
from xqa import KVFormat

PLAIN = [name for name, format in KVFormat.NAMED.items() if format.rotary_dtype is None]
BYTES = {"fp32": 512, "fp16": 256, "bf16": 256, "int8": 128, "fp8": 128, "e5m2": 128, "int8-scaled": 132}
BYTES |= {"fp8-scaled": 132, "mxfp8": 132, "nvfp4": 72, "mxfp4": 68}


@pytest.mark.parametrize("name", PLAIN)
def test_encoding_decoding_and_appending_agree(name):
    torch.manual_seed(0)
    format = KVFormat.of(name)
    new = (3 * torch.randn(1, 5, 2, 128)).to(torch.float32 if format.is_narrow else format.dtype)
    want = formats.store(new.float(), Format(format.dtype, format.scale_dtype, format.scale_group or 0))
    kv = format.allocate(1, 5, 2, 128, layout="NHD")
    xqa.append_kv(kv, new, new, torch.tensor([5]))
    for got in format.encode(new)[:2], (kv.k, kv.k_token_scales), (kv.v, kv.v_token_scales):
        assert all(x is y is None or torch.equal(bits(x), bits(y)) for x, y in zip(got, want, strict=True))
    assert torch.equal(format.decode(*want), formats.widen(*want).float())
    assert format.vector_bytes(128) == BYTES[name] and kv.value_dim == 128


def test_a_paged_cache_whose_values_have_their_own_format_and_dim():
    table = torch.tensor([[2, 0]])
    kv = KVFormat.of(torch.float16).allocate(
        3, 2, 16, 64, layout="HND", block_table=table, values="int8-scaled", value_dim=32
    )
    assert kv.block_table is table and kv.k_token_scales is None
    assert (kv.v.dtype, kv.v.shape, kv.v_token_scales.shape) == (torch.int8, (3, 2, 16, 32), (3, 2, 16, 1))


@pytest.mark.parametrize("name", PLAIN)
def test_latent_values_are_the_leading_channels(name):
    kv = KVFormat.of(name).allocate(1, 4, 1, 96, layout="NHD", latent=True, value_dim=64)
    new = torch.full((1, 1, 96), 3.0, dtype=torch.float32 if KVFormat.of(name).is_narrow else kv.k.dtype)
    out = xqa.decode_attention(new, kv, torch.tensor([1]), k=new)
    torch.testing.assert_close(out, new[..., :64])


def test_deepseeks_token_is_656_bytes_of_values_scales_and_rotary_channels():
    format, pool = KVFormat.of("deepseek"), torch.zeros(1, 4, 1, 656, dtype=torch.uint8)
    keys, new = format.view(pool, 576), torch.cat([torch.full((1, 1, 512), 224.0), torch.ones(1, 1, 64)], -1).bfloat16()
    kv = format.cache(keys, format.latent_values(keys), layout="NHD")
    xqa.append_kv(kv, new[..., 512:], new[..., :512], torch.tensor([1]))
    values, scales, rotary = pool[0, 0, 0].split([512, 16, 128])
    assert (values.view(FP8).float() == 448).all() and scales.view(torch.float32).tolist() == [0.5] * 4
    assert (rotary.view(torch.bfloat16) == 1).all()
    assert torch.equal(format.decode(*keys)[:, 0], new.float()) and torch.equal(
        format.decode(*format.encode(new)), new.float()
    )


@pytest.mark.parametrize(
    "make, error, text",
    [
        (lambda: KVFormat.of("fp9"), ValueError, "no format is named 'fp9'"),
        (lambda: KVFormat.of(torch.uint8), TypeError, "dtype must be one of"),
        (lambda: KVFormat(torch.int8, FP8, 16.0), TypeError, "integer"),
        (lambda: KVFormat(torch.int8, FP8, scales_last=True), ValueError, "scales_last needs"),
        (lambda: KVFormat.decode(torch.zeros(2, dtype=torch.uint8)), TypeError, "uint8 could hold"),
        (lambda: KVFormat.of("int8-scaled").view(torch.zeros(2, 34, dtype=torch.uint8), 30), ValueError, "aligned"),
        (lambda: KVFormat.of("fp8").allocate(1, 1, 2**31, 512, layout="HND"), ValueError, "the limit is 1073741823"),
        (lambda: KVFormat.of("bf16").allocate(1, 1, 1, 1024, layout="HND"), ValueError, "the limit is 576"),
        (
            lambda: KVFormat.of("fp8").allocate(1, 1, 1, 8, layout="HND", k_token_scales=None),
            TypeError,
            "k_token_scales",
        ),
        (lambda: KVFormat.of(None), TypeError, "dtype must be one of"),
        (lambda: KVFormat(torch.int8, torch.float16), TypeError, "scale_dtype must be one of"),
        (lambda: KVFormat(torch.float16, torch.float32), ValueError, "scale_dtype goes with a dtype of 8 or 4 bits"),
        (lambda: KVFormat(torch.int8, scale_group=16), ValueError, "needs a scale_dtype"),
        (lambda: KVFormat(torch.int8, FP8, 32).zeros(1, 48), ValueError, "cannot have a scale for each 32 channels"),
        (lambda: KVFormat(torch.int8, FP8, 8).zeros(1, 48), ValueError, "a multiple of 16 channels"),
        (lambda: KVFormat.of("deepseek").view(torch.zeros(576, dtype=torch.uint8), 576), ValueError, "656 bytes"),
        (lambda: KVFormat.of("fp8").allocate(4, 2, 64, layout="HND"), ValueError, "four sizes"),
        (lambda: KVFormat.of("fp8").allocate(1, 1, 1, 8, layout="HND", value_dim=0), ValueError, "head dim of 0"),
        (
            lambda: KVFormat.of("fp8").allocate(1, 1, 1, 8, layout="HND", latent=True, values="int8"),
            ValueError,
            "latent",
        ),
        (
            lambda: KVFormat.of("fp8").allocate(1, 1, 1, 8, layout="HND", latent=True, value_dim=9),
            ValueError,
            "value_dim",
        ),
    ],
)
def test_refusals(make, error, text):
    with pytest.raises(error, match=text):
        make()


def test_four_bits_need_pairs_of_channels():
    Format(FP4).require()
    with pytest.raises(ValueError, match="must be even"):
        KVFormat.of(FP4).zeros(1, 7)

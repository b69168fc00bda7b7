"""Single layers of the backends, with no engine: every cache type, and the hand-over of prefills."""

import sys
import weakref
from itertools import accumulate, pairwise
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import torch
import vllm.plugins
from stand_ins import attention, pretend_to_be_on_cuda
from vllm.config import KVTransferConfig, VllmConfig, set_current_vllm_config
from vllm.platforms.interface import DeviceCapability
from vllm.utils.torch_utils import STR_DTYPE_TO_TORCH_DTYPE, nvfp4_split_data_scale, set_default_torch_dtype
from vllm.v1.attention.backend import CommonAttentionMetadata
from vllm.v1.attention.backends import registry
from vllm.v1.attention.backends.registry import AttentionBackendEnum
from vllm.v1.attention.backends.triton_attn import TritonAttentionBackend, TritonAttentionImpl
from vllm.v1.attention.selector import AttentionSelectorConfig
from vllm.v1.kv_cache_interface import AttentionSpec, get_kv_quant_mode
from vllm.v1.worker.utils import clear_layer_kv_caches

import xqa.integrations.vllm
from xqa.integrations.vllm import _prefill
from xqa.integrations.vllm._backend import XQABackend, XQAImpl, XQAMetadataBuilder
from xqa.integrations.vllm._batch import XQAMetadata
from xqa.integrations.vllm._cache import IndexCache
from xqa.integrations.vllm._latent import XQALatentImpl

HEADS, KV_HEADS, DIM, BLOCKS, SCALE = 4, 2, 32, 48, 0.125
LAYER = SimpleNamespace(_k_scale=torch.tensor(0.5), _v_scale=torch.tensor(0.25))
E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2
# The largest error of a stored value, over the largest magnitude.
ERRORS = {"auto": 0, "fp8": 1 / 16, "fp8_e5m2": 1 / 8, "int8_per_token_head": 1 / 250, "fp8_per_token_head": 1 / 16}
ERRORS |= {"nvfp4": 1 / 5, "fp8_ds_mla": 1 / 16, "nvfp4_ds_mla": 1 / 5}


@pytest.fixture(scope="module")
def config():
    with set_current_vllm_config(config := VllmConfig()):
        yield config


class Batch:
    """Requests in shuffled blocks. `slots` has all their tokens, of which each request's last are the queries."""

    def __init__(self, q_lens, seq_lens, block_size=16):
        torch.manual_seed(0)
        self.q_lens, self.seq_lens = q_lens, seq_lens
        table = torch.randperm(BLOCKS, dtype=torch.int32).view(len(seq_lens), -1)
        places = (table[:, :, None].long() * block_size + torch.arange(block_size)).flatten(1)
        self.slots = torch.cat([row[:length] for row, length in zip(places, seq_lens, strict=True)])
        self.places = self.slots // block_size, slice(None), self.slots % block_size
        starts = torch.tensor([0, *accumulate(q_lens)], dtype=torch.int32)
        self.common = CommonAttentionMetadata(
            query_start_loc=starts,
            query_start_loc_cpu=starts,
            seq_lens=torch.tensor(seq_lens, dtype=torch.int32),
            num_reqs=len(q_lens),
            num_actual_tokens=sum(q_lens),
            max_query_len=max(q_lens),
            max_seq_len=max(seq_lens),
            block_table_tensor=table,
            slot_mapping=torch.cat(
                [slots[len(slots) - new :] for slots, new in zip(self.slots.split(seq_lens), q_lens, strict=True)]
            ),
        )

    def assert_attended(self, out, q, k, v, **options):
        requests = zip(q.split(self.q_lens), k.split(self.seq_lens), v.split(self.seq_lens), strict=True)
        expected = torch.cat([attention(*request, SCALE, **options) for request in requests])
        torch.testing.assert_close(out.float(), expected, atol=2e-2 if out.itemsize == 2 else 1e-5, rtol=0)


def spec_of(name, block_size=16, dim=DIM):
    dtype, mode = STR_DTYPE_TO_TORCH_DTYPE.get(name, torch.float32), get_kv_quant_mode(name)
    return AttentionSpec(block_size=block_size, num_kv_heads=KV_HEADS, head_size=dim, dtype=dtype, kv_quant_mode=mode)


def pool_of(spec, order=(0, 1, 2, 3)):
    """The second of two layers. `order` is that of the dimensions in memory."""
    shape = BLOCKS, spec.num_heads, spec.block_size, spec.state_content_size_bytes
    pool = torch.zeros(2, *(shape[dim] for dim in order), dtype=torch.uint8)[1]
    return pool.permute(order).view(spec.dtype)


def widen_fp4(data, scales):
    codes = torch.stack([data & 15, data >> 4], dim=-1).flatten(-2).long()
    magnitudes = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
    return torch.cat([magnitudes, -magnitudes])[codes] * scales.view(E4M3).float().repeat_interleave(16, dim=-1)


def reader_of(name, pool):
    """Returns a function that reads keys and values from where vLLM's own backends keep them."""
    layer_scales = LAYER._k_scale, LAYER._v_scale
    if name.endswith("per_token_head"):
        triton = Mock(_k_scale_cache=None)
        TritonAttentionImpl._ensure_scale_caches(triton, pool)  # which resets the scales
        scales = [scale.transpose(1, 2)[..., None] for scale in (triton._k_scale_cache, triton._v_scale_cache)]
        halves = pool.view(E4M3 if "fp8" in name else torch.int8).chunk(2, dim=-1)
        return lambda: [half[..., :DIM].float() * scale for half, scale in zip(halves, scales, strict=True)]
    if name == "nvfp4":
        order = (0, 1, 2, 3) if pool.is_contiguous() else (0, 2, 1, 3)
        halves = pool.permute(order).view(BLOCKS, 2, *pool[:, :KV_HEADS].permute(order).shape[1:]).unbind(1)
        return lambda: [
            widen_fp4(*nvfp4_split_data_scale(half)).permute(order) * scale
            for half, scale in zip(halves, layer_scales, strict=True)
        ]
    if name == "auto":
        return lambda: pool.chunk(2, dim=-1)
    halves = pool.view(E4M3 if name == "fp8" else E5M2).chunk(2, dim=-1)
    return lambda: [half.float() * scale for half, scale in zip(halves, layer_scales, strict=True)]


def assert_stored(name, stored, given):
    assert (stored - given).abs().max() <= ERRORS[name] * given.abs().max()


def run_layer(config, batch, pool, name="auto", dim=DIM, **options):
    """Writes the earlier tokens, and runs a step with the others. As under a graph, tensors have spare rows."""
    layer = XQAImpl(HEADS, dim, SCALE, KV_HEADS, kv_cache_dtype=name, **options)
    k, v = torch.randn(2, len(batch.slots) + 3, KV_HEADS, dim)
    q, out = torch.randn(2, sum(batch.q_lens) + 3, HEADS, dim)
    layer.do_kv_cache_update(LAYER, k, v, torch.zeros_like(pool), batch.slots)  # as in profiling
    is_new = torch.isin(batch.slots, batch.common.slot_mapping)
    layer.do_kv_cache_update(LAYER, k, v, pool, batch.slots.masked_fill(is_new, -1))
    rows = torch.cat([is_new, torch.ones(3, dtype=torch.bool)])
    metadata = XQAMetadataBuilder(spec_of(name), [], config, pool.device).build(0, batch.common)
    layer.forward(LAYER, q, k[rows], v[rows], pool, metadata, out)
    return out[:-3], q[:-3], k[:-3], v[:-3]


@pytest.mark.parametrize("order", [(0, 1, 2, 3), (0, 2, 1, 3)], ids=["HND", "NHD"])
@pytest.mark.parametrize("name", ["auto", "fp8", "fp8_e5m2", "int8_per_token_head", "fp8_per_token_head", "nvfp4"])
def test_a_cache_type_is_written_and_read_where_vllm_keeps_it(config, name, order):
    batch, pool = Batch([1, 20, 4], [70, 45, 4]), pool_of(XQABackend.customize_spec(spec_of(name)), order)
    read = reader_of(name, pool)
    out, q, k, v = run_layer(config, batch, pool, name)
    stored_k, stored_v = (half[batch.places] for half in read())
    assert_stored(name, stored_k, k)
    assert_stored(name, stored_v, v)
    batch.assert_attended(out, q, stored_k, stored_v)


def test_a_layer_that_shares_a_cache_does_not_write_to_it(config):
    batch, pool = Batch([1, 20, 4], [70, 45, 4]), pool_of(spec_of("auto"))
    _, q, k, v = run_layer(config, batch, pool)
    sharer, out = XQAImpl(HEADS, DIM, SCALE, KV_HEADS, kv_sharing_target_layer_name="earlier"), torch.empty_like(q)
    metadata = XQAMetadataBuilder(spec_of("auto"), [], config, pool.device).build(0, batch.common)
    sharer.forward(LAYER, q, k[: len(q)], v[: len(q)], pool, metadata, out)
    batch.assert_attended(out, q, k, v)


@pytest.mark.parametrize("name", ["auto", "fp8", "int8_per_token_head", "fp8_per_token_head"])
def test_pages_have_the_size_that_vllm_gives_them(name):
    assert XQABackend.customize_spec(spec_of(name)) == TritonAttentionBackend.customize_spec(spec_of(name))


def test_nvfp4_refuses_a_layout_that_scatters_a_block(config):
    pool = pool_of(XQABackend.customize_spec(spec_of("nvfp4")), (1, 0, 2, 3))
    with pytest.raises(ValueError, match="VLLM_KV_CACHE_LAYOUT"):
        run_layer(config, Batch([1], [5]), pool, "nvfp4")


def read_latent(name, tokens):
    if name == "fp8_ds_mla":
        scales = tokens[..., 512:528].view(torch.float32).repeat_interleave(128, dim=-1)
        return torch.cat([tokens[..., :512].view(E4M3).float() * scales, tokens[..., 528:].view(torch.bfloat16)], -1)
    if name == "nvfp4_ds_mla":
        latent = widen_fp4(tokens[..., :256], tokens[..., 320:])
        return torch.cat([latent, tokens[..., 256:320].view(E4M3).float()], dim=-1)
    return tokens if name == "auto" else tokens.view(E4M3 if name == "fp8" else E5M2).float() * LAYER._k_scale


def latent_layer(name="auto", rotary_dim=64, dtype=torch.float32, **options):
    sizes = {"kv_lora_rank": 512, "qk_nope_head_dim": 128, "qk_rope_head_dim": rotary_dim, "v_head_dim": 128}
    sizes |= {"num_heads": HEADS, "num_kv_heads": 1, "head_size": 512 + rotary_dim, "qk_head_dim": 128 + rotary_dim}
    unset = "alibi_slopes sliding_window logits_soft_cap kv_sharing_target_layer_name q_lora_rank kv_b_proj"
    options = dict.fromkeys(unset.split()) | options
    with set_default_torch_dtype(dtype):
        return XQALatentImpl(scale=SCALE, kv_cache_dtype=name, attn_type="decoder", **sizes, **options)


@pytest.mark.parametrize(
    ("name", "rotary_dim", "record"),
    [
        ("auto", 64, 576),
        ("auto", 0, 512),
        ("fp8", 64, 576),
        ("fp8_e5m2", 64, 576),
        ("fp8_ds_mla", 64, 656),
        ("nvfp4_ds_mla", 64, 352),
    ],
)
def test_a_latent_cache_type_is_written_and_read_in_place(config, name, rotary_dim, record):
    dtype = torch.bfloat16 if name == "fp8_ds_mla" else torch.float32
    batch, layer = Batch([1, 20, 4], [70, 45, 4]), latent_layer(name, rotary_dim, dtype)
    pool = torch.zeros(BLOCKS, 16, record, dtype=STR_DTYPE_TO_TORCH_DTYPE.get(name, dtype))
    tokens = torch.randn(len(batch.slots), 1, 512 + rotary_dim, dtype=dtype)
    q = torch.randn(25, HEADS, 512 + rotary_dim, dtype=dtype) / 2
    layer.do_kv_cache_update(tokens[:, 0, :512], tokens[..., 512:], pool, batch.slots, name, LAYER._k_scale)
    metadata = XQAMetadata.of(batch.common, None)
    out, _ = layer.forward_mqa((q[..., :512], q[..., 512:]), pool, metadata, LAYER)
    stored = read_latent(name, pool[:, None][batch.places])
    assert_stored(name, stored, tokens)
    batch.assert_attended(out, q, stored, stored[..., :512])


def test_index_keys_lie_where_vllms_kernels_keep_them(config):
    """A page has 64 tokens' FP8 keys, and then their float32 scales."""
    pool, keys = torch.zeros(3, 64, 132, dtype=torch.uint8), torch.randn(64, 1, 128)
    kv = IndexCache("fp8", HEADS, 1, (128, 128)).view(pool, (128, 128), (1.0, 1.0))
    xqa.append_kv(kv, keys, None, slots=torch.arange(64, 128))
    data, scales = pool[1].flatten().split([64 * 128, 64 * 4])
    assert_stored("fp8", data.view(E4M3).view(64, 128).float() * scales.view(torch.float32)[:, None], keys[:, 0])


def ordinary_layer(name="auto", dim=DIM, dtype=torch.float32):
    with set_default_torch_dtype(dtype):
        return XQAImpl(HEADS, dim, SCALE, KV_HEADS, kv_cache_dtype=name)


@pytest.mark.parametrize(
    ("build", "arguments", "reason"),
    [
        (ordinary_layer, ("nvfp4", 72), "kv_cache_dtype=nvfp4 with torch.float32 and head size 72"),
        (ordinary_layer, ("auto", 520), "kv_cache_dtype=auto with torch.float32 and head size 520"),
        (ordinary_layer, ("float16", 64, torch.bfloat16), "kv_cache_dtype=float16 with torch.bfloat16"),
        (latent_layer, ("fp8_ds_mla", 64, torch.float16), "kv_cache_dtype=fp8_ds_mla with torch.float16"),
        (latent_layer, ("nvfp4_ds_mla", 0), "kv_cache_dtype=nvfp4_ds_mla with head size 512"),
        (lambda: latent_layer(sliding_window=8), (), "latent attention with sliding_window"),
        (IndexCache, ("mxfp4", HEADS, 1, (128, 128)), "indexer_kv_dtype=mxfp4"),
    ],
)
def test_a_layer_that_xqa_cannot_serve_is_refused_as_it_is_built(config, build, arguments, reason):
    with pytest.raises(ValueError, match=f"xqa cannot serve: {reason}"):
        build(*arguments)


def test_a_device_without_kernels_is_refused(config, monkeypatch):
    monkeypatch.setattr(type(vllm.platforms.current_platform), "device_type", "meta")
    with pytest.raises(ValueError, match=r"xqa cannot serve: .*meta"):
        ordinary_layer()


@pytest.mark.parametrize(("build", "name"), [(ordinary_layer, "nvfp4"), (latent_layer, "nvfp4_ds_mla")])
def test_a_4_bit_cache_is_shared_only_if_the_order_of_its_scales_is_named(config, monkeypatch, build, name):
    def connect(**extra):
        transfer = KVTransferConfig(kv_connector="ExampleConnector", kv_role="kv_both", kv_connector_extra_config=extra)
        monkeypatch.setattr(config, "kv_transfer_config", transfer)

    for extra in {}, {"nvfp4_scale_order": "swizzled"}:
        connect(**extra)
        build("fp8")
        with pytest.raises(ValueError, match=f"kv_cache_dtype={name} with a KV connector"):
            build(name)
    connect(nvfp4_scale_order="linear")
    build(name)


def test_a_4_bit_cache_that_the_model_wrote_itself_is_not_read(config):
    pool, metadata = torch.zeros(BLOCKS, 16, 352, dtype=torch.uint8), XQAMetadata.of(Batch([1], [5]).common, None)
    with pytest.raises(ValueError, match="writes its cache itself"):
        latent_layer("nvfp4_ds_mla").forward_mqa(torch.zeros(1, HEADS, 576), pool, metadata, LAYER)


@pytest.mark.parametrize("is_view", [False, True])
@pytest.mark.parametrize("name", ["auto", "int8_per_token_head", "nvfp4"])
def test_a_cache_that_vllm_clears_is_freed(config, name, is_view):
    pool = pool_of(XQABackend.customize_spec(spec_of(name)))
    layer = SimpleNamespace(impl=ordinary_layer(name), kv_cache=pool if is_view else pool.clone())
    k, memory = torch.ones(1, KV_HEADS, DIM), weakref.ref(layer.kv_cache.untyped_storage())
    layer.impl.do_kv_cache_update(LAYER, k, k, layer.kv_cache, torch.tensor([0]))
    del pool
    assert memory() is not None
    clear_layer_kv_caches([layer])
    assert memory() is None


def test_a_larger_cache_at_the_same_address_is_another_cache(config):
    layer, pool, k = ordinary_layer(), pool_of(spec_of("auto")), torch.ones(1, KV_HEADS, DIM)
    small = pool[:2]
    layer.do_kv_cache_update(LAYER, k, k, small, torch.tensor([0]))
    layer.do_kv_cache_update(LAYER, k, k, pool, torch.tensor([5 * 16]))
    assert pool[5, :, 0].eq(1).all()


def test_on_cuda_custom_gives_each_layer_its_own_backend(config, monkeypatch):
    """The layers of a latent target, and those of an ordinary draft, are built under one config."""
    monkeypatch.setitem(sys.modules, "vllm._C_stable_libtorch", Mock())  # the CPU build lacks it
    from vllm.platforms.cuda import CudaPlatform

    def chosen(head_size, **needs):
        layer = AttentionSelectorConfig(head_size, torch.bfloat16, "auto", None, **needs)
        return CudaPlatform.get_attn_backend_cls(AttentionBackendEnum.CUSTOM, layer).rpartition(".")[2]

    monkeypatch.setattr(CudaPlatform, "get_device_capability", lambda: DeviceCapability(9, 0))
    monkeypatch.setattr(config, "model_config", SimpleNamespace(use_mla=True))
    xqa.integrations.vllm.register_backend()
    assert chosen(576, use_mla=True) == "XQALatentBackend"
    assert chosen(128) == "XQABackend"
    assert chosen(576, use_mla=True, use_sparse=True) == "XQASparseBackend"
    for needs in {"use_dcp": True}, {"use_pcp": True}, {"use_non_causal": True}, {"use_mm_prefix": True}:
        for use_mla in False, True:
            with pytest.raises(ValueError, match="not supported"):
                chosen(576, use_mla=use_mla, **needs)


def test_the_backend_never_takes_the_name_custom_from_another_plugin(monkeypatch):
    monkeypatch.setattr(registry, "_ATTN_OVERRIDES", {})
    monkeypatch.delenv("VLLM_PLUGINS", raising=False)
    vllm.plugins.load_plugins_by_group("vllm.general_plugins")["xqa"]()
    assert issubclass(AttentionBackendEnum.CUSTOM.get_class(), XQABackend)
    registry.register_backend(AttentionBackendEnum.CUSTOM, "another.Backend")
    xqa.integrations.vllm.register_backend()
    assert AttentionBackendEnum.CUSTOM.get_path() == "another.Backend"


def test_asking_in_vain_is_an_error(monkeypatch):
    """As where VLLM_TARGET_DEVICE is set, vLLM has not loaded xqa's platform in this process."""
    monkeypatch.setenv("VLLM_PLUGINS", "xqa")
    with pytest.raises(RuntimeError, match="Unset VLLM_TARGET_DEVICE"):
        xqa.integrations.vllm.register_backend()


@pytest.fixture
def kept(monkeypatch):
    """The query lengths of each call of xqa."""
    calls, decode_attention = [], xqa.decode_attention

    def recording(*arguments, **options):
        calls.append(options["cu_seqlens_q"].diff().tolist())
        return decode_attention(*arguments, **options)

    monkeypatch.setattr(xqa, "decode_attention", recording)
    return calls


@pytest.mark.parametrize(
    ("q_lens", "decodes"), [([1, 64, 65, 100], 2), ([90, 1, 70, 2], 0), ([1, 4, 64, 0], 4), ([1, 1, 1, 128], 3)]
)
def test_requests_from_the_first_long_prefill_on_are_handed_over(config, monkeypatch, kept, q_lens, decodes):
    handed_over = pretend_to_be_on_cuda(monkeypatch)
    batch, slopes, sinks = Batch(q_lens, [100, 64, 150, 128]), [0.5, 0.25, 0.1, 0.0], torch.randn(HEADS)
    options = {"sliding_window": 50, "logits_soft_cap": 1.5, "alibi_slopes": slopes, "sinks": sinks}
    result = run_layer(config, batch, pool_of(spec_of("auto")), **options)
    batch.assert_attended(*result, window=50, softcap=1.5, alibi_slopes=slopes, sinks=sinks)
    assert [kept, handed_over] == [[q_lens[a:b]] if a < b else [] for a, b in pairwise([0, decodes, 4])]


@pytest.mark.parametrize(
    ("reason", "version", "block_size", "layer"),
    [
        ("this GPU", None, 16, {}),
        ("kv_cache_dtype=fp8", 3, 16, {"name": "fp8"}),
        ("head size 264", 3, 16, {"dim": 264}),
        ("block size 8", 3, 8, {}),
        ("learned sinks before its version 3", 2, 16, {"sinks": torch.zeros(HEADS)}),
    ],
)
def test_a_prefill_that_vllms_kernel_cannot_take_stays_and_says_so(
    config, monkeypatch, kept, reason, version, block_size, layer
):
    handed_over, said = pretend_to_be_on_cuda(monkeypatch, version), []
    monkeypatch.setattr(_prefill, "say_kept", said.append)
    pool = pool_of(spec_of(layer.get("name", "auto"), block_size, layer.get("dim", DIM)))
    run_layer(config, Batch([1, 80], [9, 80], block_size), pool, **layer)
    assert (kept, handed_over, said) == ([[1, 80]], [], [reason])


def test_nothing_is_handed_over_under_batch_invariance(config, monkeypatch, kept):
    handed_over = pretend_to_be_on_cuda(monkeypatch)
    monkeypatch.setenv("VLLM_BATCH_INVARIANT", "1")
    run_layer(config, Batch([1, 80], [9, 80]), pool_of(spec_of("auto")))
    assert (kept, handed_over) == ([[1, 80]], [])

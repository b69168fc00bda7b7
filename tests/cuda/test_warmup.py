"""`xqa warmup`, `xqa info` and `xqa cache clear`."""

import json
import os
import shutil
import subprocess
import sys
from contextlib import redirect_stdout
from io import StringIO

import pytest
import torch
from support import run_examples
from support.isolation import HAS_DRIVER, Log, run_isolated, simulated
from support.ramp import ramp_inputs, value_of_each

import xqa
from xqa import _C, _cli
from xqa._jit import warmup

pytestmark = pytest.mark.filterwarnings("ignore:the model's shapes are a guess")

LLAMA = {"num_attention_heads": 32, "num_key_value_heads": 8, "hidden_size": 4096, "torch_dtype": "bfloat16"}
DEEPSEEK = {"num_attention_heads": 128, "kv_lora_rank": 512, "qk_rope_head_dim": 64, "qk_nope_head_dim": 128}


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XQA_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.mark.parametrize(
    ("text", "flags", "message"),
    [
        ('{"hidden_size": 64}', [], "num_attention_heads is missing"),
        ('{"num_attention_heads": 4}', [], "head_dim or hidden_size is missing"),
        ('{"num_attention_heads": 3, "hidden_size": 64}', [], "not a multiple of 3 heads"),
        ('{"num_attention_heads": "4", "head_dim": 64}', [], "num_attention_heads must be a whole number"),
        ('{"num_attention_heads": 4, "head_dim": 1024}', [], "1024 channels in its head dim; the limit is 576"),
        ('{"num_attention_heads": 4, "head_dim": 20}', [], "multiples of 8"),
        (json.dumps(DEEPSEEK), [], "v_head_dim is missing"),
        ("[]", [], "expected a JSON object"),
        ("", [], "is not valid JSON"),
        (json.dumps(LLAMA), ["--tp", "3"], "tensor_parallel_size 3 does not split"),
        (json.dumps(LLAMA), ["--arch", "sm_75"], "sm_80 or newer"),
        (json.dumps(LLAMA), ["--arch", "h100"], "arch must look like sm_90"),
        (json.dumps(LLAMA), ["--arch", "sm_99"], "does not know sm_99"),
        (json.dumps(LLAMA), ["--cache-dtype", "int4"], "cache_dtype must be"),
        (json.dumps(LLAMA), ["--cache-dtype", "fp16", "--dtype", "bf16"], "cache_dtype must be bfloat16 or"),
        (json.dumps(LLAMA), ["--token-scale-dtype", "fp32"], "cache_dtype of 8 or 4 bits"),
        (json.dumps(LLAMA), ["--cache-dtype", "fp8", "--token-scale-group", "16"], "need a token_scale_dtype"),
        (
            json.dumps(LLAMA),
            ["--cache-dtype", "nvfp4", "--token-scale-group", "48"],
            "cannot have a scale for each 48 channels",
        ),
        (json.dumps(LLAMA), ["--cache-dtype", "fp8", "--token-scale-dtype", "int8"], "token_scale_dtype must be"),
        (json.dumps(LLAMA), ["--cache-dtype", "deepseek"], "is for latent layers"),
        (json.dumps(LLAMA), ["--features", "qv,lists"], "not 'lists'"),
        (json.dumps(LLAMA), ["--dtype", "float32"], "dtype must be bfloat16 or float16"),
        (json.dumps(LLAMA), ["--draft-len", "-1"], "draft_len must be from 0"),
        (json.dumps(LLAMA), ["--heads", "8"], "not both"),
        (None, [], "no such file or folder"),
    ],
)
def test_what_is_wrong_is_named(tmp_path, capsys, cache, text, flags, message):
    if text is not None:
        (tmp_path / "config.json").write_text(text)
    arch = [] if "--arch" in flags else ["--arch", "80"]
    assert _cli.main(["warmup", str(tmp_path / "config.json"), *arch, *flags]) == 1
    assert message in capsys.readouterr().err
    assert not cache.exists()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("missing/config.json", "no such file or folder: missing/config.json"),
        (".", "config.json"),
        ("--heads 8", "give a model, or heads and head_dim"),
        ("--heads 8 --head-dim 1024", "the limit is 576"),
        ("--cache-dtype int4", "cache_dtype must be"),
        ("--features lists", "not 'lists'"),
    ],
)
def test_what_is_wrong_is_named_without_a_gpu_too(flags, message, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    assert _cli.main(["warmup", *flags.split()]) == 1
    output = capsys.readouterr()
    assert message in output.err and not output.out


def test_a_format_has_many_spellings():
    def kernels(cache_dtype, **options):
        return planned(heads=64, kv_heads=1, head_dim=64, dtype="bf16", arch=80, cache_dtype=cache_dtype, **options)

    by_parts = kernels("fp4", token_scale_dtype="e4m3", token_scale_group=16)
    assert kernels("nvfp4") == kernels(xqa.KVFormat.of("nvfp4")) == by_parts != kernels("fp4")
    assert kernels("e5m2") == kernels("fp8_e5m2") == kernels(torch.float8_e5m2)


def test_a_cache_that_cannot_be_written_fails_the_warm_up(monkeypatch):
    monkeypatch.setenv("XQA_CACHE_DIR", "/proc/self/xqa")
    with pytest.raises(OSError, match="cannot write to /proc/self/xqa"):
        warmup._compile({"merge": _C.merge_spec(80)}, progress=False)


def planned(*model, **options):
    """The attention kernels that a warm-up would compile."""
    return [name for name in xqa.warmup(*model, **options, dry_run=True) if "_rows" in name]


def test_a_dry_run_lists_the_kernels_and_compiles_none(capsys, cache):
    assert _cli.main(["warmup", "--heads", "64", "--kv-heads", "1", "--head-dim", "64", "--arch", "80", "--list"]) == 0
    listed = capsys.readouterr().out.splitlines()
    assert listed == list(xqa.warmup(heads=64, kv_heads=1, head_dim=64, arch=80, dry_run=True))
    assert any("_rows64" in line for line in listed) and not cache.exists()


def test_a_layer_past_the_limits_is_named_and_skipped(tmp_path, capsys):
    (tmp_path / "config.json").write_text(json.dumps({**LLAMA, "global_head_dim": 1088}))
    assert _cli.main(["warmup", str(tmp_path), "--arch", "80", "--dry-run"]) == 0
    output = capsys.readouterr()
    assert "xqa: warning: skipped a layer" in output.err and "of 1088 and 1088 channels" in output.err
    assert output.out.splitlines() == list(xqa.warmup(LLAMA, arch=80, dry_run=True))


@pytest.mark.skipif(HAS_DRIVER, reason="this machine has a driver")
@pytest.mark.parametrize("command", [["info"], ["warmup"], ["warmup", "--heads", "8", "--head-dim", "64"]])
def test_without_a_gpu_all_is_well(capsys, cache, command):
    assert _cli.main(command) == 0
    output = capsys.readouterr()
    assert "All is well" in output.out and "needs no warm-up" in output.out
    assert "install" not in output.out and not output.err and not cache.exists()


def info_and_warm_up():
    with redirect_stdout(StringIO()) as output:
        return _cli.main(["info"]), _cli.main(["warmup", "--heads", "8", "--head-dim", "64"]), output.getvalue()


def test_with_a_driver_that_is_too_old_all_is_not_well():
    info, warm_up, output = run_isolated(info_and_warm_up, env=simulated("--driver-version", "11080"))
    assert (info, warm_up) == (0, 1)
    assert "supports only CUDA 11.8" in output and "All is well" not in output


def test_options_choose_the_kernels():
    def all_have(names, part):
        return names and all(part in name for name in names)

    assert all_have(planned(LLAMA, arch=8.9), "_bf16_d128_")
    assert all_have(planned(LLAMA, arch="sm_89", dtype=torch.float16, cache_dtype="fp8"), "_fp16_d128fp8_")
    assert all_have(planned(heads=8, head_dim=72, alibi=True, cache_dtype="int8", arch=80), "_align8_alibi")
    assert {name.split()[-1] for name in planned(LLAMA, arch=["80,90", 120])} == {"sm_80", "sm_90", "sm_90a", "sm_120"}
    assert {name.split("_")[2] for name in planned({**LLAMA, "torch_dtype": "float32"}, arch=80)} == {"bf16", "fp16"}

    one_kv_head = {"heads": 64, "kv_heads": 1, "head_dim": 64, "arch": 80}
    assert all_have(planned(**one_kv_head), "_rows64")
    assert any("_rows8" in name for name in planned(**one_kv_head, tensor_parallel_size=8))


def kernels_that_the_warm_up_misses():
    """Real calls, each beside the flags that should cover it."""
    q, plain, seq_lens = ramp_inputs([5, 9], heads=4, q_len=3, slots=64)
    fp8 = plain.v.to(torch.float8_e4m3fn)
    fp4 = torch.zeros(2, 1, 64, 32, dtype=torch.uint8).view(torch.float4_e2m1fn_x2)
    pool = torch.zeros(2, 1, 64, 2, 68, dtype=torch.int8)

    def cache(k, v, scales=(None, None), **options):
        return xqa.KVLinearBuffer(k, v, layout="HND", k_token_scales=scales[0], v_token_scales=scales[1], **options)

    def scales(groups, dtype):
        return torch.ones(2, 2, 1, 64, groups).to(dtype)

    cases = [
        ({}, plain, {"window": 4, "sink_tokens": 1, "sinks": torch.zeros(4), "batch_invariant": True}),
        ({"cache_dtype": "e5m2"}, cache(*torch.zeros(2, 2, 1, 64, 64).to(torch.float8_e5m2)), {}),
        ({"cache_dtype": "nvfp4"}, cache(fp4, fp4.clone(), scales(4, torch.float8_e4m3fn)), {}),
        ({"cache_dtype": "mxfp4"}, cache(fp4, fp4.clone(), scales(2, torch.float8_e8m0fnu)), {}),
        ({"value_cache_dtype": "fp8"}, cache(plain.k, fp8), {}),
        ({"cache_dtype": "fp8", "token_scale_dtype": "fp32"}, cache(fp8, fp8.clone(), scales(1, torch.float32)), {}),
        (
            {"cache_dtype": "int8", "token_scale_dtype": "fp32", "features": "inline_scales"},
            cache(*pool[..., :64].unbind(3), pool[..., 64:].view(torch.float32).unbind(3)),
            {},
        ),
        ({"features": "channel_scales"}, cache(plain.k, plain.v, k_scale=torch.ones(1, 64)), {}),
        ({"features": "latent", "value_dim": 32}, cache(plain.k, plain.k[..., :32]), {}),
        ({"features": "qv"}, plain, {"qv": q}),
        ({"features": "chunk,softcap"}, plain, {"chunk": 4, "softcap": 5.0}),
        ({"features": "alibi"}, plain, {"alibi_slopes": torch.ones(2, 4)}),
        ({"features": "non_causal"}, plain, {"causal": False}),
        ({"features": "shared_prefix"}, plain, {"shared_prefix": 2}),
        ({"features": "token_indices"}, plain, {"token_indices": torch.zeros(2, 3, 7, dtype=torch.int32)}),
        ({"features": "token_indices"}, plain, {"token_indices": torch.zeros(2, 3, 1, 7, dtype=torch.int32)}),
        ({"features": "shared_prefix"}, plain, {"shared_prefix": 2, "window": 4}),
        ({"features": "fp8_out"}, plain, {"out": torch.empty_like(q, dtype=torch.float8_e4m3fn)}),
        ({"features": "lookahead"}, plain, {"causal": False, "lookahead": 1}),
    ]
    for shape in (2, 1, 1, 64), (2, 3, 1, 64), (1, 1, 4, 64):
        for feature, dtype in ("mask", torch.bool), ("bias", torch.float32), ("bias", q.dtype):
            cases.append(({"features": feature}, plain, {"mask": torch.ones(shape, dtype=dtype)}))
    packed, tokens = xqa.KVFormat.of("deepseek"), torch.zeros(2, 1, 64, 656, dtype=torch.uint8)
    latent = packed.cache(keys := packed.view(tokens, 576), packed.latent_values(keys), layout="HND")
    deepseek = {"cache_dtype": "deepseek", "features": "latent", "head_dim": 576, "value_dim": 512}
    cases.append((deepseek, latent, {"qv": q.new_zeros(2, 3, 4, 512)}))

    missed, shape = [], {"heads": 4, "kv_heads": 1, "head_dim": 64, "dtype": "bf16", "arch": 90}
    for flags, kv, options in cases:
        warmed = {name.split()[0] for name in planned(**shape | flags)}
        for kernel_type in ("ampere", "hopper"):
            os.environ["XQA_KERNEL"] = kernel_type
            needed = xqa.explain(q, kv, seq_lens, impl="jit", **options).kernel.split(" + ")
            missed += [(flags, kernel) for kernel in needed if kernel not in warmed]
    return missed


def test_the_flags_reach_every_format_and_option():
    assert run_isolated(kernels_that_the_warm_up_misses, env=simulated("--arch", "sm_90")) == []


def compilations_while_scoring():
    shape = {"heads": 64, "kv_heads": 1, "head_dim": 16, "dtype": "bf16", "arch": 80}
    xqa.warmup(**shape, features="index_scores,attention_scores")
    log, (q, kv, seq_lens) = Log(), ramp_inputs([5], heads=64, dim=16)
    xqa.index_scores(q, kv, seq_lens, torch.ones(q.shape[:-1]), impl="jit")
    xqa.attention_scores(q, kv, seq_lens, torch.ones(q.shape[:-1]), impl="jit")
    return log.compilations


def test_warmed_scores_compile_nothing():
    assert run_isolated(compilations_while_scoring, env=simulated("--arch", "sm_80")) == []


def test_a_sparse_models_indexer_is_warmed_whole_on_every_device():
    config = {**DEEPSEEK, "v_head_dim": 128, "torch_dtype": "bfloat16"}
    sparse = planned(config | {"index_n_heads": 64, "index_head_dim": 128}, arch=80, tensor_parallel_size=8)
    indexer = planned(heads=64, kv_heads=1, head_dim=128, dtype="bf16", arch=80, features="index_scores,latent")
    assert indexer and set(sparse) - set(planned(config, arch=80, tensor_parallel_size=8)) == set(indexer)


def compilations_while_serving():
    log = Log()
    shape = {"heads": 16, "dim": 16, "slots": 2048}
    for q_len in (1, 2, 3):
        inputs = q, _, _ = ramp_inputs([5], q_len=q_len, **shape)
        new = torch.full_like(q[:, :, :1], 4)
        assert value_of_each(xqa.decode_attention(*inputs, impl="jit")[:, -1]) == [2.0]
        xqa.decode_attention(*inputs, k=new, v=new, window=3, impl="jit")
        if q_len <= 2:
            xqa.decode_attention(*inputs, draft_mask=torch.eye(q_len, dtype=torch.bool)[None], impl="jit")

    q, kv, seq_lens = ramp_inputs([5, 41], q_len=21, **shape)
    out = xqa.decode_attention(q.flatten(0, 1), kv, seq_lens, cu_seqlens_q=torch.tensor([0, 1, 42]), impl="jit")
    assert value_of_each(out) == [2.0, *(token / 2 for token in range(41))]
    return log.compilations


def test_a_warmed_model_compiles_nothing_from_a_copy_of_the_cache(tmp_path, cache, capsys):
    config = tmp_path / "config.json"
    config.write_text(json.dumps({**LLAMA, "num_key_value_heads": 1, "head_dim": 16}))
    command = ["warmup", str(config), "--arch", "sm_86", "--draft-len", "1", "--tensor-parallel-size", "2"]
    first = subprocess.run([sys.executable, "-m", "xqa", *command], check=True, capture_output=True, text=True)
    assert first.stdout.startswith("7 compiled, 0 already cached") and "7/7 kernels" in first.stderr
    assert _cli.main(command) == 0
    assert capsys.readouterr().out.startswith("0 compiled, 7 already cached")

    env = {**simulated("--arch", "sm_86"), "XQA_CACHE_DIR": shutil.copytree(cache, tmp_path / "image")}
    assert run_isolated(compilations_while_serving, env=env) == []


def default_archs_and_info():
    with redirect_stdout(StringIO()) as output:
        assert _cli.main(["info"]) == 0
    return warmup._archs(None), output.getvalue()


def test_info_and_the_default_architecture_come_from_the_driver(cache):
    _C.jit_compile(_C.merge_spec(80))
    archs, info = run_isolated(default_archs_and_info, env=simulated("--arch", "sm_90", "--devices", "2"))
    assert archs == [90, 90]
    rows = {line[:13].strip(): line[13:] for line in info.splitlines()}
    assert rows["driver"] == "CUDA 13.0" and rows["device 1"].endswith("sm_90, 132 SMs")
    assert "libnvrtc.so" in rows["NVRTC"]
    assert f"{len(_C.precompiled_specs(120))} for sm_120" in rows["precompiled"]
    assert rows["JIT cache"].startswith("1 kernels") and str(cache) in rows["JIT cache"]


def test_clearing_the_cache_spares_other_files(cache):
    assert _cli.main(["cache", "clear"]) == 0
    _C.jit_compile(_C.merge_spec(80))
    (cache / "mine.cubin").touch()
    assert _cli.main(["cache", "clear"]) == 0
    assert [path.name for path in cache.iterdir()] == ["mine.cubin"]


def run_the_manual():
    run_examples("docs/jit.md")


def test_the_manuals_example_fills_the_cache(cache):
    run_isolated(run_the_manual)  # it configures logging
    assert len(list(cache.iterdir())) == 3


@pytest.mark.parametrize("features", [(), "token_indices", "qv", "latent", ("qv", "token_indices", "channel_scales")])
@pytest.mark.parametrize("cache_dtype", [None, "fp8", "nvfp4"])
def test_every_shape_within_the_limits_has_a_kernel_on_every_architecture(cache_dtype, features):
    if cache_dtype is None and "channel_scales" in features:
        features = features[:2]
    for dim, value_dim in [(64, 512), (256, 256), (320, 256), (448, 448), (512, 512), (576, 64), (576, 512)]:
        if features == "latent" and value_dim > dim:
            continue
        shape = {"heads": 64, "kv_heads": 1, "head_dim": dim, "value_dim": value_dim, "features": features}
        for arch in ("sm_80", "sm_89", "sm_90", "sm_120"):
            kernels = xqa.warmup(**shape, arch=arch, dtype="bf16", cache_dtype=cache_dtype, dry_run=True)
            assert any("_rows" in name for name in kernels)

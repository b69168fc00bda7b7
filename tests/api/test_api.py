"""The choice of implementation, `explain`, the module, and the ways in which tensors are read."""

import copy
import math
import os
import warnings

import numpy
import pytest
import torch
from support import ANYTHING, Problem, Spec, assert_means, draw_spec, ramp_cache, run_examples, zero_queries
from support.target import executor_that_sees_device

import xqa
from xqa._dispatch import execute, explain
from xqa._reference import attention

without_simulator = pytest.mark.skipif("PTXSIM_ARCH" in os.environ, reason="the simulator serves CPU tensors")


def arguments():
    return zero_queries(1), ramp_cache([5]), torch.tensor([5])


@pytest.mark.parametrize(
    "page", ["README.md", *(f"docs/{name}.md" for name in ("api", "options", "tokens", "formats", "limits"))]
)
def test_manual(page):
    run_examples(page)


def test_caches_keep_the_callers_tensors():
    k, v, table = torch.zeros(2, 1, 4, 8), torch.zeros(2, 1, 4, 8), torch.zeros(1, 1).int()
    kv = xqa.KVBlockArray(k, v, table, layout="HND")
    assert kv.k is k and kv.v is v and kv.block_table is table


def test_explain_gives_a_reason_for_every_other_implementation():
    explanation = xqa.explain(*arguments(), window=3, return_lse=True)
    assert explanation.impl == "cpu" and explanation.kernel in str(explanation)
    assert explanation.reasons == {
        "precompiled": "the tensors are on the CPU",
        "jit": "the tensors are on the CPU",
        "torch": "cpu comes first",
    }
    assert xqa.explain(*arguments(), impl="torch").impl == "torch"


@pytest.mark.parametrize("given", ["head_weights", "lse"])
def test_explain_takes_the_arguments_of_scores(given):
    q, kv, lengths = arguments()
    per_head = {given: q[..., 0].float()}
    assert xqa.explain(q, kv, lengths, **per_head).impl == "cpu"
    for impl in "auto", "torch":
        with pytest.raises(ValueError, match="sinks does not go with scores"):
            xqa.explain(q, kv, lengths, **per_head, sinks=q[0, :, 0], impl=impl)


def test_explain_writes_nothing():
    q, kv, lengths = arguments()
    xqa.explain(q, kv, lengths, k=q[:, :2], v=q[:, :2] + 777, out=(out := q + 7))
    assert (out == 7).all() and not (kv.v == 777).any()


def test_explain_refuses_what_the_call_would():
    with pytest.raises(ValueError, match="window"):
        xqa.explain(*arguments(), window=0)
    with pytest.raises(TypeError, match="windows"):
        xqa.explain(*arguments(), windows=3)


@without_simulator
@pytest.mark.parametrize("impl", ["precompiled", "jit"])
def test_named_implementation_that_cannot_serve_says_why(impl):
    explanation = xqa.explain(*arguments(), impl=impl)
    assert explanation.impl is None
    with pytest.raises(xqa.UnsupportedError, match=f"impl='{impl}' cannot serve") as caught:
        xqa.decode_attention(*arguments(), impl=impl)
    assert explanation.reasons[impl] in str(caught.value)


@without_simulator
@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a CUDA runner that cannot serve")
def test_auto_falls_back_to_torch_with_one_warning(monkeypatch):
    monkeypatch.setattr(execute, "executor", executor_that_sees_device(0))
    monkeypatch.setattr(execute, "_warned", False)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(3):
            assert_means(xqa.decode_attention(*arguments()), [2])
    (warning,) = caught
    assert all(word in str(warning.message) for word in ("plain PyTorch", "precompiled: ", "jit: "))
    assert warning.filename == __file__


def test_a_device_without_kernels_runs_on_torch(monkeypatch):
    for module in execute, explain:
        monkeypatch.setattr(module, "executor", executor_that_sees_device(-7))
    monkeypatch.setattr(execute, "_warned", False)
    assert xqa.explain(*arguments()).impl == "torch"
    with pytest.warns(match="no kernels for this kind of device"):
        assert_means(xqa.decode_attention(*arguments()), [2])


def test_tensors_are_read_alike_in_a_torch_without_dlpack_exchange(monkeypatch):
    monkeypatch.setattr(execute, "executor", executor_that_sees_device(-1))
    for seed in range(20):
        Problem(draw_spec(seed, **ANYTHING)).check("cpu")


@pytest.mark.parametrize("has_exchange", [True, False])
def test_indices_may_be_unsigned(host, has_exchange, monkeypatch):
    if not has_exchange:
        monkeypatch.setattr(execute, "executor", executor_that_sees_device(-1))
    q, kv, lengths = arguments()
    assert_means(host.decode(q, kv, lengths.to(torch.uint32)), [2])
    with pytest.raises(ValueError, match="seq_lens"):
        host.decode(q, kv, (lengths + 2**31).to(torch.uint32))


def test_torch_implementation_needs_no_lengths_on_the_host(monkeypatch):
    """As inside a CUDA graph capture."""
    monkeypatch.setattr(attention, "is_capturing", lambda _: True)
    for seed in range(40):
        Problem(draw_spec(seed, **ANYTHING)).check("torch")


def test_module_applies_its_options(host):
    spec = Spec(q_lens=2, scale=0.2, window=9, sink_tokens=2, softcap=3.0, sinks=True, alibi=True, rope="interleaved")
    problem = Problem(spec)
    per_call = {name: problem.options.pop(name) for name in ("k", "v", "draft_mask")}
    layer = copy.deepcopy(xqa.DecodeAttention(**problem.options, impl=host.impl))
    results = layer(problem.q, problem.kv, problem.seq_lens, return_lse=True, **per_call)
    problem.check_cache()
    problem.check_result(*results)


def test_module_saves_only_its_learned_sinks():
    layer = xqa.DecodeAttention(sinks=torch.nn.Parameter(torch.zeros(8)), alibi_slopes=torch.zeros(8))
    layer.load_state_dict({"sinks": torch.full((8,), math.log(5))})
    assert [name for name, _ in layer.named_parameters()] == ["sinks"]
    assert_means(layer(*arguments()).detach(), [1])
    assert layer.to("meta").alibi_slopes.is_meta


def test_casting_a_module_keeps_its_tables_exact():
    third = torch.full((8,), 1 / 3)
    layer = xqa.DecodeAttention(sinks=third, alibi_slopes=third, rope=xqa.Rope(third[None], third[None])).bfloat16()
    assert layer.sinks.dtype == torch.bfloat16
    assert torch.equal(layer.alibi_slopes, third) and torch.equal(layer.rope_sin[0], third)


def test_module_fixes_any_option_that_is_not_a_tensor():
    layer = xqa.DecodeAttention(chunk=4)
    assert_means(layer(*arguments()), [4])
    assert repr(layer) == "DecodeAttention(chunk=4)"
    with pytest.raises(TypeError, match="chunk is fixed"):
        layer(*arguments(), chunk=2)
    torch.testing.assert_close(xqa.DecodeAttention(return_lse=True)(*arguments())[1], torch.full((1, 8), 5.0).log())


@pytest.mark.parametrize(
    "name, value, error",
    [
        *[("window", 0, ValueError), ("softcap", -1.0, ValueError), ("chunk", 0, ValueError)],
        *[("kernel_type", "volta", ValueError), ("scale", "1", TypeError), ("windows", 3, TypeError)],
        *[("qv", torch.zeros(1), TypeError), ("sinks", [0.0], TypeError), ("alibi_slopes", 1.0, TypeError)],
    ],
)
def test_module_refuses_a_wrong_option_when_it_is_made(name, value, error):
    with pytest.raises(error, match=name):
        xqa.DecodeAttention(**{name: value})


@pytest.mark.parametrize("grad", [False, True], ids=["direct", "through_op"])
@pytest.mark.parametrize("wrap", [torch.tensor, lambda x: torch.tensor([x]), numpy.array, lambda x: numpy.array(x)[()]])
def test_a_number_may_be_a_tensor(host, wrap, grad):
    numbers = {"window": 2, "sink_tokens": 1, "chunk": 8, "shared_prefix": 1, "max_q_len": 1}
    numbers |= {"scale": 0.5, "softcap": 9.0}
    q, kv = zero_queries(1).requires_grad_(grad), ramp_cache([5], "linear", cyclic_from=wrap(1))
    out = host.decode(q, kv, [5], cu_seqlens_q=[0, 1], **{name: wrap(x) for name, x in numbers.items()})
    assert_means(out.detach(), [7 / 3])


@pytest.mark.parametrize("option", ["window", "chunk"])
def test_torch_implementation_reads_in_proportion_to_a_windowed_prompt(option, monkeypatch):
    read, pairs = attention.TokenSet.at, []

    def counted(tokens, first, last):
        pairs[-1] += len(tokens.queries) * (last - first)
        return read(tokens, first, last)

    monkeypatch.setattr(attention.TokenSet, "at", counted)
    for length in 1024, 10240:
        pairs.append(0)
        x = torch.zeros(1, length, 1, 8)
        kv = xqa.KVLinearBuffer(x, x, layout="NHD")
        xqa.decode_attention(x, kv, torch.tensor([length]), impl="torch", **{option: 64})
    assert pairs[1] == 10 * pairs[0]


def test_module_refuses_an_option_that_it_fixes():
    with pytest.raises(TypeError, match="window is fixed"):
        xqa.DecodeAttention()(*arguments(), window=2)


def test_reprs():
    assert repr(xqa.DecodeAttention(scale=0.0, window=3)) == "DecodeAttention(scale=0.0, window=3)"
    assert repr(ramp_cache([5])).endswith("v=torch.float16[1, 16, 2, 64], layout='NHD')")

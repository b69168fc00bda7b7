"""The stand-in for torch's attention against torch's own, and the switch that sends a model's calls to it."""

import math
import threading

import pytest
import torch
from compat_reference import signature
from support.docs import run_examples
from torch.nn.attention.bias import causal_lower_right
from torch.nn.functional import scaled_dot_product_attention as torch_attention

from xqa.compat import sdpa
from xqa.compat.sdpa import scaled_dot_product_attention, switched

BATCH, HEADS, QUERIES, KEYS, DIM = 2, 4, 3, 7, 16


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def inputs(q=(BATCH, HEADS, QUERIES, DIM), k=(BATCH, HEADS, KEYS, DIM), v=None, dtype=torch.float32):
    return [torch.randn(shape, dtype=dtype) for shape in (q, k, v or k)]


def ways_of(*arguments, **options):
    """Requires torch's result from the call alone and from a switch that prefers xqa, and says where that went."""

    def result(attention):
        torch.manual_seed(1)
        return attention(*arguments, **options)

    expected = result(torch_attention)
    tolerance = {torch.bfloat16: 2**-6, torch.float16: 2**-9}.get(expected.dtype, 2**-17)
    tolerances = {"rtol": tolerance, "atol": tolerance * expected.abs().max().item()}
    torch.testing.assert_close(result(scaled_dot_product_attention), expected, **tolerances)
    with switched(even_if_slower=True) as calls:
        torch.testing.assert_close(result(torch_attention), expected, **tolerances)
    return [*calls.elements()]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("requires_grad", [False, True])
def test_torchs_own_samples(dtype, requires_grad):
    from torch.testing._internal.common_methods_invocations import sample_inputs_scaled_dot_product_attention

    samples = [*sample_inputs_scaled_dot_product_attention(None, "cpu", dtype, requires_grad)]
    assert len(samples) > 20
    for sample in samples:
        way = "torch: gradients" if requires_grad else "torch: dropout" if sample.kwargs["dropout_p"] else "xqa"
        assert ways_of(sample.input, *sample.args, **sample.kwargs) == [way]


SHAPES = {
    "one query": {"q": (BATCH, HEADS, 1, DIM)},
    "as many queries as keys": {"q": (BATCH, HEADS, KEYS, DIM)},
    "more queries than keys": {"q": (BATCH, HEADS, 70, DIM)},
    "grouped heads": {"k": (BATCH, 2, KEYS, DIM)},
    "keys shared by the batch": {"k": (1, 1, KEYS, DIM)},
    "keys without a batch": {"k": (HEADS, KEYS, DIM)},
    "queries shared by the batch": {"q": (1, HEADS, QUERIES, DIM)},
    "narrower values": {"v": (BATCH, HEADS, KEYS, 5)},
}


@pytest.mark.parametrize("shapes", SHAPES)
@pytest.mark.parametrize("options", [{}, {"is_causal": True}, {"scale": -0.3}, {"scale": 0.0}])
def test_shapes(shapes, options):
    assert ways_of(*inputs(**SHAPES[shapes]), **options, enable_gqa=shapes == "grouped heads") == ["xqa"]


@pytest.mark.parametrize("leading", [(QUERIES,), (1,), (HEADS, 1), (BATCH, 1, QUERIES), (1, HEADS, QUERIES)])
@pytest.mark.parametrize("keys", [KEYS, 1])
@pytest.mark.parametrize("hidden", [False, -math.inf, torch.finfo(torch.float32).min])
def test_masks(leading, keys, hidden):
    """The first row hides everything: torch gives it zeros, or under a finite bias the mean of the values."""
    seen = torch.rand(*leading, keys) < 0.6
    seen.view(-1, keys)[0] = False
    assert ways_of(*inputs(), seen if hidden is False else torch.randn(seen.shape).where(seen, hidden)) == ["xqa"]


def test_the_result_has_torchs_strides():
    for q in (
        torch.randn(BATCH, HEADS, QUERIES, DIM),
        torch.randn(BATCH, QUERIES, 3, HEADS, DIM)[:, :, 0].transpose(1, 2),
    ):
        for _, k, v in inputs(), inputs(v=(BATCH, HEADS, KEYS, 8)):
            with switched(even_if_slower=True) as calls:
                strides = torch_attention(q, k, v).stride()
            assert strides == torch_attention(q, k, v).stride() and calls == {"xqa": 1}


def test_autocast():
    q, k, v = inputs()
    with torch.autocast("cpu"):
        assert ways_of(q.bfloat16(), k, v, torch.randn(QUERIES, KEYS)) == ["xqa"]


LEFT_TO_TORCH = {
    "float64": lambda: inputs(dtype=torch.float64),
    "head dim": lambda: inputs((1, 1, 2, 600), (1, 1, 3, 600)),
    "stride": lambda: [x.mT.contiguous().mT for x in inputs()],
    "rank": lambda: inputs((2, 2, 2, 3, DIM), (2, 2, 2, 5, DIM)),
    "unusual shapes": lambda: inputs(q=(BATCH, 1, QUERIES, DIM)),
    "unusual": lambda: inputs(k=(BATCH, HEADS, 0, DIM)),
}


@pytest.mark.parametrize("cause", LEFT_TO_TORCH)
def test_what_xqa_cannot_serve_goes_to_torch_with_its_cause(cause):
    (way,) = ways_of(*LEFT_TO_TORCH[cause]())
    assert way.startswith("torch: ") and cause in way


def test_torchs_own_subclasses_and_transforms_work():
    q, k, v = inputs()
    assert ways_of(q, k, v, causal_lower_right(QUERIES, KEYS)) == ["xqa"]
    with switched(even_if_slower=True) as calls:
        batched = torch.vmap(torch_attention)(q, k, v)
    torch.testing.assert_close(batched, torch_attention(q, k, v))
    assert "xqa" not in calls


@pytest.mark.parametrize(
    "wrong",
    [
        lambda q, k, v: (q, k[:, :2], v[:, :2]),
        lambda q, k, v: (q, k.repeat(2, 1, 1, 1), v.repeat(2, 1, 1, 1)),
        lambda q, k, v: (q, k.to(torch.int8), v.to(torch.int8)),
        lambda q, k, v: (q, k[..., :8], v),
        lambda q, k, v: (q, k, v, torch.zeros(QUERIES, KEYS + 1)),
        lambda q, k, v: (q, k, v, torch.zeros(QUERIES + 1, KEYS)),
        lambda q, k, v: (q, k, v, torch.zeros(QUERIES, KEYS, dtype=torch.int64)),
        lambda q, k, v: (q, k, None),
        lambda q, k, v: (q, k, v, None, 0.0, "yes"),
    ],
)
def test_a_wrong_call_gets_torchs_error(wrong):
    arguments = wrong(*inputs())
    with pytest.raises((RuntimeError, TypeError)) as expected:
        torch_attention(*arguments)
    with switched(even_if_slower=True), pytest.raises(expected.type) as raised:
        scaled_dot_product_attention(*arguments)
    assert str(raised.value) == str(expected.value)


def test_gradients_are_torchs():
    tensors = [x.requires_grad_() for x in inputs()]
    with switched(even_if_slower=True):
        gradients = torch.autograd.grad(torch_attention(*tensors).square().sum(), tensors)
    assert all(map(torch.equal, gradients, torch.autograd.grad(torch_attention(*tensors).square().sum(), tensors)))


def test_only_a_call_that_gains_goes_to_xqa():
    with switched() as calls:
        torch_attention(*inputs((1, 1, 1, 8), (1, 1, 2, 8)))
        scaled_dot_product_attention(*inputs((1, 32, 1, 128), (1, 8, 1024, 128)), enable_gqa=True)
    assert calls == {"torch: it is as fast": 1, "xqa": 1}


def test_a_switch_ends_nests_and_keeps_to_its_thread(xqa_calls):
    q, k, v = inputs()
    with switched(even_if_slower=True) as outer:
        with pytest.raises(KeyError), switched() as inner:
            torch_attention(q, k, v)
            raise KeyError
        thread = threading.Thread(target=torch_attention, args=(q, k, v))
        thread.start()
        thread.join()
        with torch.inference_mode():
            torch_attention(q, k, v)
    torch_attention(q, k, v)
    assert inner == {"torch: it is as fast": 1} and outer == inner | {"xqa": 1} and len(xqa_calls) == 1


def test_a_thread_that_inherits_the_switch_reaches_torch():
    """Autograd's threads on a GPU take over the dispatcher's state, but not Python's."""
    tensors = inputs()
    with sdpa._diversion.on():
        out = torch_attention(*tensors)
    assert torch.equal(out, torch_attention(*tensors))


def test_the_switch_reaches_torchs_own_layers():
    layer = torch.nn.MultiheadAttention(32, 4, batch_first=True).eval()
    x, memory = torch.randn(BATCH, QUERIES, 32), torch.randn(BATCH, KEYS, 32)
    with torch.no_grad(), switched(even_if_slower=True) as calls:
        out, _ = layer(x, memory, memory, need_weights=False)
    torch.testing.assert_close(out, layer(x, memory, memory, need_weights=False)[0])
    assert calls == {"xqa": 1}


def test_a_compiled_function_follows_the_switch(xqa_calls):
    """Its graph from outside must serve neither from Dynamo's cache nor from the one on disk."""

    def step(q, k, v):
        return torch_attention(q, k, v, is_causal=True)

    compiled, tensors = torch.compile(step, fullgraph=True, dynamic=True), inputs()
    expected = compiled(*tensors)
    with switched(even_if_slower=True) as calls:
        torch.testing.assert_close(compiled(*tensors), expected)
        with torch.compiler.set_stance("fail_on_recompile"):
            longer = inputs(k=(BATCH, HEADS, 50, DIM))
            torch.testing.assert_close(compiled(*longer), step(*longer))
    torch.testing.assert_close(compiled(*tensors), expected)
    assert calls == {"xqa": 3} and len(xqa_calls) == 3


@pytest.mark.parametrize("attention", [torch_attention, scaled_dot_product_attention])
def test_a_graph_counts_each_run_and_keeps_its_gradients(attention):
    def step(q, k, v):
        out = attention(q.detach(), k, v, torch.ones(QUERIES, KEYS, dtype=torch.bool).tril()) + attention(q, k, v)
        return torch.cond(k.sum() > 0, torch.sin, torch.cos, (out,))

    compiled, (q, k, v) = torch.compile(step, backend="aot_eager", fullgraph=True), inputs()
    expected = torch.autograd.grad(step(q.requires_grad_(), k, v).sum(), q)
    with switched(even_if_slower=True) as calls:
        for _ in range(2):
            torch.testing.assert_close(torch.autograd.grad(compiled(q, k, v).sum(), q), expected)
    assert calls == {"xqa": 2, "torch: gradients": 2}


def test_the_signature_is_torchs_own():
    names = [argument.name for argument in torch.ops.aten.scaled_dot_product_attention.default._schema.arguments]
    assert signature(scaled_dot_product_attention) == (
        "{} {} {} {}=None {}=0.0 {}=False {}=None {}=False".format(*names)
    )


def test_the_manuals_page(xqa_calls):
    run_examples("docs/own-model.md")
    assert len(xqa_calls) == 11

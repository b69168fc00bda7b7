"""The ops under opcheck, autograd, tracing and torch.compile."""

import copy
import math
import pickle
from types import SimpleNamespace

import pytest
import torch
from functorch.compile import make_boxed_func
from support import ANYTHING, Problem, Spec, assert_means, draw_spec, ramp_cache, zero_queries
from support.formats import FP8, INT8_PER_TOKEN, MXFP4, NVFP4, WIDE, Format
from torch._dynamo.backends.common import aot_autograd
from torch._subclasses import FakeTensorMode
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx

import xqa
from xqa._attention import call_of
from xqa._dispatch.call import CACHE_FIELDS
from xqa._torch import ops


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


def inputs(lengths, device="cpu"):
    return (
        zero_queries(len(lengths), device=device),
        ramp_cache(lengths, device=device),
        torch.tensor(lengths).to(device),
    )


@pytest.mark.parametrize(
    "name", ["decode_attention", "decode_attention_out", "append_and_decode", "append_and_decode_out", "append_kv"]
)
def test_opcheck(name, device):
    q, kv, lengths = inputs([3, 5], device)
    new = q[:, :2] + 1
    arguments = {"k_cache": kv.k.nan_to_num(), "v_cache": kv.v.nan_to_num(), "seq_lens": lengths, "layout": "NHD"}
    arguments["block_table"] = kv.block_table
    if "decode" in name:
        arguments |= {"q": q, "window": 4}
        arguments |= {"out": q.clone(), "lse": q[..., 0].float()} if "out" in name else {"return_lse": True}
    if "append" in name:
        arguments |= {"k": new, "v": new + 1}
    torch.library.opcheck(getattr(torch.ops.xqa, name).default, (), arguments)


@pytest.mark.parametrize("gives_out", [False, True])
def test_a_traced_lse_has_flash_attentions_form(gives_out):
    q, kv, lengths = inputs([3, 0])

    def attend(q):
        return xqa.decode_attention(q, kv, lengths, out=q.clone() if gives_out else None, flash_lse=True)[1]

    graph = make_fx(attend)(q[:, None])
    assert list(graph.graph.nodes)[-1].args[0].meta["val"].shape == (2, 8, 1)
    torch.testing.assert_close(graph(q[:, None]), torch.tensor([3, math.inf]).log().view(2, 1, 1).expand(2, 8, 1))
    with pytest.raises(ValueError, match="lse, transposed, must be"):
        torch.ops.xqa.decode_attention_out(
            q, kv.k, kv.v, lengths, "NHD", q.clone(), torch.empty(2, 8), block_table=kv.block_table, flash_lse=True
        )


def test_the_op_gives_a_flash_lse_without_return_lse():
    q, (k, v), lengths = torch.randn(2, 8, 16), torch.randn(2, 2, 2, 5, 16), torch.tensor([5, 0])
    _, lse = torch.ops.xqa.decode_attention(q, k, v, lengths, "HND", flash_lse=True)
    assert torch.equal(lse, xqa.decode_attention(q, xqa.KVLinearBuffer(k, v, layout="HND"), lengths, flash_lse=True)[1])
    torch.library.opcheck(torch.ops.xqa.decode_attention.default, (q, k, v, lengths, "HND"), {"flash_lse": True})


@pytest.mark.parametrize("append", [False, True])
@pytest.mark.parametrize("out", [False, True])
def test_opcheck_with_scales_and_lists(append, out, device):
    options = {"listed": 7, "chunk": 50, "shared_prefix": 3, "causal": False, "qv": True, "out_scale": "tensor"}
    spec = Spec(k_format=INT8_PER_TOKEN, rope="half" if append else None, rope_positions=True, **options)
    problem = Problem(spec, device)
    call = call_of(problem.q, problem.kv, problem.seq_lens, problem.options)
    for name in ("k_token_scales", "v_token_scales"):
        call[name] = call[name].nan_to_num()
    for name in ("k_cache", "v_cache"):
        call[name] = call[name].clone()
    call |= {"out": problem.q.clone(), "lse": None} if out else {}
    op = getattr(torch.ops.xqa, ("append_and_decode" if append else "decode_attention") + "_out" * out)
    torch.library.opcheck(op.default, (), call)


@pytest.mark.parametrize("name", ["index_scores", "attention_scores"])
def test_scores_are_ops_that_compile(name, device):
    q, kv, lengths = inputs([3, 5], device)
    given, mask = torch.ones(2, 8, device=device), (torch.arange(16, device=device) != 1).view(1, 1, 16)
    arguments = q, kv.k.nan_to_num(), kv.v.nan_to_num(), lengths, "NHD", given
    torch.library.opcheck(
        getattr(torch.ops.xqa, name).default, arguments, {"block_table": kv.block_table, "mask": mask}
    )

    scores = torch.compile(getattr(xqa, name), fullgraph=True, dynamic=True)(q, kv, lengths, given, mask=mask)
    seen = (mask & (torch.arange(16, device=device) < lengths.view(2, 1, 1))).expand(2, 2, 16)
    torch.testing.assert_close(
        scores, torch.where(seen, *((0, -math.inf) if name == "index_scores" else (4 / math.e, 0)))
    )


def test_a_cuda_graph_is_told_that_the_buffer_behind_k_and_v_stays_put():
    """Under mode="reduce-overhead" it would otherwise be copied at each step, or cost the graph."""
    static_shapes = []

    def note_static_inputs(graph, inputs):
        static_shapes.extend(
            inputs[i].shape for i in torch._guards.TracingContext.get().fw_metadata.static_input_indices
        )
        return make_boxed_func(graph)

    pool, new = torch.zeros(2, 1, 4, 1, 8), torch.ones(1, 1, 8)
    append = torch.compile(xqa.append_kv, backend=aot_autograd(fw_compiler=note_static_inputs), fullgraph=True)
    append(xqa.KVLinearBuffer(*pool, layout="NHD"), new, new, torch.tensor([3]))
    assert static_shapes == [(pool.numel(),)] and pool.sum() == 16


@pytest.mark.parametrize("seed", range(12))
def test_any_call_can_be_traced(seed, device):
    problem = Problem(draw_spec(seed, **ANYTHING, dtype=torch.float16), device)
    attend = torch.compile(xqa.decode_attention, backend="aot_eager", fullgraph=True)
    results = attend(problem.q, problem.kv, problem.seq_lens, return_lse=True, **problem.options)
    problem.check_cache()
    problem.check_result(*results)


@pytest.mark.parametrize("backend", [None, "aot_eager"])
@pytest.mark.parametrize("learned", ["q", "sinks", "k"])
def test_forward_works_with_grad_and_backward_raises(learned, backend):
    q, kv, lengths = inputs([3, 5])
    arguments = {"q": q, "sinks": torch.full((8,), -math.inf)}
    if learned == "k":
        arguments |= {"k": q[:, :2].clone(), "v": q[:, :2] + torch.tensor([2, 4]).view(2, 1, 1)}
    arguments[learned].requires_grad_()
    attend = torch.compile(xqa.decode_attention, backend=backend, fullgraph=True) if backend else xqa.decode_attention
    out = attend(kv=kv, seq_lens=lengths, **arguments)
    assert_means(out.detach(), [1, 2])
    with pytest.raises(RuntimeError, match="no backward pass"):
        out.sum().backward()


def test_forward_mode_raises_rather_than_give_a_zero_tangent():
    q, kv, lengths = inputs([3, 5])
    with pytest.raises(RuntimeError, match="no forward-mode derivative"):
        torch.func.jvp(lambda q: xqa.decode_attention(q, kv, lengths), (q,), (q + 1,))
    with forward_ad.dual_level():
        assert_means(xqa.decode_attention(q, kv, lengths), [1, 2])
        with pytest.raises(RuntimeError, match="no forward-mode derivative"):
            xqa.decode_attention(forward_ad.make_dual(q, q + 1), kv, lengths)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda kv: pickle.loads(pickle.dumps(kv))])
def test_a_compiled_call_writes_a_duplicated_cache(duplicate):
    pool, new = torch.zeros(2, 1, 4, 1, 8), torch.ones(1, 1, 8)
    kv = duplicate(xqa.KVLinearBuffer(*pool, layout="NHD"))
    torch.compile(xqa.append_kv, backend="aot_eager", fullgraph=True)(kv, new, 2 * new, torch.tensor([3]))
    assert kv.k[0, :, 0, 0].tolist() == [0, 0, 1, 0]
    assert kv.v[0, :, 0, 0].tolist() == [0, 0, 2, 0]
    assert not pool.any()


def test_out_does_not_go_with_grad():
    q, kv, lengths = inputs([3, 5])
    with pytest.raises(RuntimeError, match="no backward pass"):
        xqa.decode_attention(q.requires_grad_(), kv, lengths, out=torch.empty_like(q))


@pytest.mark.parametrize("written", ["out", "cache"])
def test_autograd_notices_a_write(written):
    q, kv, lengths = inputs([3, 5])
    out = q.clone()
    loss = (torch.ones((), requires_grad=True) * (out if written == "out" else kv.v)).sum()
    xqa.decode_attention(q, kv, lengths, k=q[:, :2], v=q[:, :2], out=out)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_inference_mode_and_autocast(host):
    with torch.inference_mode(), torch.autocast("cpu", torch.bfloat16):
        q, kv, _ = inputs([1002])
        assert_means(host.decode(q, kv, [1002], k=q[:, :2], v=q[:, :2] + 1001, window=2), [1000.5])


def test_default_device_does_not_matter(host):
    q, kv, lengths = inputs([5])
    with torch.device("meta"):
        host.append(kv, q[:, :2], q[:, :2] + 9, lengths)
        out = host.decode(q, kv, lengths, window=2, k=q[:, :2], v=q[:, :2] + 7)
    assert_means(out, [5])


def test_tracers_and_the_profiler_see_the_op():
    q, kv, lengths = inputs([3, 5])
    graph = make_fx(lambda lengths: xqa.decode_attention(q, kv, lengths))(lengths)
    assert_means(graph(lengths - 1), [0.5, 1.5])
    with torch.profiler.profile() as profile:
        xqa.decode_attention(q, kv, lengths)
    assert "xqa::decode_attention" in {event.name for event in profile.events()}


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore::DeprecationWarning")
def test_torchscript_traces_calls_and_refuses_a_number_that_it_would_fix():
    def step(q, lengths, **options):
        kv = xqa.KVFormat.of("int8-scaled").allocate(2, 8, 2, 64, layout="NHD")
        xqa.append_kv(kv, q[:, :2], q[:, 2:], lengths)
        return xqa.decode_attention(q, kv, lengths, **options)

    q, lengths = torch.randn(2, 4, 64), torch.tensor([3, 5])
    traced = torch.jit.trace(lambda q, lengths: step(q, lengths), (q + 1, lengths + 1))
    assert torch.equal(traced(q, lengths), step(q, lengths))
    with pytest.raises(TypeError, match="would make a constant of window"):
        torch.jit.trace(lambda q, lengths: step(q, lengths, window=lengths[0]), (q, lengths))


@pytest.mark.parametrize("mode", [FakeTensorMode, lambda: torch.device("meta")], ids=["fake", "meta"])
def test_tensors_without_memory(mode):
    with mode():
        kv = xqa.KVLinearBuffer(torch.empty(2, 2, 9, 64), torch.empty(2, 2, 9, 32), layout="HND")
        q, lengths = torch.empty(2, 3, 8, 64), torch.empty(2, dtype=torch.int32)
        out, lse = xqa.decode_attention(q, kv, lengths, return_lse=True)
    assert (out.shape, lse.shape) == ((2, 3, 8, 32), (2, 3, 8))


def test_lazily_negated_view():
    q, kv, lengths = inputs([5])
    sinks = torch.complex(torch.zeros(8), torch.full((8,), -math.log(5))).conj().imag
    assert_means(xqa.decode_attention(q, kv, lengths, sinks=sinks), [1])


def test_export():
    class Layer(torch.nn.Module):
        def forward(self, q, k, v, lengths):
            return xqa.decode_attention(q, xqa.KVLinearBuffer(k, v, layout="NHD"), lengths, window=2)

    kv = ramp_cache([3, 5], "linear")
    arguments = zero_queries(2), kv.k, kv.v, torch.tensor([3, 5])
    assert_means(torch.export.export(Layer(), arguments).module()(*arguments), [1.5, 3.5])


def test_one_graph_serves_every_batch(device):
    layer = torch.compile(xqa.DecodeAttention(window=4), fullgraph=True, dynamic=True)
    assert_means(layer(*inputs([1, 2, 3, 4, 5], device)), [0, 0.5, 1, 1.5, 2.5])
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_means(layer(*inputs([9, 0, 3], device)), [6.5, 0, 1])


@pytest.fixture
def addresses(monkeypatch):
    """Those of each call's cache, as the implementation gets it."""
    seen, run = set(), ops.executor.run

    def spy(call, *wanted):
        seen.add(tuple(call[name].data_ptr() for name in CACHE_FIELDS if call.get(name) is not None))
        run(call, *wanted)

    spied = SimpleNamespace(run=spy, run_if_unobserved=lambda *call: False, mark_written=ops.executor.mark_written)
    monkeypatch.setattr(ops, "executor", spied)
    return seen


POOLS = {
    "halves": ((2, 3, 16, 2, 64), lambda pool: pool.unbind(0)),
    "interleaved": ((3, 2, 16, 2, 64), lambda pool: pool.unbind(1)),
    "channels": ((3, 16, 2, 128), lambda pool: pool.chunk(2, dim=-1)),
    "layer": ((4, 2, 3, 16, 2, 64), lambda pool: pool[2].unbind(0)),
    "latent": ((3, 16, 2, 64), lambda pool: (pool, pool[..., :32])),
}


@pytest.mark.parametrize("form", POOLS)
@pytest.mark.parametrize("views_in_graph, dynamic", [(False, None), (True, True)])
def test_compiled_writes_land_in_place(form, views_in_graph, dynamic, device, addresses):
    shape, split = POOLS[form]
    pool = torch.zeros(shape, dtype=torch.float16, device=device)
    kv = xqa.KVLinearBuffer(*split(pool), layout="NHD")

    def two_steps(cache, q, new, lengths, next_lengths):
        kv = xqa.KVLinearBuffer(*split(cache), layout="NHD") if views_in_graph else cache
        values = None if form == "latent" else new
        xqa.append_kv(kv, new, values, lengths)
        return xqa.decode_attention(q, kv, next_lengths, k=new, v=values)

    q, lengths = zero_queries(3, device=device), torch.tensor([1, 2, 5], device=device)
    compiled = torch.compile(two_steps, fullgraph=True, dynamic=dynamic)
    assert_means(compiled(pool if views_in_graph else kv, q, q[:, :2] + 6, lengths, lengths + 1), [6, 4, 2])
    assert addresses == {(kv.k.data_ptr(), kv.v.data_ptr())}
    assert kv.v[2, :, 0, 0].nonzero().flatten().tolist() == [4, 5]


@pytest.mark.parametrize("scaled", [False, True])
def test_a_latent_cache_that_the_graph_makes(scaled):
    """Inductor copies each view of it, and its values would then no longer lie in its keys."""

    def two_steps(earlier, q, new, lengths):
        if scaled:
            kv = xqa.KVFormat.of("int8-scaled").allocate(2, 4, 1, 64, layout="NHD", latent=True, value_dim=32)
        else:
            kv = xqa.KVLinearBuffer(keys := earlier + 1, keys, layout="NHD")
        xqa.append_kv(kv, k := 2 * new, k[..., :32] if scaled else None, lengths)
        return xqa.decode_attention(q, kv, lengths + 1, k=new), 1 * kv.v, kv.k_token_scales

    new = torch.arange(128.0).view(2, 1, 64) / 64
    arguments = torch.randn(2, 4, 1, 64), torch.randn(2, 4, 64), new, torch.tensor([1, 3])
    compiled = torch.compile(two_steps, fullgraph=True)
    torch.testing.assert_close(compiled(*arguments), two_steps(*arguments), rtol=0, atol=0)


def test_values_of_too_many_axes_are_not_taken_for_a_slice_of_the_keys():
    keys, values, new = *torch.zeros(2, 1, 1, 1, 8), torch.ones(1, 1, 8)
    with pytest.raises(ValueError, match=r"^v has too many dimensions"):
        torch.ops.xqa.append_kv(keys, values, new, new[None, None, None], torch.tensor([1]), "NHD")


def test_a_graph_does_not_remember_that_two_inputs_overlapped():
    kv, new = xqa.KVLinearBuffer(torch.zeros(1, 1, 1, 8), torch.zeros(1, 1, 1, 4), layout="NHD"), torch.ones(2, 1, 1, 8)
    append = torch.compile(xqa.append_kv, backend="aot_eager", fullgraph=True)
    new[1] = 2
    for index in range(2):
        append(kv, new[0], new[index, ..., :4], torch.tensor([1]))
        assert (kv.v == index + 1).all()


SCALED = {
    "apart": {"k_format": NVFP4, "fp8_out": True, "out_scale": "tensor"},
    "e8m0": {"k_format": MXFP4, "token_scales": "strided"},
    "one_pool": {"k_format": WIDE, "v_format": Format(FP8, torch.float32, 32), "token_scales": "inline", "qv": True},
}


@pytest.mark.parametrize("form, dynamic", [("apart", None), ("e8m0", None), ("one_pool", True)])
def test_compiled_writes_of_token_scales_land_in_place(form, dynamic, device, addresses):
    problem = Problem(Spec(append=True, **SCALED[form]), device)

    def twice(q, kv, lengths, options):
        xqa.append_kv(kv, options["k"] + 1, options["v"] + 1, lengths)
        return xqa.decode_attention(q, kv, lengths, return_lse=True, **options)

    results = torch.compile(twice, fullgraph=True, dynamic=dynamic)(
        problem.q, problem.kv, problem.seq_lens, problem.options
    )
    problem.check_cache()
    problem.check_result(*results)
    parts = problem.kv.k, problem.kv.v, problem.kv.k_token_scales, problem.kv.v_token_scales
    assert addresses == {tuple(part.data_ptr() for part in parts if part is not None)}


@pytest.mark.parametrize("key_dtype", [FP8, torch.int8])
def test_a_graph_may_not_write_slices_whose_dtype_it_changed(key_dtype):
    def append(pool, new, lengths):
        kv = xqa.KVLinearBuffer(pool[..., :8].view(key_dtype), pool[..., 8:].view(FP8), layout="NHD")
        xqa.append_kv(kv, new, new, lengths)

    pool = torch.zeros(1, 4, 1, 16, dtype=torch.uint8)
    with pytest.raises(RuntimeError, match=r"must be made outside torch\.compile"):
        torch.compile(append, fullgraph=True)(pool, torch.ones(1, 1, 8), torch.tensor([3]))
    assert not pool.any()


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_layers_of_one_pool(mode, device, addresses):
    """In one graph, and with one graph for all of them."""
    with mode():
        pool = torch.zeros(4, 2, 3, 16, 2, 64, dtype=torch.float16, device=device)
        layers = [xqa.KVLinearBuffer(*layer, layout="NHD") for layer in pool]
        q, lengths = zero_queries(3, device=device), torch.tensor([1, 2, 4], device=device)
        new = q[:, :2] + 4

        def step(layers, new):
            return [xqa.decode_attention(q, kv, lengths, k=new, v=new) for kv in layers]

        compiled = torch.compile(step, fullgraph=True)
        assert_means(compiled(layers, new)[-1], [4, 2, 1])
        for index, kv in enumerate(layers):
            compiled([kv], new + index)
    assert pool[:, 1, 0, 0, 0, 0].tolist() == [4, 5, 6, 7]
    assert addresses == {(kv.k.data_ptr(), kv.v.data_ptr()) for kv in layers}


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_compiled_out_is_a_view_with_a_dynamic_offset(mode, device):
    def into_second_half(both, q, kv, lengths):
        xqa.decode_attention(q, kv, lengths, out=both[1])

    with mode():
        both = zero_queries(2, 3, device=device)
        torch.compile(into_second_half, fullgraph=True, dynamic=True)(both, *inputs([3, 5, 7], device))
    assert_means(both, [0, 0, 0, 1, 2, 3])

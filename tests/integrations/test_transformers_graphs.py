"""torch.compile(fullgraph=True) and torch.export keep xqa in the graph, whatever the cache and the mask."""

import pytest
import torch
from cache_keyword import using
from tiny_models import CACHES, IDS, PADDED, assert_close, generate, needs_sparse_layers, step, tiny
from transformers import CompileConfig, DynamicCache
from transformers.integrations.executorch import TorchExportableModuleWithStaticCache

from xqa.integrations.transformers import XQACache, enable

FORMS = CACHES | {
    "default": lambda config: DynamicCache(config=config),
    "int8": lambda config: XQACache(config, 9, dtype=torch.int8),
    "paged fp4": lambda config: XQACache(config, 9, block_size=3, dtype=torch.float4_e2m1fn_x2),
}

pytestmark = pytest.mark.filterwarnings("error:xqa")


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


class Graphs(list):
    """A backend that keeps each graph."""

    def __call__(self, graph, inputs):
        self.append(graph)
        return graph

    def all_attend_through_xqa(self):
        return bool(self) and all(map(attends_through_xqa, self))


def attends_through_xqa(module):
    graphs = [each.graph for each in module.modules() if isinstance(each, torch.fx.GraphModule)]
    called = " ".join(str(node.target) for graph in graphs for node in graph.nodes if node.op == "call_function")
    return "xqa.decode_attention" in called and "scaled_dot_product" not in called and "softmax" not in called


@torch.no_grad()
def decode(model, forward, cache, steps=5):
    """Logits of a left-padded batch: an eager prefill, then steps through `forward`."""
    mask, logits = PADDED["attention_mask"], []
    model(**PADDED, **using(cache))
    for token in range(1, steps + 1):
        mask = torch.cat([mask, mask[:, -1:]], dim=1)
        logits.append(forward(torch.full((2, 1), token), attention_mask=mask, **using(cache)).logits)
    return torch.stack(logits)


@pytest.mark.parametrize(
    ("architecture", "cache"),
    [("llama", "default"), ("llama", "paged fp4"), ("gemma2", "paged"), ("gpt_oss", "int8"), ("deepseek_v3", "static")],
)
def test_compiled_steps_of_a_padded_batch(architecture, cache):
    model, graphs = tiny(architecture, head_dim=16, num_hidden_layers=1), Graphs()
    if "int8" in cache or "fp" in cache:  # only an enabled model shows a narrow cache its padding
        enable(model)
        expected = decode(model, model, FORMS[cache](model.config))
    else:
        expected = decode(model, model, DynamicCache(config=model.config))
    enable(model)
    compiled = torch.compile(model, fullgraph=True, backend=graphs)
    assert_close(decode(model, compiled, FORMS[cache](model.config)), expected)  # it outgrows the capacity
    assert len(graphs) <= 4
    assert all("xqa.decode_attention" in graph.code for graph in graphs)


def test_generate_compiles_with_a_static_cache_as_on_a_gpu():
    model, graphs = tiny(attention="sdpa"), Graphs()
    expected = generate(model, **PADDED)
    enable(model)
    config = CompileConfig(fullgraph=True, backend=lambda *traced: graphs(*traced), mode=None)
    config._compile_all_devices = True
    assert_close(generate(model, **PADDED, cache_implementation="static", compile_config=config), expected)
    assert len(graphs) == 1
    assert graphs.all_attend_through_xqa()


def test_one_graph_serves_any_pattern():
    model, graphs = tiny(attention="sdpa", num_hidden_layers=1), Graphs()
    causal = torch.ones(2, 1, 3, 10, dtype=torch.bool).tril(7)
    masks = [causal, causal & (torch.arange(10) != 2), torch.stack([causal[0], torch.rand(1, 3, 10) < 0.6])]
    expected = [step(model, DynamicCache(), 3, attention_mask=mask) for mask in masks]
    enable(model)
    compiled = torch.compile(model, fullgraph=True, backend=graphs)
    for mask, logits in zip(masks, expected, strict=True):
        with torch.no_grad():
            model(IDS, **using(cache := XQACache(model.config, block_size=4)))
            assert_close(compiled(IDS[:, -3:], attention_mask=mask, **using(cache)).logits, logits)
    assert len(graphs) == 1
    assert graphs.all_attend_through_xqa()


def test_a_bias_inside_a_graph():
    model, graphs = tiny(num_hidden_layers=1), Graphs()
    mask = torch.rand(2, 1, 1, 8).masked_fill(torch.arange(8) == 2, -1e9)
    expected = step(model, DynamicCache(), attention_mask=mask)
    enable(model)
    with torch.no_grad():
        model(IDS, **using(cache := DynamicCache()))
        compiled = torch.compile(model, fullgraph=True, backend=graphs)
        assert_close(compiled(IDS[:, -1:], attention_mask=mask, **using(cache)).logits, expected)
    assert graphs.all_attend_through_xqa()


@needs_sparse_layers
def test_an_indexer_inside_a_graph():
    model, graphs = tiny("deepseek_v32", num_hidden_layers=1), Graphs()
    expected = decode(model, model, CACHES["static"](model.config), steps=1)
    enable(model)
    compiled = torch.compile(model, fullgraph=True, backend=graphs)
    assert_close(decode(model, compiled, CACHES["static"](model.config), steps=1), expected)
    assert "xqa.index_scores" in graphs[0].code


def test_export_with_a_static_cache():
    def wrapped(model):
        model.generation_config.update(use_cache=True, cache_implementation="static")
        return TorchExportableModuleWithStaticCache(model, batch_size=2, max_cache_len=100)

    def run(module):
        spans = [range(4), range(4, 5), range(5, 7)]
        return [module(input_ids=IDS[:, span], cache_position=torch.tensor(span)) for span in spans]

    model, length = tiny(attention="sdpa"), torch.export.Dim("length", max=90)
    with torch.no_grad():
        expected = run(wrapped(tiny(attention="sdpa")))
        enable(model)
        example = {"input_ids": IDS[:, :3].clone(), "cache_position": torch.arange(3)}
        shapes = {"input_ids": {1: length}, "cache_position": {0: length}}
        program = torch.export.export(wrapped(model), (), example, dynamic_shapes=shapes)
        assert_close(run(program.module()), expected)
    assert attends_through_xqa(program.graph_module)


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore::DeprecationWarning")
def test_torchscript_is_refused_a_model_and_gets_stock_attention_in_its_parts(no_grad):
    model = tiny(attention="sdpa").requires_grad_(False)
    report = enable(model)
    with pytest.raises(RuntimeError, match=r"use torch\.export"):
        torch.jit.trace(lambda ids: model(ids, use_cache=False).logits, IDS)

    def hidden(ids):
        return model.model(ids, use_cache=False).last_hidden_state

    with pytest.warns(match="cannot follow xqa"):
        traced = torch.jit.trace(hidden, IDS[:, :1])
    assert "xqa::" not in str(traced.graph) and report.passed_on
    assert_close(traced(IDS[:, -1:]), hidden(IDS[:, -1:]))

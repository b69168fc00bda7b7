"""An XQACache under torch.compile and torch.export."""

import pytest
import torch
from cache_keyword import using
from test_transformers_graphs import Graphs, attends_through_xqa, decode, fresh_compiler  # noqa: F401
from tiny_models import IDS, PADDED, assert_close, step, tiny
from transformers import DynamicCache, LlamaConfig

from xqa.integrations.transformers import XQACache, enable
from xqa.integrations.transformers._lazy import attend

CONFIG = LlamaConfig(num_hidden_layers=1)
FP4 = torch.float4_e2m1fn_x2
SHARING = {"num_hidden_layers": 4, "num_kv_shared_layers": 2, "sliding_window": 4, "vocab_size_per_layer_input": 64}
SHARING |= {"layer_types": ["sliding_attention", "full_attention"] * 2, "hidden_size_per_layer_input": 16}

pytestmark = pytest.mark.filterwarnings("error:xqa")


class Step(torch.nn.Module):
    def forward(self, q, k, v, seq_lens, cache):
        return attend(q, *cache.update(k, v, 0), seq_lens), cache


@pytest.mark.parametrize(("how", "budget"), [("compile", 40), ("export", None)])
@torch.no_grad()
def test_a_graph_follows_a_four_bit_cache_as_its_newest_tokens_age(how, budget):
    prompt, step = torch.randn(2, 2, 2, 142, 16), Step()
    ours, eager = (XQACache(CONFIG, 160, dtype=FP4, budget=budget) for _ in range(2))
    for cache in ours, eager:
        cache.update(*prompt, 0)
    graph = torch.compile(step, fullgraph=True, backend="eager")
    for length in range(143, 147):
        inputs = torch.randn(2, 1, 4, 16), torch.randn(2, 2, 1, 16), torch.randn(2, 2, 1, 16), torch.full((2,), length)
        if how == "export" and length == 143:
            graph = torch.export.export(step, (*inputs, ours)).module()
        out, ours = graph(*inputs, ours)
        assert_close(out, step(*inputs, eager)[0])
    assert_close(ours.layers[0].keys, eager.layers[0].keys)


@torch.no_grad()
def test_a_graph_refuses_a_write_that_it_would_drop():
    def step(cache):
        keys, values = cache.update(new, new, 0)
        keys[:, :, :2].zero_()
        return attend(new.transpose(1, 2), keys, values)

    cache, new = XQACache(CONFIG, block_size=4), torch.randn(1, 2, 1, 16)
    cache.update(*torch.randn(2, 1, 2, 5, 16), 0)
    with pytest.raises(RuntimeError, match="read-only"):
        torch.compile(step, fullgraph=True, backend="eager")(cache)


def test_inductor_grows_a_four_bit_cache():
    def full():
        cache = XQACache(tiny(head_dim=16).config, 4, block_size=2, dtype=torch.float4_e2m1fn_x2)
        cache.update(*states[..., :4, :], 0)
        return cache

    def grown(cache):
        return [each + 0 for each in cache.update(*new, 0)]

    states = torch.randn(2, 1, 2, 5, 16)
    new = [each.clone() for each in states[..., 4:, :]]
    with torch.no_grad():
        assert_close(torch.compile(grown, fullgraph=True)(full()), grown(full()))


@torch.no_grad()
def test_inductor_appends_at_a_length_that_changes():
    """It loses one of two ints that a graph has found equal, such as the ends of a layer and of its store."""

    def append(cache, k, v):
        cache.update(k, v, 0)

    cache, states = XQACache(CONFIG, 8, block_size=4), torch.randn(2, 1, 2, 7, 16)
    cache.update(*states[..., :5, :], 0)
    for token in 5, 6:
        torch.compile(append, fullgraph=True)(cache, *(each[:, :, token, None].clone() for each in states))
    assert torch.equal(cache.layers[0].keys, states[0])


def test_a_prompt_and_a_fork_inside_graphs():
    model, graphs = tiny(num_hidden_layers=1), Graphs()
    expected = step(model, DynamicCache())
    enable(model)
    compiled, cache = torch.compile(model, fullgraph=True, backend=graphs), XQACache(model.config)
    assert_close(step(compiled, cache), expected)
    taken, before = cache.layers[0].keys, cache.layers[0].keys.clone()
    cache.crop(-2)
    with torch.no_grad():
        compiled(IDS[:, :1], **using(cache))
    assert torch.equal(taken, before)


@pytest.mark.parametrize(
    ("architecture", "form"),
    [
        ("gemma2", {}),
        ("gemma4_text", {}),
        ("llama", {"block_size": 4}),
        ("llama", {"dtype": torch.int8}),
        ("llama", {"dtype": torch.float4_e2m1fn_x2, "block_size": 4}),
    ],
    ids=str,
)
@torch.no_grad()
def test_one_exported_step_serves_an_xqa_cache_at_every_length(architecture, form):
    model = tiny(architecture, head_dim=16, **SHARING if architecture == "gemma4_text" else {})
    mask = torch.nn.functional.pad(PADDED["attention_mask"], (0, 9), value=1)
    (keyword,) = using(None)

    def prefilled():
        return model(**PADDED, **using(XQACache(model.config, 16, **form)))[keyword]

    def inputs(token, cache):
        return {"input_ids": torch.full((2, 1), token), "attention_mask": mask, keyword: cache}

    enable(model)
    expected = decode(model, model, XQACache(model.config, 16, **form))
    program = torch.export.export(model, (), inputs(1, prefilled()))
    assert attends_through_xqa(program.graph_module)

    forward, cache = program.module(), prefilled()
    for token, logits in enumerate(expected[:4], 1):
        output = forward(**inputs(token, cache))
        if token == 2:
            forward(**inputs(9, cache))  # the cache that was passed in is still a fork of its own
        cache = output[keyword]
        assert_close(output.logits, logits)
    assert_close(model(torch.full((2, 1), 5), attention_mask=mask[:, :12], **using(cache)).logits, expected[4])

"""Latent attention, and the indexers of sparse models."""

import pytest
import torch
import transformers
from cache_keyword import using
from tiny_models import (
    CACHES,
    IDS,
    PADDED,
    SIZES,
    SPARSE,
    assert_close,
    generate,
    needs_sparse_layers,
    served,
    tiny,
)
from transformers import DynamicCache

import xqa
from xqa.integrations.transformers import (
    _indexer,
    enable,
)


@pytest.mark.parametrize("cache", CACHES)
@pytest.mark.parametrize("architecture", served("deepseek_v3", "deepseek_v32", "glm_moe_dsa"))
@pytest.mark.filterwarnings("ignore:.*indexer states")
def test_a_latent_cache_is_expanded_for_the_prompt_alone(architecture, cache, xqa_calls, monkeypatch):
    model, expansions = tiny(architecture), []
    kind = type(model.model.layers[0].self_attn)
    enable(model)
    expand_kv = kind.expand_kv
    monkeypatch.setattr(kind, "expand_kv", lambda *arguments: expansions.append(1) or expand_kv(*arguments))
    generate(model, **PADDED, **using(CACHES[cache](model.config)))
    assert len(expansions) == (0 if cache == "static" else 2)
    assert {(call["kv"].v.shape[1], call["qv"].shape[3]) for call in xqa_calls} == {(1, 16)}
    assert all(("token_indices" in call) == (architecture != "deepseek_v3") for call in xqa_calls)


class Quantised(torch.Tensor):
    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        with torch._C.DisableTorchFunctionSubclass():
            result = func(*args, **kwargs or {})
        return result / 2 if func is torch.nn.functional.linear else result


@pytest.mark.parametrize("change", ["hook", "global hook", "tensor subclass", "expansion"])
def test_a_latent_projection_that_is_more_than_a_matrix_still_runs(change, xqa_calls, request):
    model = tiny("deepseek_v3")
    layer = model.model.layers[0].self_attn

    def hook(module, inputs, output):
        return output.tanh() if module is layer.kv_b_proj else None

    class Halving(type(layer)):
        def expand_kv(self, latent, rotary):
            return super().expand_kv(latent / 2, rotary)

    if change == "hook":
        layer.kv_b_proj.register_forward_hook(hook)
    elif change == "global hook":
        request.addfinalizer(torch.nn.modules.module.register_module_forward_hook(hook).remove)
    elif change == "tensor subclass":
        layer.kv_b_proj._parameters["weight"] = layer.kv_b_proj.weight.detach().as_subclass(Quantised)
    else:
        layer.__class__ = Halving
    expected = generate(model, **PADDED)
    enable(model)
    assert_close(generate(model, **PADDED), expected)
    assert ["qv" in call for call in xqa_calls] == [False, change != "global hook"] * 7


@pytest.mark.parametrize("cache", ["linear", "paged"])
def test_a_latent_without_rotary_channels(cache, xqa_calls):
    """Every fourth layer of Mistral Large 4 has none, so its cache holds values of width 0."""
    home = pytest.importorskip("transformers.models.mistral_large4.modeling_mistral_large4")
    sizes = SIZES | SPARSE | {"num_hidden_layers": 4, "n_routed_experts": 4, "num_experts_per_tok": 2}
    config = transformers.AutoConfig.for_model("mistral_large4_text", **sizes, moe_intermediate_size=8)
    model = home.MistralLarge4TextModel(config).eval()

    @torch.no_grad()
    def states(cache):
        model(IDS, **using(cache))
        return model(IDS[:, :1], **using(cache)).last_hidden_state

    expected = states(DynamicCache(config=config))
    enable(model)
    assert_close(states(CACHES[cache](config)), expected)
    assert ["qv" in call for call in xqa_calls] == [True, True, True, False]


def test_a_latent_past_the_kernels_limit_is_expanded(xqa_calls):
    model = tiny("deepseek_v3", kv_lora_rank=1040, initializer_range=0.05)
    expected = generate(model, **PADDED)
    enable(model)
    assert_close(generate(model, **PADDED), expected)
    assert ["qv" in call for call in xqa_calls] == [False] * 2 * 7


@needs_sparse_layers
@pytest.mark.parametrize("cache", ["default", "static"])
@pytest.mark.parametrize("architecture", ["deepseek_v32", "glm_moe_dsa"])
def test_an_indexer_runs_on_index_scores(architecture, cache, monkeypatch):
    model, calls, index_scores = tiny(architecture), [], xqa.index_scores
    monkeypatch.setattr(xqa, "index_scores", lambda *call, **options: calls.append(1) or index_scores(*call, **options))
    expected = generate(model, **PADDED, **using(CACHES[cache](model.config)))
    enable(model)
    assert_close(generate(model, **PADDED, **using(CACHES[cache](model.config))), expected)
    assert len(calls) == 2 * 8


def test_an_indexer_with_another_formula_gets_its_own_result():
    q, keys, weights = torch.randn(2, 1, 3, 16), torch.randn(2, 5, 16), torch.randn(2, 1, 1, 3)

    def scores(keys):
        logits = torch.matmul(q, keys.transpose(-1, -2).float().unsqueeze(1))
        return torch.matmul(weights, torch.nn.functional.relu(logits) * 3.0), torch.sigmoid(logits), logits.sum(2)

    assert_close(scores(_indexer._Deferred(keys, "auto")), scores(keys))

"""Reading attention shapes out of model configs."""

import json
import sys

import pytest

from xqa._jit.model_config import LayerShape, read_model

pytestmark = pytest.mark.filterwarnings("ignore:the model's shapes are a guess")

LLAMA = {"num_attention_heads": 32, "num_key_value_heads": 8, "hidden_size": 4096, "torch_dtype": "bfloat16"}
LLAMA_LAYER = LayerShape(32, 8, 128, 128)
DEEPSEEK = {"num_attention_heads": 128, "kv_lora_rank": 512, "qk_rope_head_dim": 64, "qk_nope_head_dim": 128}


@pytest.mark.parametrize(
    ("config", "layers"),
    [
        (LLAMA, [LLAMA_LAYER]),
        ({**LLAMA, "head_dim": None}, [LLAMA_LAYER]),
        ({**LLAMA, "head_dim": 64}, [LayerShape(32, 8, 64, 64)]),
        ({**LLAMA, "num_key_value_heads": None}, [LayerShape(32, 32, 128, 128)]),
        ({"hidden_size": 1152, "text_config": LLAMA, "vision_config": {"num_attention_heads": 16}}, [LLAMA_LAYER]),
        ({**LLAMA, "layer_types": ["sliding_attention", "full_attention"], "sliding_window": 128}, [LLAMA_LAYER]),
        ({**LLAMA, "sliding_window": [4096, None]}, [LLAMA_LAYER]),
        ({**LLAMA, "global_head_dim": 512}, [LLAMA_LAYER, LayerShape(32, 8, 512, 512)]),
        ({**LLAMA, "attn_logit_softcapping": 50.0}, [LayerShape(32, 8, 128, 128, features=("softcap",))]),
        ({"text_config": {"model_type": "gemma3_text", "hidden_size": 2560}}, [LayerShape(8, 4, 256, 256)]),
        ({**LLAMA, "model_type": "mimo_v2_flash"}, [LLAMA_LAYER, LayerShape(32, 16, 128, 128)]),
        ({"model_type": "deepseek_v4", "num_attention_heads": 64}, [LayerShape(64, 1, 512, 512, True)]),
        ({"decoder_config": {"decoder_num_attention_heads": 8, "embed_dim": 512}}, [LayerShape(8, 8, 64, 64)]),
        ({"num_attention_heads": 32, "hidden_size": 1024, "dim_head": 128}, [LayerShape(32, 32, 128, 128)]),
        ({**LLAMA, "num_key_value_heads": [8, 4, 8]}, [LLAMA_LAYER, LayerShape(32, 4, 128, 128)]),
        (
            {"model_type": "jais", "n_head": 40, "n_embd": 5120, "position_embedding_type": "alibi"},
            [LayerShape(40, 40, 128, 128, features=("alibi",))],
        ),
        ({"n_head": 12, "n_embd": 768}, [LayerShape(12, 12, 64, 64)]),
        ({"model_type": "bloom", "n_head": 16, "n_embed": 1024}, [LayerShape(16, 16, 64, 64, features=("alibi",))]),
        ({"num_attention_heads": 71, "hidden_size": 4544, "multi_query": True}, [LayerShape(71, 1, 64, 64)]),
        ({"n_heads": 48, "d_model": 6144, "attn_config": {"kv_n_heads": 8}}, [LayerShape(48, 8, 128, 128)]),
        ({**DEEPSEEK, "v_head_dim": 128}, [LayerShape(128, 1, 576, 512, True), LayerShape(128, 128, 192, 128)]),
    ],
)
def test_configs_are_read_in_their_many_spellings(config, layers, monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    assert list(read_model(config).layers) == layers


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("key", ["dtype", "torch_dtype"])
def test_a_config_is_read_from_its_file_or_folder(tmp_path, encoding, key):
    config = {key: "float16", "text_config": {**LLAMA, "torch_dtype": None}}
    (tmp_path / "config.json").write_text(json.dumps(config), encoding=encoding)
    assert read_model(tmp_path) == read_model(str(tmp_path / "config.json"))
    assert (read_model(tmp_path).layers, read_model(tmp_path).dtype) == ((LLAMA_LAYER,), "float16")


def test_a_model_is_found_by_name():
    pytest.importorskip("huggingface_hub")
    shape = read_model("HuggingFaceTB/SmolLM2-135M-Instruct")
    assert (shape.layers, shape.dtype) == ((LayerShape(9, 3, 64, 64),), "bfloat16")


# The right values are the shapes that each model's layers hand to transformers' attention interface.
@pytest.mark.parametrize(
    ("config", "layers"),
    [
        ({"model_type": "gemma2"}, {LayerShape(8, 4, 256, 256, features=("softcap",))}),
        ({"model_type": "qwen3_next", "hidden_size": 2048}, {LayerShape(16, 2, 256, 256)}),
        ({"model_type": "ernie4_5", "hidden_size": 1024}, {LayerShape(16, 2, 128, 128)}),
        ({"model_type": "mimo_v2_flash"}, {LayerShape(64, 4, 192, 128), LayerShape(64, 8, 192, 128)}),
        ({"model_type": "gpt2"}, {LayerShape(12, 12, 64, 64)}),
        ({"model_type": "gemma3"}, {LayerShape(8, 4, 256, 256)}),
        ({"model_type": "blt"}, {LayerShape(12, 12, 64, 64), LayerShape(16, 16, 64, 64), LayerShape(16, 16, 128, 128)}),
        (
            {"model_type": "laguna", "num_hidden_layers": 2, "num_attention_heads_per_layer": [48, 72]},
            {LayerShape(48, 8, 128, 128), LayerShape(72, 8, 128, 128)},
        ),
        ({"model_type": "llama4_text"}, {LayerShape(40, 8, 128, 128, features=uses) for uses in ((), ("chunk",))}),
        ({"model_type": "whisper"}, {LayerShape(6, 6, 64, 64, features=uses) for uses in ((), ("non_causal",))}),
    ],
    ids=lambda value: value["model_type"] if isinstance(value, dict) else "",
)
@pytest.mark.filterwarnings("error:the model's shapes are a guess")
def test_transformers_fills_in_what_a_config_leaves_out(config, layers):
    pytest.importorskip("transformers")
    assert set(read_model(config).layers) == layers


@pytest.mark.parametrize(
    ("fields", "reason"),
    [
        ({"model_type": "jais"}, "does not know the model type 'jais'"),
        ({"model_type": "llama", "vocab_size": "x"}, "refuses"),
    ],
)
def test_a_guess_is_called_one(fields, reason):
    pytest.importorskip("transformers")
    with pytest.warns(UserWarning, match=f"guess.*{reason}"):
        assert read_model(LLAMA | fields).layers == (LLAMA_LAYER,)


def test_common_models_are_guessed_without_transformers(monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.warns(UserWarning, match="guess.*transformers is not installed"):
        assert read_model({"text_config": {"model_type": "gemma3_text"}}).layers == (LayerShape(8, 4, 256, 256),)

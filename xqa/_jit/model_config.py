"""Reads the attention shapes out of a Hugging Face model's config.json."""

import copy
import json
import os
import re
import warnings
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

Config = Mapping[str, Any]

_TEXT_SECTIONS = ("text_config", "llm_config", "language_config", "thinker_config", "decoder", "decoder_config")
_FURTHER_STACKS = ("global_config", "patcher_config", "depth_decoder_config", "talker_config", "code_predictor_config")
_HEADS = (
    "decoder_attention_heads",
    "decoder_num_attention_heads",
    "num_attention_heads",
    "attention_heads",
    "n_head",
    "n_heads",
    "num_heads",
)
_KV_HEADS = ("num_key_value_heads", "num_kv_heads", "n_head_kv", "n_kv_heads", "kv_n_heads")
_HEAD_DIM = ("head_dim", "attention_head_dim", "kv_channels", "d_kv", "dim_head", "d_head")
_HIDDEN_SIZE = ("hidden_size", "n_embd", "n_embed", "d_model", "emb_dim", "embed_dim")
# A feature that only some layers, or only long requests, use.
_OF_SOME_CALLS = {
    "attention_chunk_size": "chunk",
    "index_topk": "token_indices",
    "is_encoder_decoder": "non_causal",
    "relative_attention_num_buckets": "bias",
}

# What these models' files often leave out, for a machine without transformers.
_GEMMA = {"head_dim": 256, "num_attention_heads": 8, "num_key_value_heads": 4}
_DEFAULTS: dict[str, Config] = {
    "deepseek_v4": {"head_dim": 512, "num_key_value_heads": 1},
    "gemma": {"head_dim": 256},
    "gemma2": {**_GEMMA, "attn_logit_softcapping": 50.0},
    "gemma3_text": _GEMMA,
    "gpt_oss": {"head_dim": 64},
    "llama": {"hidden_size": 4096, "num_attention_heads": 32},
    "mistral": {"hidden_size": 4096, "num_attention_heads": 32, "num_key_value_heads": 8},
    "qwen3": {"head_dim": 128},
}


@dataclass(frozen=True)
class LayerShape:
    """What chooses a layer's kernels. Windows and learned sinks are run-time values, so they are not here."""

    heads: int
    kv_heads: int
    head_dim: int
    value_dim: int
    values_in_keys: bool = False
    features: tuple[str, ...] = ()  # as `warmup` names them


@dataclass(frozen=True)
class ModelShape:
    layers: tuple[LayerShape, ...]
    dtype: str | None


def read_model(model: str | os.PathLike[str] | Config) -> ModelShape:
    """`model` is a config.json, a folder that holds one, a name on the Hugging Face Hub, or the parsed config."""
    if isinstance(model, Mapping):
        return _shape_of(model)
    path = _locate(os.fspath(model))
    try:
        config = json.loads(path.read_bytes())  # from bytes it detects the encoding and skips a byte-order mark
        if not isinstance(config, dict):
            raise ValueError("expected a JSON object")
        return _shape_of(config)
    except json.JSONDecodeError as error:
        raise ValueError(f"{path} is not valid JSON: {error}") from None
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None


def _locate(model: str) -> Path:
    path = Path(model).expanduser()
    if path.exists():
        return path / "config.json" if path.is_dir() else path
    if model.endswith(".json") or not re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", model):
        raise FileNotFoundError(f"no such file or folder: {model}")
    try:
        from huggingface_hub import hf_hub_download

        return Path(hf_hub_download(model, "config.json"))
    except ImportError:
        needs = "a model name needs `pip install huggingface_hub`"
        raise FileNotFoundError(f"{model} is not a file or folder, and {needs}") from None
    except Exception as error:  # its types differ between the hub's versions and HTTP clients
        raise FileNotFoundError(f"{model} is not a file or folder, and the Hugging Face Hub says: {error}") from error


def _shape_of(config: Config) -> ModelShape:
    stacks = list(_stacks(_resolve(config), None))
    kinds = [{**stack, **overrides} for stack in stacks for overrides in _layer_overrides(stack)]
    layers = [replace(one, features=uses) for kind in kinds for one in _layers_of(kind) for uses in _feature_sets(kind)]
    sizes = [(_count(stack, "index_n_heads"), _count(stack, "index_head_dim")) for stack in stacks]
    indexers = [LayerShape(heads, 1, dim, dim, True, ("index_scores",)) for heads, dim in sizes if heads and dim]
    return ModelShape(tuple(dict.fromkeys([*layers, *indexers])), stacks[0]["dtype"])


def _resolve(config: Config) -> Config:
    """The config as transformers reads it, defaults included. Code that comes with a model is never run."""
    try:
        from transformers import CONFIG_MAPPING

        if config.get("model_type") in CONFIG_MAPPING:
            return _fields_of(CONFIG_MAPPING[config["model_type"]].from_dict(copy.deepcopy(dict(config))))
        reason = f"transformers does not know the model type {config.get('model_type')!r}"
    except ImportError:
        reason = "transformers is not installed"
    except Exception as error:  # each model's class has its own ways to refuse
        reason = f"transformers refuses it ({error})"
    warnings.warn(f"the model's shapes are a guess from its config's keys: {reason}", stacklevel=5)
    return config


def _fields_of(config: Any) -> Config:
    fields = config.to_dict()
    aliases = {common: fields[own] for common, own in config.attribute_map.items() if own in fields}
    return (
        fields | aliases | {name: _fields_of(getattr(config, name)) for name in config.sub_configs if fields.get(name)}
    )


def _stacks(config: Config, dtype: str | None) -> Iterator[Config]:
    """The sections that describe layers which decode, the main one first."""
    own = config.get("dtype") or config.get("torch_dtype")
    dtype = str(own) if own else dtype
    sections = {key: value for key, value in config.items() if isinstance(value, Mapping)}
    main = [key for key in _TEXT_SECTIONS if key in sections][:1]
    if not main:
        defaults = _DEFAULTS.get(str(config.get("model_type")), {})
        yield {**defaults, **config, **sections.get("attn_config", {}), "dtype": dtype}
    causal_encoder = ["encoder_config"] if "global_config" in sections else []  # BLT's
    for key in (*main, *causal_encoder, *_FURTHER_STACKS):
        if key in sections:
            yield from _stacks(sections[key], dtype)


def _layer_overrides(config: Config) -> list[Config]:
    """Some models give their global or their windowed layers another shape, or list a size for each layer."""
    spellings = {"global_head_dim": "head_dim", "num_global_key_value_heads": "num_key_value_heads"}
    windowed = {key.removeprefix("swa_"): value for key, value in config.items() if key.startswith("swa_")}
    if config.get("model_type") == "mimo_v2_flash":  # its windowed layers have twice the KV heads
        windowed.setdefault("num_key_value_heads", 2 * _required(config, *_KV_HEADS))
    full = {plain: config[key] for key, plain in spellings.items() if config.get(key) is not None}
    per_layer = config.get("per_layer_config")
    listed = per_layer.values() if isinstance(per_layer, Mapping) else ()
    variants = [{}, windowed, full, *(overrides for overrides in listed if isinstance(overrides, Mapping))]

    given = {key: config.get(f"{key}_per_layer") or config.get(key) for key in (*_HEADS, *_KV_HEADS, *_HEAD_DIM)}
    lists = {key: sizes for key, sizes in given.items() if isinstance(sizes, list)}
    if len({len(sizes) for sizes in lists.values()}) > 1:
        raise ValueError(f"{' and '.join(lists)} list different numbers of layers")
    rows = [dict(zip(lists, sizes, strict=True)) for sizes in zip(*lists.values(), strict=True)] or [{}]
    return [{**row, **variant} for row in rows for variant in variants]


def _layers_of(config: Config) -> list[LayerShape]:
    heads = _required(config, *_HEADS, called="num_attention_heads")
    if latent := _count(config, "kv_lora_rank"):
        # Latent attention runs absorbed in serving engines, and expanded in transformers.
        rotary = _required(config, "qk_rope_head_dim", minimum=0)
        expanded = _required(config, "qk_nope_head_dim") + rotary
        return [
            LayerShape(heads, 1, latent + rotary, latent, values_in_keys=True),
            LayerShape(heads, heads, expanded, _required(config, "v_head_dim")),
        ]

    head_dim = _count(config, *_HEAD_DIM)
    if head_dim is None:
        hidden_size = _required(config, *_HIDDEN_SIZE, called="head_dim or hidden_size")
        if hidden_size % heads:
            raise ValueError(f"head_dim is missing, and hidden_size {hidden_size} is not a multiple of {heads} heads")
        head_dim = hidden_size // heads
    multi_query = config.get("multi_query") and not config.get("new_decoder_architecture")
    grouped = _count(config, "multi_query_group_num") if config.get("multi_query_attention") else None
    kv_heads = 1 if multi_query else grouped or _count(config, *_KV_HEADS) or heads
    value_dim = _count(config, "v_head_dim") or head_dim
    keys_are_values = config.get("model_type") == "deepseek_v4"
    return [LayerShape(heads, kv_heads, head_dim, value_dim, keys_are_values)]


def _feature_sets(config: Config) -> Iterator[tuple[str, ...]]:
    alibi = config.get("alibi") or config.get("position_embedding_type") == "alibi"
    alibi = alibi or config.get("model_type") == "bloom"
    always = ("softcap",) * bool(config.get("attn_logit_softcapping")) + ("alibi",) * bool(alibi)
    yield always
    for key, feature in _OF_SOME_CALLS.items():
        if config.get(key):
            yield (*always, feature)


def _count(config: Config, *keys: str, minimum: int = 1) -> int | None:
    """The value of the first key that has one."""
    for key in keys:
        if (value := config.get(key)) is not None:
            if type(value) not in (int, float) or value % 1 != 0 or value < minimum:
                raise ValueError(f"{key} must be a whole number from {minimum} up, not {value!r}")
            return int(value)
    return None


def _required(config: Config, *keys: str, called: str = "", minimum: int = 1) -> int:
    value = _count(config, *keys, minimum=minimum)
    if value is None:
        raise ValueError(f"{called or keys[0]} is missing")
    return value

"""Small random models with DeepSeek's latent, whose tokens are bytes. Each function returns an engine's settings."""

import torch
import transformers
from safetensors.torch import load_file, save_file

SIZES = {"vocab_size": 128, "hidden_size": 128, "intermediate_size": 128, "max_position_embeddings": 1024}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 4, "initializer_range": 0.1}  # attention is far from uniform
# As in the real model. Without it, stock vLLM on a CPU does not give transformers' tokens.
YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0, "original_max_position_embeddings": 256}
SPARSE = {"index_topk": 24, "index_n_heads": 32}  # with few heads, ReLU would make many scores tie at 0


def latent(folder, kind, layers=2, **changes):
    torch.manual_seed(0)
    sizes = SIZES | {"num_hidden_layers": layers, "first_k_dense_replace": 8, "q_lora_rank": 64}
    config = transformers.AutoConfig.for_model(kind, **sizes, **changes)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    return {"model": str(folder), "skip_tokenizer_init": True, "max_model_len": 512}


def deepseek_v3(folder):
    return latent(folder, "deepseek_v3", rope_parameters=dict(YARN))


def deepseek_v32(folder):
    """Its checkpoint has a further layer for multi-token prediction, a copy of the last."""
    settings = latent(folder, "deepseek_v32", rope_parameters=dict(YARN), num_nextn_predict_layers=1, **SPARSE)
    weights = load_file(folder / "model.safetensors")
    extra = {name.removeprefix("model.layers.1."): value for name, value in weights.items() if ".layers.1." in name}
    extra |= {f"{norm}.weight": torch.ones(128) for norm in ("enorm", "hnorm", "shared_head.norm")}
    extra |= {"eh_proj.weight": torch.eye(128, 256), "shared_head.head.weight": weights["lm_head.weight"]}
    extra |= {"embed_tokens.weight": weights["model.embed_tokens.weight"]}
    weights |= {f"model.layers.2.{name}": value.clone() for name, value in extra.items()}
    save_file(weights, folder / "model.safetensors")
    return settings | {"block_size": 128}


def glm(folder):
    """Its second layer has no indexer, and takes the first one's lists. Its RoPE is plain, as in the real model."""
    indexers = {"index_topk_pattern": "FSF", "indexer_rope_interleave": True}
    return latent(folder, "glm_moe_dsa", layers=3, **indexers, **SPARSE) | {"block_size": 64}


def eagle(folder):
    """An ordinary draft for those."""
    torch.manual_seed(0)
    config = transformers.LlamaConfig(**SIZES, num_hidden_layers=1, architectures=["LlamaForCausalLM"])
    weights = transformers.LlamaModel(config).state_dict() | {"fc.weight": torch.eye(128, 256)}
    del weights["norm.weight"], weights["layers.0.input_layernorm.weight"]
    config.save_pretrained(folder)
    save_file(weights, folder / "model.safetensors")
    return {"speculative_config": {"method": "eagle", "model": str(folder), "num_speculative_tokens": 2}}


@torch.no_grad()
def next_tokens(settings, run, **changes):
    """What transformers would choose at each place where the engine's run chose a token."""
    model = transformers.AutoModelForCausalLM.from_pretrained(settings["model"], attn_implementation="eager", **changes)
    return [
        model(torch.tensor([prompt + answer[:-1]]), use_cache=True).logits[0, -len(answer) :].argmax(-1).tolist()
        for prompt, answer in zip(run["prompts"], run["tokens"], strict=True)
    ]

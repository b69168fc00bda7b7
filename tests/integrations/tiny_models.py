"""Random models small enough to run in milliseconds."""

import pytest
import torch
import transformers
from cache_keyword import using
from transformers import AutoModelForCausalLM, StaticCache

from xqa.integrations.transformers import XQACache

SIZES = {
    "vocab_size": 64,
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "initializer_range": 0.3,  # large enough for attention to decide the tokens
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": None,
}
EXPERTS = {"num_local_experts": 2, "num_experts_per_tok": 1}
LATENT = {"num_key_value_heads": 4, "kv_lora_rank": 16, "q_lora_rank": 8, "qk_rope_head_dim": 16}
SPARSE = LATENT | {"index_topk": 4, "index_n_heads": 24, "index_head_dim": 16, "qk_nope_head_dim": 8, "v_head_dim": 24}
ENCODER_DECODER = {"vocab_size": 64, "d_model": 32, "init_std": 0.3, "pad_token_id": 0} | {
    f"{side}_{name}": 2 for side in ("encoder", "decoder") for name in ("layers", "attention_heads", "ffn_dim")
}
ARCHITECTURES = {
    "llama": {"head_dim": 12},
    "mistral": {"sliding_window": 5},
    "gemma2": {"sliding_window": 5, "attn_logit_softcapping": 2.0, "query_pre_attn_scalar": 9},
    "gpt_oss": {"sliding_window": 5, **EXPERTS},
    "deepseek_v3": LATENT,
    "deepseek_v32": SPARSE,
    "glm_moe_dsa": SPARSE,
    "falcon_h1": {"mamba_d_ssm": 32, "mamba_n_heads": 4, "mamba_d_state": 16, "mamba_chunk_size": 8},
    "llama4_text": {"attention_chunk_size": 4, "no_rope_layers": [1, 0], "intermediate_size_mlp": 32, **EXPERTS},
}
CACHES = {
    "default": lambda config: None,
    "static": lambda config: StaticCache(config, 32),
    "linear": lambda config: XQACache(config, 9),
    "paged": lambda config: XQACache(config, 9, block_size=3),
}
IDS = torch.tensor([[5, 9, 3, 5, 9, 3, 5], [0, 0, 0, 7, 8, 2, 4]])
PADDED = {"input_ids": IDS, "attention_mask": (IDS != 0).long()}

needs_sparse_layers = pytest.mark.skipif(
    not hasattr(transformers.masking_utils, "build_attention_mask_from_topk"),
    reason="this transformers' sparse layers stay on stock attention",
)


def tiny(architecture="llama", attention="eager", **changes):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(architecture, **SIZES | ARCHITECTURES.get(architecture, {}) | changes)
    return AutoModelForCausalLM.from_config(config, attn_implementation=attention).eval()


def generate(model, **options):
    output = model.generate(
        max_new_tokens=8, do_sample=False, return_dict_in_generate=True, output_logits=True, **options
    )
    return output.sequences, torch.stack(output.logits)


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, atol=2e-4, rtol=0)


@torch.no_grad()
def step(model, cache, tokens=1, **options):
    """The logits of `tokens` more tokens after a prefill."""
    model(IDS, **using(cache))
    return model(IDS[:, -tokens:], **using(cache), **options).logits


def served(*architectures):
    sparse = ("deepseek_v32", "glm_moe_dsa")
    return [pytest.param(name, marks=[needs_sparse_layers] * (name in sparse)) for name in architectures]

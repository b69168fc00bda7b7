"""Builds each of transformers' causal architectures tiny, and compares it, switched to xqa, with eager attention.

python scripts/check_architectures.py [PATTERN ...] [--log FILE]

Each model generates from a left-padded batch and from one unpadded prompt, in float32 with random weights. It is
switched twice: from eager attention, and from SDPA if it has that. With --log, an architecture that the file already
holds is not run again. The exit status is 1 if a switched model is wrong or fails where the stock one runs.
"""

import argparse
import dataclasses
import fnmatch
import json
import sys
import warnings
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from xqa.integrations.transformers import disable, enable

IDS = torch.tensor([[5, 9, 3, 5, 9, 3, 5, 8, 7], [0, 0, 0, 7, 8, 6, 4, 3, 9]])
MAX_PARAMETERS = 20_000_000

# Each value goes to those of these settings that a config has.
TINY = {
    name: value
    for value, names in [
        (256, "vocab_size vocab_size_per_layer_input decoder_vocab_size"),
        (64, "hidden_size d_model n_embd emb_dim embedding_size word_embed_proj_dim lru_width mamba_d_ssm"),
        (32, "intermediate_size ffn_dim n_inner decoder_ffn_dim encoder_ffn_dim moe_intermediate_size dff"),
        (32, "shared_expert_intermediate_size shared_intermediate_size intermediate_size_mlp ffn_hidden_size"),
        (32, "expert_ffn_hidden_size dense_intermediate_size moe_shared_expert_intermediate_size"),
        (16, "head_dim global_head_dim swa_head_dim v_head_dim qk_nope_head_dim qk_rope_head_dim index_head_dim"),
        (16, "kv_lora_rank q_lora_rank o_lora_rank hidden_size_per_layer_input linear_key_head_dim"),
        (16, "linear_value_head_dim linear_head_dim mamba_d_state ssm_state_size mamba_chunk_size chunk_size"),
        (8, "rotary_dim mamba_n_heads mamba_num_heads"),
        (5, "sliding_window attention_window_size attention_chunk_size index_topk"),
        (4, "num_attention_heads n_head n_heads num_heads attention_heads decoder_attention_heads"),
        (4, "encoder_attention_heads swa_num_attention_heads linear_num_key_heads linear_num_value_heads"),
        (4, "num_experts num_local_experts n_routed_experts moe_num_experts linear_num_heads"),
        (2, "num_key_value_heads swa_num_key_value_heads num_experts_per_tok moe_topk moe_k o_groups"),
        (1, "n_group topk_group n_groups bos_token_id eos_token_id"),
        (0, "pad_token_id"),
        (0.2, "initializer_range init_std"),  # large enough for attention to decide the logits
        (True, "is_decoder"),
    ]
    for name in names.split()
}
DEPTH = ("num_hidden_layers", "n_layer", "n_layers", "num_layers", "decoder_layers", "encoder_layers", "depth")

# What the sizes above get wrong.
CHANGES: dict[str, dict[str, Any]] = {
    "bamba": {"attn_layer_indices": [1]},
    "dots1": {"n_shared_experts": 1},
    "granitemoehybrid": {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]},
    "kolibri1_1": {"index_num_heads": 2},
    "lfm2_moe": {"num_hidden_layers": 2, "layer_types": ["conv", "full_attention"]},
    "zaya": {"num_experts_per_tok": 1},
}


def settings(kind: Any, layers: int | None, changes: dict[str, Any]) -> dict[str, Any]:
    default = kind()
    known = {field.name for field in dataclasses.fields(kind)} | vars(default).keys()
    sizes = TINY | (dict.fromkeys(DEPTH, layers) if layers else {})
    if "kv_lora_rank" in known:
        sizes |= {"num_key_value_heads": 4, "swa_num_key_value_heads": 4, "index_n_heads": 24}
    chosen = {name: value for name, value in (sizes | changes).items() if name in known}
    for name in kind.sub_configs:
        if (part := getattr(default, name, None)) is not None:
            chosen[name] = {"model_type": part.model_type} | settings(type(part), layers, changes)
    return chosen


def candidates(name: str) -> Iterator[Any]:
    """Configs from the shallowest up: a hybrid model's first attention layer may come late."""
    kind = transformers.CONFIG_MAPPING[name]
    for layers in (2, 6, None):
        yield lambda layers=layers: kind(**settings(kind, layers, CHANGES.get(name, {})))


def build(config: Any) -> Any:
    with torch.device("meta"):
        size = transformers.AutoModelForCausalLM.from_config(config(), attn_implementation="eager").num_parameters()
    if size > MAX_PARAMETERS:
        raise ValueError(f"it still has {size} parameters")
    torch.manual_seed(0)
    return transformers.AutoModelForCausalLM.from_config(config(), attn_implementation="eager").float().eval()


def logits(model: Any) -> torch.Tensor:
    options = {"max_new_tokens": 3, "min_new_tokens": 3, "do_sample": False, "use_cache": True, "pad_token_id": 0}
    options |= {"output_logits": True, "return_dict_in_generate": True}
    outputs = [model.generate(ids, attention_mask=(ids != 0).long(), **options) for ids in (IDS, IDS[:1])]
    return torch.cat([torch.stack(output.logits) for output in outputs], dim=1)


def is_close(actual: torch.Tensor, expected: torch.Tensor) -> bool:
    return torch.allclose(actual, expected, rtol=0, atol=1e-3 * float(expected.nan_to_num(0, 0, 0).abs().max()))


def compare(model: Any, expected: torch.Tensor) -> tuple[str, str]:
    served, causes = [], set()
    for attention in ("eager", "sdpa") if model._supports_sdpa else ("eager",):
        model.set_attn_implementation(attention)
        report = enable(model)
        actual = logits(model)
        disable(model)
        if not is_close(actual, expected) and (attention == "eager" or not is_close(actual, logits(model))):
            return "WRONG", f"from {attention}, by {(actual - expected).abs().max():.2g}"
        served.append(report.served)
        causes |= {verdict.reason for verdict in report.values() if not verdict} | report.passed_on.keys()
    return "served" if all(served) else "left", "; ".join(sorted(causes - {"prefill"}))


def check(name: str) -> tuple[str, str]:
    outcome = None
    for config in candidates(name):
        try:
            model = build(config)
            expected = logits(model)
        except Exception as error:
            outcome = outcome or ("unbuilt", repr(error)[:160])
            continue
        try:
            outcome = compare(model, expected)
        except Exception as error:
            return "FAILED", repr(error)[:160]
        if outcome != ("left", ""):
            break
    assert outcome is not None
    return outcome


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("patterns", nargs="*", default=["*"], metavar="PATTERN", help="model types, such as 'qwen*'")
    parser.add_argument("--log", type=Path, help="a JSON file of results, which is resumed")
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    torch.set_num_threads(1)

    names = sorted({name for each in args.patterns for name in fnmatch.filter(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, each)})
    if not names:
        parser.error("no causal architecture has such a name")
    results = json.loads(args.log.read_text()) if args.log and args.log.exists() else {}
    for name in names:
        if name not in results:
            results[name] = check(name)
            if args.log:
                args.log.write_text(json.dumps(results, indent=1))
        print(f"{name:<32}{results[name][0]:<9}{results[name][1]}", flush=True)
    counts = Counter(results[name][0] for name in names)
    print(f"transformers {transformers.__version__}:", ", ".join(f"{n} {status}" for status, n in counts.most_common()))
    return int(bool(counts["WRONG"] or counts["FAILED"]))


if __name__ == "__main__":
    sys.exit(main())

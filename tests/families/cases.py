"""Tiny models of every native family, each with the features that set it apart.

Settings are in the spellings that every version of transformers takes. Run under an earlier version,
`python -m tests.families.cases` records the config.json that it writes for each.
"""

import json
from pathlib import Path

EARLIER_CONFIGS = Path(__file__).with_name("earlier_configs.jsonl")
WINDOW, TRAINED_CONTEXT = 9, 32

# No width is a multiple of a vector, a panel or a quantisation group.
_SIZES = {
    "vocab_size": 307,
    "hidden_size": 84,
    "intermediate_size": 101,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "max_position_embeddings": 256,
    "rms_norm_eps": 1e-5,
    "pad_token_id": 3,
    "bos_token_id": 0,
    "eos_token_id": 1,
}
_YARN = {"rope_type": "yarn", "factor": 8.0, "original_max_position_embeddings": TRAINED_CONTEXT}
_LONGROPE = {"type": "longrope", "short_factor": [1.0, 1.1, 1.3, 1.7, 2.5], "long_factor": [4.0] * 5}
_SLIDING = {"num_hidden_layers": 4, "sliding_window": WINDOW}
_GRANITE = _SIZES | {"embedding_multiplier": 3, "attention_multiplier": 0.15, "residual_multiplier": 0.6}
_GRANITE4 = _GRANITE | {"layer_types": ["attention"] * 2, "num_local_experts": 0, "shared_intermediate_size": 53}
_GRANITE4 |= {"mamba_n_heads": 4, "tie_word_embeddings": True}
_GEMMA = _SIZES | {"num_hidden_layers": 7, "sliding_window": WINDOW, "head_dim": 38}
_GEMMA3 = _GEMMA | {"query_pre_attn_scalar": 50, "rope_theta": 5e4, "rope_local_base_freq": 300.0}
_GEMMA3 |= {"rope_scaling": {"rope_type": "linear", "factor": 8.0}}
_GEMMA4 = _GEMMA | {"head_dim": 10, "global_head_dim": 24, "final_logit_softcapping": 6.0, "num_hidden_layers": 5}
_GEMMA4 |= {"layer_types": ["sliding_attention", "full_attention", *["sliding_attention"] * 2, "full_attention"]}
_GEMMA4_EDGE = _GEMMA4 | {"num_kv_shared_layers": 2, "use_double_wide_mlp": True}
_GEMMA4_EDGE |= {"hidden_size_per_layer_input": 13, "vocab_size_per_layer_input": 307}
_GEMMA4_LARGE = _GEMMA4 | {"attention_k_eq_v": True, "num_global_key_value_heads": 1}
_MINISTRAL3_ROPE = _YARN | {"rope_theta": 1e4, "llama_4_scaling_beta": 0.3, "mscale": 1.0, "mscale_all_dim": 0.5}
_MINISTRAL3 = _SIZES | {"head_dim": 38, "rope_parameters": _MINISTRAL3_ROPE}
_VISION = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
_IMAGES = _VISION | {"image_size": 28, "patch_size": 14}

_EXPERTS = {"num_experts_per_tok": 2, "intermediate_size": 37}
_QWEN_EXPERTS = {"num_experts": 7, "num_experts_per_tok": 3, "moe_intermediate_size": 37}
_MAMBA = {
    "mamba_n_heads": 4,
    "mamba_d_state": 11,
    "layer_types": ["mamba", "attention", "mamba"],
    "num_hidden_layers": 3,
}
_DELTA = _SIZES | {"linear_num_key_heads": 2, "linear_num_value_heads": 6, "linear_key_head_dim": 11, "head_dim": 24}
_DELTA |= {"linear_value_head_dim": 37, "num_hidden_layers": 3, "full_attention_interval": 2}
_SPARSE_DELTA = _DELTA | _QWEN_EXPERTS | {"shared_expert_intermediate_size": 29}
_LFM2 = _SIZES | {"num_hidden_layers": 3, "layer_types": ["conv", "full_attention", "conv"], "norm_eps": 1e-4}
_QWEN_VISION = {"depth": 1, "hidden_size": 8, "intermediate_size": 8, "num_heads": 2, "out_hidden_size": 84}
_QWEN_VISION |= {"num_position_embeddings": 4, "patch_size": 2}

SPARSE_AND_HYBRID = {
    "granite 3 with experts": ("granitemoe", _GRANITE | _EXPERTS | {"num_local_experts": 5, "logits_scaling": 1.5}),
    "granite 4-h": ("granitemoehybrid", _GRANITE4 | _MAMBA | {"mamba_n_groups": 2, "mamba_proj_bias": True}),
    "granite 4-h with experts": ("granitemoehybrid", _GRANITE4 | _MAMBA | _EXPERTS | {"num_local_experts": 5}),
    "mixtral": ("mixtral", _SIZES | _EXPERTS | {"num_local_experts": 5, "sliding_window": WINDOW}),
    "qwen3 with experts": ("qwen3_moe", _SIZES | _QWEN_EXPERTS | {"norm_topk_prob": True, "head_dim": 38}),
    "qwen3 with some experts": ("qwen3_moe", _SIZES | _QWEN_EXPERTS | {"mlp_only_layers": [0]}),
    "gemma 4 with experts": (
        "gemma4_text",
        _GEMMA4_LARGE
        | {"hidden_size_per_layer_input": 0, "enable_moe_block": True}
        | {"num_experts": 7, "top_k_experts": 3, "moe_intermediate_size": 37},
    ),
    "gpt-oss": (
        "gpt_oss",
        _SIZES | _EXPERTS | {"num_local_experts": 5, "head_dim": 38, "sliding_window": WINDOW, "swiglu_limit": 1.5},
    ),
    "qwen3.5": ("qwen3_5_text", _DELTA),
    "qwen3.5 with images": ("qwen3_5", {"text_config": _DELTA, "vision_config": _QWEN_VISION}),
    "qwen3.5 with experts": ("qwen3_5_moe_text", _SPARSE_DELTA),
    "qwen3.5 with experts and images": ("qwen3_5_moe", {"text_config": _SPARSE_DELTA, "vision_config": _QWEN_VISION}),
    "qwen3-next": ("qwen3_next", _SPARSE_DELTA | {"linear_conv_kernel_dim": 3}),
    "lfm2": ("lfm2", _LFM2 | {"block_multiple_of": 7, "block_ffn_dim_multiplier": 1.3, "conv_bias": True}),
    "lfm2 with experts": ("lfm2_moe", _LFM2 | _QWEN_EXPERTS | {"num_dense_layers": 1, "routed_scaling_factor": 1.5}),
}

CASES = {
    "gpt2": ("gpt2", {"vocab_size": 307, "n_embd": 75, "n_head": 5, "n_inner": 101, "n_layer": 2, "n_positions": 256}),
    "llama": ("llama", _SIZES | {"head_dim": 38, "attention_bias": True, "mlp_bias": True, "rope_scaling": _YARN}),
    "mistral": ("mistral", _SIZES | {"sliding_window": WINDOW}),
    "qwen2": ("qwen2", _SIZES | _SLIDING | {"use_sliding_window": True, "max_window_layers": 2}),
    "qwen3": ("qwen3", _SIZES | {"head_dim": 38, "rope_scaling": _YARN | {"beta_fast": 4.0, "beta_slow": 0.5}}),
    "smollm3": ("smollm3", _SIZES | {"num_hidden_layers": 5, "rope_theta": 5e6}),
    "smollm3 with a window": (
        "smollm3",
        _SIZES | _SLIDING | {"use_sliding_window": True, "no_rope_layer_interval": 2, "attention_bias": True},
    ),
    "granite 3": ("granite", _GRANITE | {"logits_scaling": 1.5, "attention_bias": True, "mlp_bias": True}),
    "granite 4": ("granitemoehybrid", _GRANITE4 | {"position_embedding_type": "rope", "rope_theta": 1e7}),
    "granite 4 without positions": ("granitemoehybrid", _GRANITE4 | {"position_embedding_type": "nope"}),
    "phi-3": ("phi3", _SIZES | {"sliding_window": WINDOW}),
    "phi-4-mini": (
        "phi3",
        _SIZES | {"partial_rotary_factor": 0.75, "rope_scaling": _LONGROPE, "original_max_position_embeddings": 200},
    ),
    "olmo 2": ("olmo2", _SIZES | {"attention_bias": True}),
    "olmo 3": ("olmo3", _SIZES | _SLIDING | {"rope_theta": 5e5, "rope_scaling": _YARN | {"attention_factor": 1.1}}),
    "ministral": ("ministral", _SIZES | _SLIDING | {"head_dim": 38, "layer_types": _GEMMA4["layer_types"][:4]}),
    "ministral 3": ("ministral3", _MINISTRAL3),
    "ministral 3 with images": (
        "mistral3",
        {"text_config": _MINISTRAL3 | {"model_type": "ministral3"}, "vision_config": _IMAGES | {"head_dim": 4}},
    ),
    "mistral small 3 with images": (
        "mistral3",
        {"text_config": _SIZES | {"sliding_window": None}, "vision_config": _IMAGES, "tie_word_embeddings": False},
    ),
    "gemma 3": ("gemma3_text", _GEMMA3 | {"final_logit_softcapping": 6.0, "attention_bias": True}),
    "gemma 3 with images": (
        "gemma3",
        {"text_config": _GEMMA3 | {"tie_word_embeddings": True}, "vision_config": _IMAGES, "mm_tokens_per_image": 1},
    ),
    "gemma 4 edge": ("gemma4_text", _GEMMA4_EDGE),
    "gemma 4 large": ("gemma4_text", _GEMMA4_LARGE | {"hidden_size_per_layer_input": 0, "attention_bias": True}),
    "gemma 4 with images": (
        "gemma4",
        {"text_config": _GEMMA4_EDGE, "vision_config": _VISION | {"num_key_value_heads": 2, "head_dim": 4}},
    ),
    "gemma 4 unified": ("gemma4_unified", {"text_config": _GEMMA4_LARGE}),
    **SPARSE_AND_HYBRID,
}


def earlier_configs():
    """(case, version of transformers, config.json)"""
    return [tuple(json.loads(line)) for line in EARLIER_CONFIGS.read_text().splitlines()]


def _record():
    import transformers

    recorded = earlier_configs() if EARLIER_CONFIGS.exists() else []
    for name, (family, settings) in CASES.items():
        families = family, settings.get("text_config", {}).get("model_type", family)
        if all(f in transformers.CONFIG_MAPPING for f in families) and all(name != case for case, *_ in recorded):
            config = transformers.AutoConfig.for_model(family, **json.loads(json.dumps(settings)))
            recorded.append((name, transformers.__version__, json.loads(config.to_json_string())))
    EARLIER_CONFIGS.write_text("".join(json.dumps(entry) + "\n" for entry in recorded))


if __name__ == "__main__":
    _record()

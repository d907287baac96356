"""The tiny checkpoints that go through llama.cpp's converter, and what it leaves out of them."""

import json

from tests.families.cases import CASES as FAMILY_CASES
from tests.native.models import edit_config
from tests.support.checkpoints import write_checkpoint

_LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
_LLAMA3 |= {"original_max_position_embeddings": 32, "rope_theta": 5e5}
_WIDE = {"hidden_size": 256, "intermediate_size": 256, "num_attention_heads": 4}

# Gemma's converter cuts the embeddings to the tokenizer's entries and added tokens, which are 304 together.
CASES = json.loads(json.dumps(FAMILY_CASES).replace("307", "304"))
# The converter does not know Ministral, dense layers among Qwen3's sparse ones, or biases in LFM2's convolutions.
del CASES["ministral"], CASES["qwen3 with some experts"], CASES["lfm2"][1]["conv_bias"]
CASES["lfm2 with experts"][1]["norm_eps"] = 1e-5  # it would take rms_norm_eps, which published configs do not have
CASES |= {
    "llama 3": ("llama", {"rope_scaling": _LLAMA3, "tie_word_embeddings": True}),
    "linear rope": ("llama", {"rope_scaling": {"rope_type": "linear", "factor": 4.0}}),
    "fused llama": ("llama", {"head_dim": 24, "attention_bias": True}),
    "fused qwen2": ("qwen2", {"vocab_size": 304}),
    "fused qwen3": ("qwen3", {}),
    "fused qwen3.5": CASES["qwen3.5"],
    "granite 4 with experts": (
        "granitemoehybrid",
        CASES["granite 4"][1] | {"num_local_experts": 5, "num_experts_per_tok": 2},
    ),
}
# Every expert is used, or the kernels' rounding of their inputs would now and then choose another.
_WIDE_EXPERTS = {"num_experts": 3, "num_experts_per_tok": 3, "moe_intermediate_size": 256}
_WIDE_DELTA = {"linear_num_value_heads": 4, "linear_key_head_dim": 128, "linear_value_head_dim": 128, "head_dim": 64}
WIDE_CASES = {
    "wide llama": ("llama", _WIDE),
    "wide fused llama": ("llama", _WIDE),
    "wide phi-3": ("phi3", _WIDE),
    "wide gpt2": ("gpt2", {"n_embd": 256, "n_inner": 256}),
    "wide gemma 4": ("gemma4_text", CASES["gemma 4 edge"][1] | _WIDE | {"hidden_size_per_layer_input": 32}),
    "wide qwen3.5 with experts": (
        "qwen3_5_moe_text",
        CASES["qwen3.5 with experts"][1] | _WIDE | _WIDE_EXPERTS | _WIDE_DELTA | {"num_hidden_layers": 2},
    ),
    "wide gpt-oss": ("gpt_oss", CASES["gpt-oss"][1] | _WIDE | {"num_local_experts": 2, "swiglu_limit": 7.0}),
}
"""Their rows are whole blocks of every type."""
CASES |= WIDE_CASES

_NO_WINDOW = {"sliding_window": None, "use_sliding_window": False, "layer_types": ["full_attention"] * 4}
_DROPPED = {
    "mistral": {"sliding_window": None},
    "mixtral": {"sliding_window": None},
    "gpt-oss": {"swiglu_limit": 7.0},
    "lfm2 with experts": {"routed_scaling_factor": 1.0},
    "qwen2": _NO_WINDOW,
    "smollm3 with a window": _NO_WINDOW,
    "granite 4 without positions": {"position_embedding_type": "rope"},
    "gemma 3": {"query_pre_attn_scalar": 38},
    "gemma 3 with images": {"query_pre_attn_scalar": 38},
}


def write_case(folder, case):
    """The converter reads some settings as the published checkpoints spell them, which transformers no longer does."""
    family, settings = CASES[case]
    published = {"n_ctx": 256} if family == "gpt2" else {}
    if family == "granitemoehybrid":
        published = {key: settings.get(key, 0) for key in ("layer_types", "num_experts_per_tok")}
    return edit_config(write_checkpoint(folder, family, **settings), **published)


def converter_options(case):
    no_drafting_layer = ["--no-mtp"] if CASES[case][0].startswith(("qwen3_5", "qwen3_next")) else []
    return ["--outtype", "f32", *no_drafting_layer, *(["--fuse-qkv"] if "fused" in case else [])]


def drop_settings(folder, case):
    """Take out of a checkpoint's config what the converter does not record, so that both are the same model."""
    changes, text = _DROPPED.get(case, {}), json.loads((folder / "config.json").read_text()).get("text_config")
    return edit_config(folder, **({"text_config": text | changes} if text else changes))

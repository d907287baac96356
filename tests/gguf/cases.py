"""The tiny checkpoints that go through llama.cpp's converter, and what it leaves out of them."""

import json

from tests.families.cases import CASES as FAMILY_CASES
from tests.families.cases import SPARSE_AND_HYBRID
from tests.native.models import edit_config
from tests.support.checkpoints import write_checkpoint

_LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
_LLAMA3 |= {"original_max_position_embeddings": 32, "rope_theta": 5e5}
_WIDE = {"hidden_size": 256, "intermediate_size": 256, "num_attention_heads": 4}

# Gemma's converter cuts the embeddings to the tokenizer's entries and added tokens, which are 304 together.
CASES = json.loads(json.dumps(FAMILY_CASES).replace("307", "304"))
CASES = {case: value for case, value in CASES.items() if case not in SPARSE_AND_HYBRID}
del CASES["ministral"]  # the converter does not know it
CASES |= {
    "llama 3": ("llama", {"rope_scaling": _LLAMA3, "tie_word_embeddings": True}),
    "linear rope": ("llama", {"rope_scaling": {"rope_type": "linear", "factor": 4.0}}),
    "fused llama": ("llama", {"head_dim": 24, "attention_bias": True}),
    "fused qwen2": ("qwen2", {"vocab_size": 304}),
    "fused qwen3": ("qwen3", {}),
}
WIDE_CASES = {
    "wide llama": ("llama", _WIDE),
    "wide fused llama": ("llama", _WIDE),
    "wide phi-3": ("phi3", _WIDE),
    "wide gpt2": ("gpt2", {"n_embd": 256, "n_inner": 256}),
    "wide gemma 4": ("gemma4_text", CASES["gemma 4 edge"][1] | _WIDE | {"hidden_size_per_layer_input": 32}),
}
"""Their rows are whole blocks of every type."""
CASES |= WIDE_CASES

_NO_WINDOW = {"sliding_window": None, "use_sliding_window": False, "layer_types": ["full_attention"] * 4}
_DROPPED = {
    "mistral": {"sliding_window": None},
    "qwen2": _NO_WINDOW,
    "smollm3 with a window": _NO_WINDOW,
    "granite 4 without positions": {"position_embedding_type": "rope"},
    "gemma 3": {"query_pre_attn_scalar": 38},
    "gemma 3 with images": {"query_pre_attn_scalar": 38},
}
_AS_PUBLISHED = {
    "gpt2": {"n_ctx": 256},
    "granitemoehybrid": {"layer_types": ["attention"] * 2, "num_experts_per_tok": 0},
}
"""The converter reads these as the published checkpoints spell them, which transformers no longer does."""


def write_case(folder, case):
    family, settings = CASES[case]
    return edit_config(write_checkpoint(folder, family, **settings), **_AS_PUBLISHED.get(family, {}))


def converter_options(case):
    return ["--outtype", "f32", *(["--fuse-qkv"] if "fused" in case else [])]


def drop_settings(folder, case):
    """Take out of a checkpoint's config what the converter does not record, so that both are the same model."""
    changes, text = _DROPPED.get(case, {}), json.loads((folder / "config.json").read_text()).get("text_config")
    return edit_config(folder, **({"text_config": text | changes} if text else changes))

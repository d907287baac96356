"""Logits against transformers in float32, on every instruction set."""

import json

import numpy as np
import pytest
import torch
from transformers import AutoTokenizer

from foredraft.backends import reference
from foredraft.backends.cpu._kernels import instruction_sets
from foredraft.checkpoint import open_checkpoint
from tests.native.models import (
    ODD,
    ODD_GPT2,
    edit_config,
    load,
    mean_kl,
    read_tensors,
    score,
    write_tensors,
)
from tests.native.oracle import TOKENS, assert_close, oracle_logits
from tests.support.checkpoints import FAMILIES, write_checkpoint, write_safetensors

LLAMA3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 64}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
ROPES = {
    "old theta": {"rope_theta": 500},
    "old linear": {"rope_theta": 500.0, "rope_scaling": {"type": "linear", "factor": 3.0}},
    "old llama3": {"rope_theta": 500.0, "rope_scaling": {"rope_type": "llama3", **LLAMA3}},
    "empty scaling": {"rope_scaling": {}, "rope_parameters": {"rope_theta": 50.0}},
    "two trained lengths": {"rope_scaling": {"rope_type": "llama3", **LLAMA3}, "original_max_position_embeddings": 16},
    "llama3 with no trained length": {"rope_scaling": {"rope_type": "llama3", **dict(list(LLAMA3.items())[:3])}},
    "yarn": {"rope_scaling": YARN},
    "yarn untruncated": {"rope_parameters": YARN | {"truncate": False, "beta_fast": 8.0}},
    "yarn with an implied factor": {"rope_parameters": YARN | {"factor": None}},
    "yarn with no trained length": {"rope_scaling": {"type": "yarn", "factor": 2.0}},
    "ignored partial factor": {"partial_rotary_factor": 0.5},
    "proportional": {"rope_parameters": {"rope_type": "proportional", "partial_rotary_factor": 0.4, "factor": 2.0}},
}
WINDOW = {"use_sliding_window": True, "sliding_window": 9, "num_hidden_layers": 3}
LAYER_TYPES = ["sliding_attention", "full_attention", "sliding_attention"]
VARIANTS = {
    "multi-query": ("llama", {"num_key_value_heads": 1}),
    "multi-head": ("llama", {"num_key_value_heads": None}),
    "many heads to one": ("llama", {"hidden_size": 58, "num_attention_heads": 29, "num_key_value_heads": 1}),
    "implied odd head": ("qwen2", {"hidden_size": 66, "num_attention_heads": 3, "num_key_value_heads": 3}),
    "attention bias": ("llama", {"attention_bias": True}),
    "mlp bias": ("llama", {"mlp_bias": True}),
    "qwen3 bias": ("qwen3", {"attention_bias": True}),
    "epsilon": ("qwen3", {"rms_norm_eps": 0.1}),
    "tied": ("llama", {"tie_word_embeddings": True}),
    "sharded": ("llama", {"shards": 3}),
    "new theta": ("qwen3", {"rope_parameters": {"rope_type": "default", "rope_theta": 500.0}}),
    "new linear": ("llama", {"rope_parameters": {"rope_type": "linear", "factor": 3.0, "rope_theta": 500.0}}),
    "new llama3": ("llama", {"rope_parameters": {"rope_type": "llama3", "rope_theta": 500.0, **LLAMA3}}),
    **{f"window of {size}": ("mistral", {"sliding_window": size}) for size in (1, 9, 32, 33, 1000)},
    "mistral layer types": ("mistral", WINDOW | {"layer_types": LAYER_TYPES, "head_dim": 16}),
    **{
        f"{family} {name}": (family, WINDOW | options)
        for family in ("qwen2", "qwen3")
        for name, options in {
            "window from layer 0": {"max_window_layers": 0},
            "window from layer 2": {"max_window_layers": 2},
            "window switched off": {"max_window_layers": 0, "use_sliding_window": False},
            "layer types": {"layer_types": LAYER_TYPES},
        }.items()
    },
    **{
        name: ("llama", {"hidden_act": name})
        for name in ("swish", "gelu", "gelu_new", "gelu_fast", "gelu_pytorch_tanh", "relu")
    },
    "gpt2 gelu": ("gpt2", {"activation_function": "gelu"}),
    "gpt2 epsilon": ("gpt2", {"layer_norm_epsilon": 0.1}),
    "gpt2 untied": ("gpt2", {"tie_word_embeddings": False}),
    "gpt2 unscaled": ("gpt2", {"scale_attn_weights": False, "n_head": 16}),
    "gpt2 scaled by layer": ("gpt2", {"scale_attn_by_inverse_layer_idx": True, "n_layer": 3}),
    "gpt2 upcast": ("gpt2", {"reorder_and_upcast_attn": True}),
    "gpt2 full context": ("gpt2", {"n_positions": len(TOKENS)}),
}


def assert_matches(folder):
    expected = oracle_logits(folder, TOKENS)
    np.testing.assert_allclose(score(reference.load(open_checkpoint(folder)), TOKENS), expected, atol=2e-4)
    for name in instruction_sets():
        assert_close(score(load(folder, instruction_set=name), TOKENS), expected)


@pytest.mark.parametrize("dtype", ["f32", "bf16", "f16"])
@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_at_odd_sizes(tmp_path, family, dtype):
    sizes = ODD_GPT2 if family == "gpt2" else ODD
    assert_matches(write_checkpoint(tmp_path, family, dtype=dtype, **sizes))


@pytest.mark.parametrize(("family", "options"), VARIANTS.values(), ids=VARIANTS)
def test_config_variants(tmp_path, family, options):
    assert_matches(write_checkpoint(tmp_path, family, **options))


@pytest.mark.parametrize("settings", ROPES.values(), ids=ROPES)
def test_rope_settings(tmp_path, settings):
    assert_matches(edit_config(write_checkpoint(tmp_path), **{"rope_parameters": None} | settings))


def test_a_scaled_rope_turns_part_of_each_head_as_it_does_in_phi(tmp_path):
    """transformers' Llama fails on this config, so the oracle is its Phi-3, with the same weights and frequencies."""
    partial = {"partial_rotary_factor": 0.5, "rope_theta": 100.0}
    llama = write_checkpoint(tmp_path / "llama", rope_parameters=partial | {"rope_type": "linear", "factor": 3.0})
    tables = {"short_factor": [3.0] * 4, "long_factor": [3.0] * 4, "attention_factor": 1.0}
    phi = write_checkpoint(tmp_path / "phi", "phi3", rope_parameters=partial | {"rope_type": "longrope"} | tables)
    tensors = read_tensors(llama)
    for layer in "model.layers.0", "model.layers.1":
        for fused, parts in {"self_attn.qkv": "qkv", "mlp.gate_up": ("gate", "up")}.items():
            names = [f"{layer}.{fused.partition('.')[0]}.{part}_proj.weight" for part in parts]
            tensors[f"{layer}.{fused}_proj.weight"] = np.concatenate([tensors.pop(name) for name in names])
    write_tensors(phi, tensors)
    assert_close(score(load(llama), TOKENS), oracle_logits(phi, TOKENS))


@pytest.mark.parametrize("family", FAMILIES)
def test_absent_keys_take_the_defaults_of_transformers(tmp_path, family):
    write_checkpoint(tmp_path, family, **({"head_dim": 128} if family == "qwen3" else {}))
    optional = ["rope_parameters", "rms_norm_eps", "hidden_act", "tie_word_embeddings", "head_dim", "sliding_window"]
    assert_matches(edit_config(tmp_path, drop=[*optional, "layer_norm_epsilon", "activation_function", "dtype"]))


@pytest.mark.parametrize("family", ["qwen2", "gpt2"])
def test_mixed_dtypes(tmp_path, family):
    tensors = read_tensors(write_checkpoint(tmp_path, family))
    (tmp_path / "model.safetensors").unlink()
    weight_map = {}
    for shard, dtype in enumerate(["bf16", "f16", "f32"]):  # neighbours, which are packed together, then differ
        names = list(tensors)[shard::3]
        write_safetensors(tmp_path / f"{dtype}.safetensors", {name: tensors[name] for name in names}, dtype)
        weight_map |= dict.fromkeys(names, f"{dtype}.safetensors")
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": weight_map}))
    assert_matches(tmp_path)


@pytest.mark.parametrize("stored", ["equal tables", "different tables", "the head alone"])
def test_tied_checkpoint_that_stores_a_head(tmp_path, stored):
    tensors = read_tensors(write_checkpoint(tmp_path, tie_word_embeddings=True))
    tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"].copy()
    if stored == "different tables":
        tensors["lm_head.weight"][-1] *= -1
    if stored == "the head alone":
        del tensors["model.embed_tokens.weight"]
    write_tensors(tmp_path, tensors)
    assert_matches(tmp_path)


def test_gpt2_with_unprefixed_names_and_mask_buffers(tmp_path):
    tensors = read_tensors(write_checkpoint(tmp_path, "gpt2"))
    tensors = {name.removeprefix("transformer."): tensor for name, tensor in tensors.items()}
    write_tensors(tmp_path, tensors | {"h.0.attn.bias": np.tri(256)[None, None], "h.0.attn.masked_bias": -1e4})
    assert_matches(tmp_path)


def test_stored_rope_frequencies_are_ignored(tmp_path):
    tensors = read_tensors(write_checkpoint(tmp_path))
    write_tensors(tmp_path, tensors | {"model.layers.0.self_attn.rotary_emb.inv_freq": np.ones(8)})
    assert_matches(tmp_path)


TEXT = (
    "The ferry left at dawn, and by noon the island was a grey line on the water. Nobody aboard had slept.\n\n"
    "def mean(values):\n    return sum(values) / len(values)\n\nThe mean of 3, 5 and 10 is 6, and their median is"
)


@pytest.mark.hub
@pytest.mark.parametrize(
    ("name", "int8_kl", "int4_kl"),
    [
        ("HuggingFaceTB/SmolLM2-135M-Instruct", 0.01, 0.35),
        ("ibm-granite/granite-4.0-350m", 0.02, 0.6),
        ("openai-community/gpt2", 0.08, 0.2),
    ],
)
def test_real_models(name, int8_kl, int4_kl):
    tokens = AutoTokenizer.from_pretrained(name)(TEXT).input_ids
    expected = oracle_logits(name, tokens)
    floats = score(load(name, float32=True), tokens)
    int8, int4 = (score(load(name, weights), tokens) for weights in ("int8", "int4"))
    np.testing.assert_allclose(floats, expected, rtol=0, atol=0.01)
    assert mean_kl(expected, floats) < 1e-6 < mean_kl(expected, int8) < int8_kl
    assert mean_kl(expected, int8) < mean_kl(expected, int4) < int4_kl


@pytest.mark.hub
def test_a_real_model_by_default_is_far_nearer_float32_than_bf16_is():
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    tokens = AutoTokenizer.from_pretrained(name)(TEXT).input_ids
    expected, bf16 = oracle_logits(name, tokens), oracle_logits(name, tokens, torch.bfloat16)
    ours = score(load(name), tokens)  # in fixed point on x86, which rounds differently on each instruction set
    assert np.abs(ours - expected).max() < np.abs(bf16 - expected).max() / 25
    assert mean_kl(expected, ours) < mean_kl(expected, bf16) / 1000

"""Configs as people write them. What transformers loads gives its logits, or is left to that backend by name."""

import copy
import json
import random
import shutil

import numpy as np
import pytest
import transformers

from foredraft import ModelError
from foredraft.backends import reference
from foredraft.checkpoint import Config, open_checkpoint
from foredraft.models import Unsupported, graph_for
from foredraft.models.families import FAMILIES
from tests.families.cases import CASES, SPARSE_AND_HYBRID, earlier_configs
from tests.families.test_families import saved  # noqa: F401
from tests.native.models import score
from tests.native.oracle import TOKENS, oracle_logits

# ruff: noqa: F811
pytestmark = pytest.mark.filterwarnings("ignore:`rope_scaling` is deprecated")

EDITS_PER_CASE = 5
FULL, SLIDING, ORIGINAL = "full_attention", "sliding_attention", "original_max_position_embeddings"
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
YARN = {"rope_type": "yarn", "factor": 4.0, "rope_theta": 70.0, ORIGINAL: 48}
ROPES = [
    *[{"rope_theta": 50.0}, {"rope_type": "default"}, {"type": "linear", "factor": 3.0}, LLAMA3, YARN],
    *[LLAMA3 | {ORIGINAL: 24}, YARN | {"truncate": False}, {"rope_type": "proportional", "rope_theta": 80.0}],
    {"rope_type": "default", "rope_theta": 90.0, ORIGINAL: 20, "llama_4_scaling_beta": 0.2},
]
ROPES += [{FULL: rope, SLIDING: {"rope_type": "default", "rope_theta": 30.0}} for rope in ROPES[3:8]]
VALUES = {
    "rope_scaling": ROPES,
    "rope_parameters": ROPES,
    "rope_theta": [50, 700.0],
    "rope_local_base_freq": [40.0],
    ORIGINAL: [16, 100],
    "partial_rotary_factor": [0.5, 1.5],
    "max_position_embeddings": [128, 1 << 25],
    "sliding_window": [5],
    "sliding_window_pattern": [2],
    "use_sliding_window": [False, True],
    "max_window_layers": [0, 1],
    "layer_types": [lambda n: ([SLIDING, FULL] * n)[:n], lambda n: [FULL] * n, lambda n: ["attention"] * n],
    "no_rope_layers": [lambda n: ([0, 1] * n)[:n]],
    "no_rope_layer_interval": [1, 3],
    "per_layer_config": [{"0": {}}, {"1": {"sliding_window": 3}}, {"0": {"rms_norm_eps": 0.5}}],
    "num_attention_heads": [3],
    "rms_norm_eps": [0.0, 0.1],
    "hidden_act": ["gelu", "relu2"],
    "hidden_activation": ["silu"],
    "attention_bias": [False],
    "tie_word_embeddings": [False, True],
    "final_logit_softcapping": [3.0],
    "attn_logit_softcapping": [0.5],
    "query_pre_attn_scalar": [9],
    "attention_multiplier": [0.0, 0.3],
    "logits_scaling": [2],
    "position_embedding_type": ["rope", "alibi"],
    "architectures": [["OwnNetwork"]],
}
"""What a key may be set to, in any family, besides null and {}. A function takes the number of layers."""
SPARSE_AND_HYBRID_VALUES = {
    "num_experts": [5, 7],
    "num_local_experts": [5, 7],
    "num_experts_per_tok": [1, 4],
    "top_k_experts": [1, 4],
    "norm_topk_prob": [False, True],
    "routed_scaling_factor": [0.5, 2],
    "router_jitter_noise": [0.3],
    "output_router_logits": [True],
    "swiglu_alpha": [1.0],
    "swiglu_limit": [0.5],
    "full_attention_interval": [1, 2],
    "full_attn_idxs": [[1], [0]],
    "attn_output_gate": [False],
    "norm_eps": [0.1],
    "tie_embedding": [False, True],
    "time_step_limit": [[0.0, 0.5]],
    "mamba_chunk_size": [7],
    "residual_multiplier": [0.4],
    "hidden_act": ["gelu", "relu"],
}


def is_a_size(key):
    """Without one of these, transformers would build a model of billions of weights."""
    return "size" in key or key in ("n_embd", "text_config", "vision_config", "audio_config")


def edited(config, rng, values):
    """The config with one key set, dropped, emptied or moved: at the top level, under text_config, or in a rope."""
    config = copy.deepcopy(config)
    text = config.get("text_config", config)
    section = rng.choice([config, text, text])
    ropes = [rope for key in ("rope_parameters", "rope_scaling") if isinstance(rope := text.get(key), dict) and rope]
    if rng.random() < 0.6:
        key = rng.choice([*values, *["rope_scaling", "rope_parameters"] * 4])
        value = rng.choice([*values[key] * 3, None, {}])
        section[key] = value(text.get("num_hidden_layers") or 2) if callable(value) else copy.deepcopy(value)
    elif ropes and rng.random() < 0.4:
        rope = rng.choice(ropes)
        rope = rope[FULL] if rope.get(FULL) else rope
        key = rng.choice(sorted(rope))
        rng.choice([text, {}])[key] = rope.pop(key)
    else:
        key = rng.choice([key for key in sorted(section) if not is_a_size(key) and key != "model_type"])
        value = section.pop(key)
        rng.choice([{}, {}, config])[key] = value if section is not config else None
    return config


def judge(folder, config):
    """Who ran this config: "neither", if transformers does not, or else "transformers" or "both", which then agree."""
    (folder / "config.json").write_text(json.dumps(config))
    try:
        expected = oracle_logits(folder, TOKENS)
    except Exception:  # transformers raises whatever its models' code happens to
        return "neither"
    try:
        model = reference.load(open_checkpoint(folder))
    except Unsupported:
        return "transformers"
    length = min(len(TOKENS), model.max_context)
    if length < len(TOKENS):  # LongRoPE, whose longer texts have other frequencies from the start
        expected = oracle_logits(folder, TOKENS[:length])
    np.testing.assert_allclose(score(model, TOKENS[:length]), expected, atol=5e-4, err_msg=json.dumps(config))
    return "both"


@pytest.mark.parametrize("case", CASES)
def test_a_walk_of_random_edits(saved, tmp_path, case):
    shutil.copytree(saved(case), tmp_path, dirs_exist_ok=True)
    rng, current = random.Random(case), json.loads((tmp_path / "config.json").read_text())
    config = rng.choice([current, *(earlier for name, _, earlier in earlier_configs() if name == case)])
    compared, values = 0, VALUES | SPARSE_AND_HYBRID_VALUES if case in SPARSE_AND_HYBRID else VALUES
    for _ in range(10 * EDITS_PER_CASE):
        if (candidate := edited(config, rng, values)) != config and judge(tmp_path, candidate) == "both":
            config, compared = candidate, compared + 1
        if compared == EDITS_PER_CASE:
            break
    assert compared == EDITS_PER_CASE


@pytest.mark.parametrize(
    ("case", "changes", "ran"),
    [
        ("gpt2", {"num_attention_heads": 3}, "both"),
        ("llama", {"architectures": ["OwnNetwork"], "partial_rotary_factor": 1.5, "rope_parameters": {}}, "both"),
        ("llama", {"per_layer_config": {"0": {"rms_norm_eps": 1e-5}}}, "transformers"),
        ("llama", {"rms_norm_eps": 0.0}, "transformers"),
        ("llama", {"max_position_embeddings": 1 << 25}, "transformers"),
        ("mistral small 3 with images", {"layer_types": [FULL] * 2, "sliding_window": 5}, "both"),
        ("mistral small 3 with images", {"model_type": "granite", "logits_scaling": 2.0}, "transformers"),
        ("ministral 3", {"rope_parameters": ROPES[8], ORIGINAL: 50}, "both"),
        ("gemma 3", {"rope_parameters": None, "rope_scaling": {"type": "linear", "factor": 3.0}}, "both"),
        ("olmo 3", {"rope_scaling": YARN | {"truncate": False}}, "both"),
        ("olmo 3", {"rope_parameters": YARN}, "transformers"),
        ("olmo 3", {"rope_parameters": {"rope_type": "default", "rope_theta": 70.0}}, "transformers"),
        ("olmo 3", {"rope_parameters": YARN | {FULL: YARN}}, "both"),
        ("granite 4", {"intermediate_size": 0}, "both"),
        ("qwen2", {"sliding_window": 0, "use_sliding_window": False, "layer_types": None}, "both"),
        ("gemma 4 edge", {"rope_scaling": ROPES[-1], "partial_rotary_factor": 0.5}, "both"),
    ],
)
def test_keys_that_transformers_reads_in_an_unexpected_way(saved, tmp_path, case, changes, ran):
    config = json.loads((shutil.copytree(saved(case), tmp_path, dirs_exist_ok=True) / "config.json").read_text())
    config.get("text_config", config).update(changes)
    assert judge(tmp_path, config) == ran


@pytest.mark.parametrize("case", ["phi-3", "mistral"])
def test_a_window_of_zero_is_refused_since_transformers_then_attends_to_later_tokens(saved, tmp_path, case):
    config = json.loads((shutil.copytree(saved(case), tmp_path, dirs_exist_ok=True) / "config.json").read_text())
    with pytest.raises(ModelError, match=r"sliding_window .* is 0; .* null for no window") as caught:
        judge(tmp_path, config | {"sliding_window": 0})
    assert not isinstance(caught.value, Unsupported)
    assert not np.allclose(oracle_logits(tmp_path, [5, 6])[0], oracle_logits(tmp_path, [5, 7])[0], atol=0.01)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_bare_config_has_the_defaults_of_transformers(family):
    settings = {"layer_types": [FULL] * 32, "num_local_experts": 0} if family == "granitemoehybrid" else {}
    filled = json.loads(transformers.AutoConfig.for_model(family, **settings).to_json_string())
    assert graph_for(Config({"model_type": family} | settings, "bare")) == graph_for(Config(filled, "filled"))

"""What cannot run is refused with one line that says why."""

import numpy as np
import pytest

from foredraft import machine
from foredraft.backends.cpu import CpuBackend
from foredraft.backends.cpu._kernels import instruction_sets
from foredraft.checkpoint import open_checkpoint
from foredraft.checkpoint.pretrained import FolderCheckpoint
from foredraft.errors import ModelError, RequestError
from tests.native.models import edit_config, load, read_tensors, score, write_tensors
from tests.support.checkpoints import write_checkpoint

LLAMA3 = {"rope_type": "llama3", "factor": 8, "original_max_position_embeddings": 64, "low_freq_factor": 4}
UP = "model.layers.1.mlp.up_proj.weight"


def refusal(folder, weights="original"):
    with pytest.raises(ModelError) as caught:
        load(folder, weights)
    message = str(caught.value)
    assert message.startswith(str(folder))
    assert "\n" not in message
    return message.removeprefix(str(folder))


def forbid_weights(monkeypatch):
    monkeypatch.setattr(FolderCheckpoint, "weights", lambda self: pytest.fail("the weights were fetched"))


@pytest.mark.parametrize(
    ("family", "changes", "cause"),
    [
        ("llama", {"model_type": "mamba"}, "'mamba' architecture is not supported"),
        ("llama", {"architectures": ["LlamaForSequenceClassification"]}, "LlamaForSequenceClassification"),
        ("llama", {"hidden_act": "relu2"}, "'relu2' activation is not supported"),
        ("gpt2", {"activation_function": "quick_gelu"}, "'quick_gelu' activation is not supported"),
        ("gpt2", {"add_cross_attention": True}, "cross-attention is not supported"),
        ("qwen2", {"rope_scaling": {"type": "yarn", "factor": "4"}}, "rope_scaling.factor"),
        ("llama", {"rope_scaling": {"rope_type": "dynamic", "factor": 2}}, "'dynamic' rope"),
        ("llama", {"rope_parameters": {"rope_type": "longrope"}}, "short_factor"),
        ("qwen3", {"rope_parameters": {"full_attention": {"rope_theta": 5}}}, "separate rope"),
        ("phi3", {"rope_parameters": {"partial_rotary_factor": 1.5}}, "at most 1"),
        ("phi3", {"rope_parameters": {"partial_rotary_factor": 0.2}}, "rotating 3 dimensions"),
        ("llama", {"head_dim": 15}, "rotating 15 dimensions"),
        ("llama", {"model_type": "granitemoehybrid", "layer_types": ["mamba"] * 2}, "no attention layer"),
        ("llama", {"model_type": "lfm2", "layer_types": ["conv", "sliding_attention"]}, "this layer_types"),
        ("llama", {"model_type": "gemma4_text", "rope_parameters": None, "num_kv_shared_layers": 1}, "shared_layers"),
        ("llama", {"model_type": "gemma3_text", "use_bidirectional_attention": True}, "causal attention"),
        ("llama", {"model_type": "gemma3_text"}, "rope_parameters"),
        ("smollm3", {"no_rope_layers": [1]}, "each of the 2 layers"),
        ("llama", {"rope_scaling": {"type": "linear"}}, "rope_scaling.factor"),
        ("llama", {"rope_scaling": LLAMA3 | {"high_freq_factor": 1}}, "high_freq_factor"),
        ("llama", {"rope_theta": 0, "rope_parameters": None}, "rope_theta"),
        ("llama", {"rope_parameters": {"rope_theta": 0}}, "rope_theta"),
        ("llama", {"rms_norm_eps": -1}, "rms_norm_eps"),
        ("llama", {"num_key_value_heads": 3}, "divisor of the 4 attention heads"),
        ("gpt2", {"n_head": 5}, "divisor of the width"),
        ("mistral", {"sliding_window": 0}, "sliding_window"),
        ("qwen3", {"layer_types": ["full_attention"]}, "each of the 2 layers"),
        ("qwen3", {"layer_types": ["full_attention", "linear_attention"]}, "layer_types"),
        ("mistral", {"layer_types": 2}, "layer_types"),
    ],
)
def test_unsupported_configs_are_refused_before_the_weights(tmp_path, monkeypatch, family, changes, cause):
    forbid_weights(monkeypatch)
    assert cause in refusal(edit_config(write_checkpoint(tmp_path, family), **changes))


SIZES = {
    "llama": "vocab_size hidden_size intermediate_size num_hidden_layers num_attention_heads num_key_value_heads "
    "head_dim max_position_embeddings",
    "gpt2": "vocab_size n_embd n_inner n_layer n_head n_positions",
}


@pytest.mark.parametrize(("family", "key"), [(family, key) for family, keys in SIZES.items() for key in keys.split()])
def test_absurd_sizes_are_refused_before_the_weights(tmp_path, monkeypatch, family, key):
    forbid_weights(monkeypatch)
    write_checkpoint(tmp_path, family)
    for value in (0, -1, 2**31, 10**400, 1.5, "64", True, [4]):
        assert key in refusal(edit_config(tmp_path, **{key: value}))


def test_the_largest_sizes_are_refused_for_memory(tmp_path, monkeypatch):
    forbid_weights(monkeypatch)
    monkeypatch.setattr(machine, "available_memory", lambda: 10**12)
    widths = dict.fromkeys(["hidden_size", "intermediate_size", "vocab_size"], 2**22)
    counts = dict.fromkeys(["num_hidden_layers", "num_attention_heads", "head_dim"], 4096)
    assert "a smaller model" in refusal(edit_config(write_checkpoint(tmp_path), **widths, **counts))


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({UP: None}, "lack layers.1.mlp.up_proj.weight"),
        ({"model.norm.weight": None}, "lack norm.weight"),
        ({"lm_head.weight": None}, "lack lm_head.weight"),
        ({UP: np.ones((64, 128))}, "shape (64, 128), but config.json implies (128, 64)"),
        ({UP: np.ones(128 * 64)}, "shape (8192,)"),
        ({"model.norm.weight": np.ones((1, 64))}, "shape (1, 64)"),
        ({"norm.weight": np.ones(64)}, "both norm.weight and model.norm.weight"),
        ({UP: np.ones((128, 64), np.int8)}, "stored as I8"),
    ],
)
def test_inconsistent_tensors(tmp_path, changes, cause):
    tensors = read_tensors(write_checkpoint(tmp_path)) | changes
    write_tensors(tmp_path, {name: tensor for name, tensor in tensors.items() if tensor is not None})
    assert cause in refusal(tmp_path)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"num_hidden_layers": 1}, "hold 'model.layers.1', a layer"),
        ({"num_hidden_layers": 3}, "lack layers.2."),
        ({"vocab_size": 301}, "implies (301, 64)"),
        ({"num_key_value_heads": 4}, "k_proj.weight has shape"),
        ({"attention_bias": True}, "lack layers.0.self_attn.q_proj.bias"),
    ],
)
def test_a_config_that_belongs_to_other_weights(tmp_path, changes, cause):
    assert cause in refusal(edit_config(write_checkpoint(tmp_path), **changes))


def test_a_tied_checkpoint_with_neither_table(tmp_path):
    tensors = read_tensors(write_checkpoint(tmp_path, tie_word_embeddings=True))
    del tensors["model.embed_tokens.weight"]
    write_tensors(tmp_path, tensors)
    assert "lack embed_tokens.weight" in refusal(tmp_path)


def leave_room_for(monkeypatch, folder, weights):
    """Make available the least memory in which the checkpoint gets as far as fetching its weights."""
    low, high = 0, 2**32
    with monkeypatch.context() as patch:
        forbid_weights(patch)
        while low < high:
            middle = (low + high) // 2
            patch.setattr(machine, "available_memory", lambda middle=middle: middle)
            with pytest.raises((ModelError, pytest.fail.Exception)) as caught:
                load(folder, weights)
            low, high = (middle + 1, high) if caught.type is ModelError else (low, middle)
    monkeypatch.setattr(machine, "available_memory", lambda: low)
    return low


def test_a_model_that_fits_only_as_int4(tmp_path, monkeypatch):
    room = leave_room_for(monkeypatch, write_checkpoint(tmp_path), "int4")
    assert 0 < room - CpuBackend(1).memory_needed(open_checkpoint(tmp_path), "int4") <= 300_000_000
    assert np.isfinite(score(load(tmp_path, "int4"), [5])).all()
    forbid_weights(monkeypatch)
    assert "use int4 weights" in refusal(tmp_path)
    assert "use int4 weights" in refusal(tmp_path, "int8")


def test_the_most_exact_format_that_fits_is_suggested(tmp_path, monkeypatch):
    leave_room_for(monkeypatch, write_checkpoint(tmp_path), "int8")
    assert "use int8 weights" in refusal(tmp_path)


def test_weights_that_are_wider_than_the_config_says_are_checked_again(tmp_path, monkeypatch):
    edit_config(write_checkpoint(tmp_path, dtype="f32"), dtype="bfloat16")
    leave_room_for(monkeypatch, tmp_path, "original")
    assert "of memory" in refusal(tmp_path)


def test_unknown_memory_refuses_nothing(tmp_path, monkeypatch):
    monkeypatch.setattr(machine, "available_memory", lambda: None)
    assert np.isfinite(score(load(write_checkpoint(tmp_path)), [5])).all()


def test_the_environment_chooses_the_instruction_set(monkeypatch):
    monkeypatch.delenv("FOREDRAFT_ISA", raising=False)
    assert CpuBackend(1).runtime.instruction_set == instruction_sets()[0]
    monkeypatch.setenv("FOREDRAFT_ISA", "portable")
    assert CpuBackend(1).runtime.instruction_set == "portable"


@pytest.mark.parametrize("name", ["sse9", "two\nlines", "avx2" if "neon" in instruction_sets() else "neon"])
def test_an_instruction_set_that_this_processor_lacks(monkeypatch, name):
    monkeypatch.setenv("FOREDRAFT_ISA", name)
    with pytest.raises(RequestError, match=r"^FOREDRAFT_ISA is .*; this processor runs .*portable$"):
        CpuBackend(1)

"""Other forms of the sparse and hybrid architectures' files, and the settings in them that we do not apply."""

import numpy as np
import pytest

from foredraft.checkpoint import open_checkpoint
from tests.checkpoint.refusals import refused
from tests.gguf.cases import write_case
from tests.gguf.conversions import converted_tensors, rebuild, recorded
from tests.native.models import assert_same_bits, edit_config, load, score
from tests.native.oracle import TOKENS, assert_close, oracle_logits
from tests.support.gguf_files import checkpoint_tensors

SPARE = np.ones((3, 4), np.float32)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    root = tmp_path_factory.mktemp("cases")
    return lambda case: root / case if (root / case).exists() else write_case(root / case, case)


@pytest.fixture
def logits(saved, tmp_path):
    def of(case, metadata=None, tensors=None):
        return score(load(rebuild(tmp_path / "model.gguf", saved(case), case, "f32", metadata, tensors)), TOKENS)

    return of


def renamed(folder, case, endings):
    """The changes that give tensors other names."""
    changes = {}
    for name, values in converted_tensors(folder, case).items():
        for usual in filter(name.endswith, endings):
            changes |= {name: None, name.removesuffix(usual) + endings[usual]: values}
    assert len(changes) >= 2 * len(endings)
    return changes


def test_a_layer_that_predicts_further_tokens_is_left_out(logits, caplog):
    metadata = {"qwen35.block_count": 4, "qwen35.nextn_predict_layers": 1}
    tensors = {"blk.3.nextn.eh_proj.weight": SPARE, "blk.3.attn_norm.weight": SPARE}
    assert_same_bits(logits("qwen3.5", metadata, tensors), logits("qwen3.5"))
    assert not caplog.records


def test_qwen3_next_with_its_projection_as_transformers_has_it(logits, saved):
    own, tensors = checkpoint_tensors(saved("qwen3-next")), {}
    for layer in (0, 2):
        tensors |= {f"blk.{layer}.{name}.weight": None for name in ("attn_qkv", "attn_gate")}
        tensors[f"blk.{layer}.ssm_in.weight"] = own[f"model.layers.{layer}.linear_attn.in_proj_qkvz.weight"]
    assert_close(logits("qwen3-next", tensors=tensors), oracle_logits(saved("qwen3-next"), TOKENS))


@pytest.mark.parametrize(
    ("case", "key", "value", "setting"),
    [
        ("lfm2 with experts", "lfm2moe.expert_weights_scale", 1.75, "routed_scaling_factor"),
        ("qwen3 with experts", "qwen3moe.norm_top_k_prob", False, "norm_topk_prob"),
    ],
)
def test_a_setting_that_other_converters_record(logits, tmp_path, case, key, value, setting):
    folder = edit_config(write_case(tmp_path / "model", case), **{setting: value})
    assert_close(logits(case, {key: value}), oracle_logits(folder, TOKENS))


@pytest.mark.parametrize(
    ("case", "endings"),
    [
        ("lfm2", {"token_embd_norm.weight": "output_norm.weight"}),
        ("gemma 4 with experts", {"ffn_down_exps.scale": "ffn_gate_inp.per_expert_scale"}),
        ("qwen3-next", {"ssm_dt.bias": "ssm_dt"}),
    ],
)
def test_ollamas_names(logits, saved, case, endings):
    assert_same_bits(logits(case, tensors=renamed(saved(case), case, endings)), logits(case))


@pytest.mark.parametrize("layers", [3, 4])
def test_ollamas_qwen3_5(logits, saved, layers):
    case, kv_heads = "qwen3.5 with experts", [0, 2, 0, 2][:layers]
    keys = {"block_count": layers, "nextn_predict_layers": 1, "attention.head_count_kv": kv_heads}
    keys |= {"feed_forward_length": 0, "ssm.v_head_reordered": True}
    tensors = renamed(saved(case), case, {"ssm_dt.bias": "ssm_dt"}) | {"mtp.fc.weight": SPARE, "v.pos_embed": SPARE}
    assert_same_bits(logits(case, {f"qwen35moe.{key}": value for key, value in keys.items()}, tensors), logits(case))


def test_ollamas_gpt_oss(logits, saved):
    usual = recorded()["gpt-oss"]["metadata"]
    metadata = dict.fromkeys(usual) | {key.replace("gpt-oss", "gptoss"): value for key, value in usual.items()}
    metadata |= dict.fromkeys(["gptoss.rope.scaling.type", "gptoss.rope.scaling.yarn_truncate"])
    endings = {f"attn_output.{part}": f"attn_out.{part}" for part in ("weight", "bias")}
    endings |= {"attn_sinks.weight": "attn_sinks", "post_attention_norm.weight": "ffn_norm.weight"}
    tensors = renamed(saved("gpt-oss"), "gpt-oss", endings)
    assert_same_bits(logits("gpt-oss", metadata | {"general.architecture": "gptoss"}, tensors), logits("gpt-oss"))


@pytest.mark.parametrize(
    ("case", "key", "value", "phrase"),
    [
        ("qwen3.5", "prism.hadamard.version", 1, "Hadamard"),
        ("qwen3.5", "qwen35.expert_count", 4, "mixture of experts"),
        ("qwen3.5", "qwen35.nextn_predict_layers", 3, "nextn_predict_layers"),
        ("qwen3 with experts", "qwen3moe.expert_group_count", 2, "expert_group_count"),
        ("qwen3 with experts", "qwen3moe.expert_gating_func", 2, "expert_gating_func"),
        ("qwen3 with experts", "qwen3moe.expert_weights_scale", 2.5, "expert_weights_scale"),
        ("lfm2 with experts", "lfm2moe.expert_gating_func", 1, "expert_gating_func"),
        ("lfm2", "lfm2.attention.sliding_window", 8, "sliding_window"),
        ("gpt-oss", "gpt-oss.rope.freq_base_swa", 500.0, "freq_base_swa"),
    ],
)
def test_a_setting_that_would_change_the_logits_is_refused(saved, tmp_path, case, key, value, phrase):
    with refused(phrase):
        open_checkpoint(rebuild(tmp_path / "model.gguf", saved(case), case, metadata={key: value}))


@pytest.mark.parametrize("name", ["blk.0.ffn_gate_up_exps.weight", "blk.0.ffn_down_exps.scale", "blk.0.attn_q"])
def test_a_tensor_that_gpt_oss_has_no_place_for_is_refused(logits, name):
    with refused(name):
        logits("gpt-oss", tensors={name: SPARE})

"""The configs and names of the families that can have recurrent layers: Granite, LFM2, Qwen3.5 and Qwen3-Next."""

from __future__ import annotations

from foredraft.checkpoint.gguf.hyperparameters import SIGMOID, Hyperparameters, Json, Translation
from foredraft.checkpoint.gguf.names import LLAMA_NAMES, QK_NORMS, Naming, mlp_names, with_experts

_GRANITE_KEYS = {
    "embedding_multiplier": "embedding_scale",
    "residual_multiplier": "residual_scale",
    "logits_scaling": "logit_scale",
}
_MAMBA_KEYS = {
    "mamba_n_heads": "ssm.time_step_rank",
    "mamba_n_groups": "ssm.group_count",
    "mamba_d_state": "ssm.state_size",
    "mamba_d_conv": "ssm.conv_kernel",
}
_GRANITE4 = Naming(
    LLAMA_NAMES
    | mlp_names("shared_mlp")
    | mlp_names("shared_mlp", "_shexp")
    | {
        "blk.ssm_in": "mamba.in_proj",
        "blk.ssm_conv1d": "mamba.conv1d",
        "blk.ssm_norm": "mamba.norm",
        "blk.ssm_out": "mamba.out_proj",
    },
    {"blk.ssm_a": "mamba.A_log", "blk.ssm_d": "mamba.D", "blk.ssm_dt.bias": "mamba.dt_bias"},
    interleaves=True,
)
_DELTA_KEYS = {
    "linear_num_value_heads": "ssm.time_step_rank",
    "linear_num_key_heads": "ssm.group_count",
    "linear_key_head_dim": "ssm.state_size",
    "linear_conv_kernel_dim": "ssm.conv_kernel",
}
_DELTA = Naming(
    LLAMA_NAMES
    | QK_NORMS
    | mlp_names("mlp.shared_expert", "_shexp")
    | {
        "blk.post_attention_norm": "post_attention_layernorm",
        "blk.ffn_gate_inp_shexp": "mlp.shared_expert_gate",
        "blk.ssm_in": "linear_attn.in_proj_qkvz",
        "blk.ssm_qkv": "linear_attn.in_proj_qkv",
        "blk.attn_gate": "linear_attn.in_proj_z",
        "blk.ssm_ba": "linear_attn.in_proj_ba",
        "blk.ssm_beta": "linear_attn.in_proj_b",
        "blk.ssm_alpha": "linear_attn.in_proj_a",
        "blk.ssm_conv1d": "linear_attn.conv1d",
        "blk.ssm_norm": "linear_attn.norm",
        "blk.ssm_out": "linear_attn.out_proj",
    },
    {"blk.ssm_a": "linear_attn.A_log", "blk.ssm_dt.bias": "linear_attn.dt_bias"},
    norms_plus=-1.0,
    gated_queries=True,
    has_mtp=True,
)
SPARSE_DELTA = with_experts(_DELTA, "mlp.experts", "mlp.gate")
_LFM2 = Naming(
    LLAMA_NAMES
    | {
        "token_embd_norm": "model.embedding_norm",
        "blk.attn_norm": "operator_norm",
        "blk.attn_q_norm": "self_attn.q_layernorm",
        "blk.attn_k_norm": "self_attn.k_layernorm",
        "blk.attn_output": "self_attn.out_proj",
        "blk.ffn_norm": "ffn_norm",
        "blk.ffn_gate": "feed_forward.w1",
        "blk.ffn_up": "feed_forward.w3",
        "blk.ffn_down": "feed_forward.w2",
    },
    {
        "blk.exp_probs_b.bias": "feed_forward.expert_bias",
        **{f"blk.shortconv.{name}.weight": f"conv.{name}.weight" for name in ("conv", "in_proj", "out_proj")},
    },
)


def granite(file: Hyperparameters) -> Translation:
    """The tensors tell the generations apart. Granite 4 without Mamba layers or experts has Granite 3's form."""
    sparse, mamba = file.layers_with("ffn_gate_inp.weight"), file.layers_with("ssm_in.weight")
    shared = "ffn_down_shexp" if sparse else "ffn_down"
    rotates = file.get("rope.scaling.finetuned") is not False
    is_fourth = mamba or file.layers_with("ffn_down_shexp.weight") or not rotates
    model_type = "granitemoehybrid" if is_fourth else "granitemoe" if sparse else "granite"
    config = file.decoder(model_type, inner=file.inputs("ffn_down_exps" if sparse else "ffn_down"))
    config |= {key: file.number(own, 1.0) for key, own in _GRANITE_KEYS.items()}
    config["attention_multiplier"] = file.number("attention.scale", config["head_dim"] ** -0.5)
    naming = _GRANITE4 if is_fourth else Naming(interleaves=True)
    if is_fourth:
        if config["mlp_bias"]:
            raise file.unsupported("Granite 4 with biases in its MLPs")
        config |= {
            "num_local_experts": 0,
            "shared_intermediate_size": file.inputs(shared),
            "shared_mlp_separate_gate": True,
            "layer_types": file.layer_types("mamba"),
            "position_embedding_type": "rope" if rotates else "nope",
        }
    if mamba:
        config |= {key: file.integer(own) for key, own in _MAMBA_KEYS.items()} | {
            "mamba_expand": file.integer("ssm.inner_size") // config["hidden_size"],
            "mamba_conv_bias": bool(file.layers_with("ssm_conv1d.bias")),
            "mamba_proj_bias": bool(file.layers_with("ssm_in.bias")),
        }
    if not sparse:
        return config, naming
    return config | file.experts(), with_experts(naming, "block_sparse_moe.experts", "block_sparse_moe.router.layer")


def qwen3_5(file: Hyperparameters) -> Translation:
    return _delta_net(file, "qwen3_5_text", None) | _tiled(file), _DELTA


def qwen3_5_moe(file: Hyperparameters) -> Translation:
    config, naming = _sparse_delta_net(file, "qwen3_5_moe_text")
    return config | _tiled(file), naming


def qwen3_next(file: Hyperparameters) -> Translation:
    config, naming = _sparse_delta_net(file, "qwen3_next")
    return config | {"linear_separate_gate": not file.layers_with("ssm_in.weight")}, naming


def _tiled(file: Hyperparameters) -> Json:
    return {"linear_tiled_heads": file.get("ssm.v_head_reordered") is not False}  # Ollama's key


def _sparse_delta_net(file: Hyperparameters, model_type: str) -> Translation:
    config = _delta_net(file, model_type, file.inputs("ffn_down_exps")) | file.experts()
    config["shared_expert_intermediate_size"] = file.inputs("ffn_down_shexp")
    return config, SPARSE_DELTA


def _delta_net(file: Hyperparameters, model_type: str, inner: int | None) -> Json:
    config = file.decoder(model_type, partial_rope=True, inner=inner)
    config["rope_parameters"].setdefault("partial_rotary_factor", 1.0)  # the family's default is a quarter
    config |= {key: file.integer(own) for key, own in _DELTA_KEYS.items()}
    return config | {
        "linear_value_head_dim": file.integer("ssm.inner_size") // config["linear_num_value_heads"],
        "layer_types": file.layer_types("linear_attention"),
    }


def lfm2(file: Hyperparameters) -> Translation:
    return _short_convolutions(file, "lfm2", file.inputs("ffn_down")) | {"block_auto_adjust_ff_dim": False}, _LFM2


def lfm2_moe(file: Hyperparameters) -> Translation:
    dense = file.layers_with("ffn_down.weight")
    config = _short_convolutions(file, "lfm2_moe", file.inputs("ffn_down" if dense else "ffn_down_exps"))
    return config | file.experts(SIGMOID, scaled=True) | {
        "num_dense_layers": len(dense),
        "use_expert_bias": bool(file.layers_with("exp_probs_b.bias")),
        "routed_scaling_factor": file.number("expert_weights_scale", 0.0) or 1.0,
    }, with_experts(_LFM2, "feed_forward.experts", "feed_forward.gate")


def _short_convolutions(file: Hyperparameters, model_type: str, inner: int) -> Json:
    file.refuse_unless("attention.sliding_window", 0)
    config = file.decoder(model_type, inner=inner)
    return config | {
        "norm_eps": config["rms_norm_eps"],
        "conv_L_cache": file.integer("shortconv.l_cache"),
        "layer_types": file.layer_types("conv"),
    }

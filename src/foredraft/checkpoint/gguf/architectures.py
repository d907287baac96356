"""From a GGUF file's metadata to the config that transformers would have, for each architecture.

Where the converter drops a setting, such as Mistral's sliding window, the model runs without it, as in llama.cpp.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from foredraft.checkpoint.gguf import hybrids
from foredraft.checkpoint.gguf.hyperparameters import Hyperparameters, Json, Translation
from foredraft.checkpoint.gguf.names import LLAMA_NAMES, QK_NORMS, Naming, mlp_names, with_experts

_FULL, _SLIDING = "full_attention", "sliding_attention"
_LLAMA = Naming(interleaves=True)
_POST_NORMS = {"blk.post_attention_norm": "post_attention_layernorm", "blk.post_ffw_norm": "post_feedforward_layernorm"}
_GEMMA_NAMES = LLAMA_NAMES | QK_NORMS | _POST_NORMS | {"blk.ffn_norm": "pre_feedforward_layernorm"}
_GEMMA4_NAMES = _GEMMA_NAMES | {
    "per_layer_token_embd": "model.embed_tokens_per_layer",
    "per_layer_model_proj": "model.per_layer_model_projection",
    "per_layer_proj_norm": "model.per_layer_projection_norm",
    "blk.inp_gate": "per_layer_input_gate",
    "blk.proj": "per_layer_projection",
    "blk.post_norm": "post_per_layer_input_norm",
    "blk.pre_ffw_norm_2": "pre_feedforward_layernorm_2",
    "blk.post_ffw_norm_1": "post_feedforward_layernorm_1",
    "blk.post_ffw_norm_2": "post_feedforward_layernorm_2",
}
_GEMMA4_TENSORS = {
    "blk.layer_output_scale.weight": "layer_scalar",
    "blk.ffn_gate_inp.scale": "router.scale",
    "blk.ffn_down_exps.scale": "router.per_expert_scale",
}
_GPT_OSS = Naming(
    LLAMA_NAMES
    | mlp_names("mlp.experts", "_exps")
    | {"blk.ffn_gate_inp": "mlp.router", "blk.post_attention_norm": "post_attention_layernorm"},
    {"blk.attn_sinks.weight": "self_attn.sinks"},
)
_SOFTMAX_OF_THE_CHOSEN = 3
_GPT2_NAMES = {
    "token_embd": "transformer.wte",
    "position_embd": "transformer.wpe",
    "output_norm": "transformer.ln_f",
    "output": "lm_head",
    "blk.attn_norm": "ln_1",
    "blk.attn_qkv": "attn.c_attn",
    "blk.attn_output": "attn.c_proj",
    "blk.ffn_norm": "ln_2",
    "blk.ffn_up": "mlp.c_fc",
    "blk.ffn_down": "mlp.c_proj",
}
_GEMMA3_27B_LAYERS = 62


def _llama(file: Hyperparameters) -> Translation:
    if not file.get("expert_count"):
        return file.decoder("llama"), _LLAMA
    config = file.decoder("mixtral", inner=file.inputs("ffn_down_exps")) | file.experts()
    if config["attention_bias"]:
        raise file.unsupported("Mixtral with biases")
    return config, with_experts(_LLAMA, "block_sparse_moe.experts", "block_sparse_moe.gate")


def _smollm3(file: Hyperparameters) -> Translation:
    return file.decoder("smollm3") | {"no_rope_layers": file.get("attention.rope_pattern")}, _LLAMA


def _mistral3(file: Hyperparameters) -> Translation:
    if not (beta := file.number("attention.temperature_scale", 0.0)):
        return file.decoder("mistral") | {"sliding_window": None}, _LLAMA
    config = file.decoder("ministral3")
    config["rope_parameters"]["llama_4_scaling_beta"] = beta
    return config, _LLAMA


def _qwen2(file: Hyperparameters) -> Translation:
    return file.decoder("qwen2"), Naming()


def _qwen3(file: Hyperparameters) -> Translation:
    return file.decoder("qwen3"), Naming(LLAMA_NAMES | QK_NORMS)


def _qwen3_moe(file: Hyperparameters) -> Translation:
    config = file.decoder("qwen3_moe", inner=file.inputs("ffn_down_exps")) | file.experts()
    return config, with_experts(Naming(LLAMA_NAMES | QK_NORMS), "mlp.experts", "mlp.gate")


def _gpt_oss(file: Hyperparameters) -> Translation:
    config = file.decoder("gpt_oss", theta=150_000.0, inner=file.inputs("ffn_down_exps"))
    rope = {"truncate": False} | config["rope_parameters"]  # as published; earlier converters left it out
    file.refuse_unless("rope.freq_base_swa", rope["rope_theta"])
    sliding = _sliding(file, config, period=2, theta=rope["rope_theta"])
    return config | file.experts(_SOFTMAX_OF_THE_CHOSEN) | sliding | {"rope_parameters": rope}, _GPT_OSS


def _phi3(file: Hyperparameters) -> Translation:
    config = file.decoder("phi3", partial_rope=True) | {"sliding_window": file.window()}
    config["original_max_position_embeddings"] = file.get("rope.scaling.original_context_length")
    return config, Naming(LLAMA_NAMES | {"blk.attn_qkv": "self_attn.qkv_proj", "blk.ffn_up": "mlp.gate_up_proj"})


def _olmo2(file: Hyperparameters) -> Translation:
    config, naming = file.decoder("olmo2"), Naming(LLAMA_NAMES | QK_NORMS | _POST_NORMS)
    if not file.window():
        return config, naming
    theta = config["rope_parameters"]["rope_theta"]
    return config | {"model_type": "olmo3"} | _sliding(file, config, period=4, theta=theta), naming


def _gemma3(file: Hyperparameters) -> Translation:
    config = _gemma(file, "gemma3_text")
    # The file does not have this scale. Every size takes it from the head, except 27B.
    is_27b = config["num_hidden_layers"] == _GEMMA3_27B_LAYERS
    scalar = config["hidden_size"] / config["num_attention_heads"] if is_27b else config["head_dim"]
    return config | {"query_pre_attn_scalar": scalar}, Naming(_GEMMA_NAMES, norms_plus=-1.0)


def gemma4(file: Hyperparameters) -> Translation:
    kv_heads, inner = file.by_layer("attention.head_count_kv"), file.by_layer("feed_forward_length")
    config, naming = _gemma(file, "gemma4_text", inner[0]), Naming(_GEMMA4_NAMES, _GEMMA4_TENSORS)
    if file.layers_with("ffn_gate_inp.weight"):
        config |= file.experts() | {"enable_moe_block": True, "top_k_experts": file.integer("expert_used_count")}
        naming = with_experts(naming, "experts", "router.proj")
    full = config["rope_parameters"][_FULL]
    if divisors := full.pop("divisors", None):  # a huge one holds its pair still
        full |= {"rope_type": "proportional", "partial_rotary_factor": _share(divisors.count(1), len(divisors))}
    layers = [index for index, kind in enumerate(config["layer_types"]) if kind == _FULL]
    own = {"head_dim": config["head_dim"]}
    return config | {
        "head_dim": file.integer("attention.key_length_swa"),
        "num_key_value_heads": kv_heads[config["layer_types"].index(_SLIDING) if len(layers) < len(inner) else 0],
        "per_layer_config": {str(index): own | {"num_key_value_heads": kv_heads[index]} for index in layers},
        "attention_k_eq_v": bool(layers) and _lacks_values(file, layers[0]),
        "num_kv_shared_layers": file.get("attention.shared_kv_layers"),
        "use_double_wide_mlp": inner[-1] != inner[0],
        "hidden_size_per_layer_input": file.get("embedding_length_per_layer_input"),
        "vocab_size_per_layer_input": config["vocab_size"],
    }, naming


def _lacks_values(file: Hyperparameters, layer: int) -> bool:
    return file.has_tensor(f"blk.{layer}.attn_k.weight") and not file.has_tensor(f"blk.{layer}.attn_v.weight")


def _share(part: int, whole: int) -> float:
    """A fraction that gives `part` again when it is multiplied out and rounded down."""
    return min((part + 0.5) / whole, 1.0)


def _gemma(file: Hyperparameters, model_type: str, inner: int | None = None) -> Json:
    config = file.decoder(model_type, theta=1e6, inner=inner) | {
        "final_logit_softcapping": file.get("final_logit_softcapping") or None
    }
    return config | _sliding(file, config, period=6, theta=1e4)


def _sliding(file: Hyperparameters, config: Json, *, period: int, theta: float) -> Json:
    """The keys for sliding layers, which have an unscaled rope of their own. By default, each `period`-th is full."""
    layers, window = range(config["num_hidden_layers"]), file.window()
    slides: list[Any]
    if isinstance(file.get("attention.sliding_window_pattern"), list):
        slides = file.by_layer("attention.sliding_window_pattern")
    else:
        period = file.integer("attention.sliding_window_pattern", period)
        slides = [(index + 1) % period for index in layers]
    local = {"rope_theta": file.number("rope.freq_base_swa", file.number("rope.local.freq_base", theta))}
    return {
        "sliding_window": window,
        "layer_types": [_SLIDING if window and slides[index] else _FULL for index in layers],
        "rope_parameters": {_FULL: config["rope_parameters"], _SLIDING: local},
    }


def _gpt2(file: Hyperparameters) -> Translation:
    config = file.sizes("gpt2") | {"conv1d_weights": False}
    config["n_inner"] = file.rows("blk.0.ffn_up.weight")  # the converter writes the usual width, whatever it is
    config["layer_norm_epsilon"] = file.number("attention.layer_norm_epsilon")
    return config, Naming(_GPT2_NAMES, layer="transformer.h")


ARCHITECTURES: Mapping[str, Callable[[Hyperparameters], Translation]] = {
    "gemma3": _gemma3,
    "gemma4": gemma4,
    "gpt-oss": _gpt_oss,
    "gpt2": _gpt2,
    "granite": hybrids.granite,
    "granitehybrid": hybrids.granite,
    "granitemoe": hybrids.granite,
    "lfm2": hybrids.lfm2,
    "lfm2moe": hybrids.lfm2_moe,
    "llama": _llama,
    "mistral3": _mistral3,
    "olmo2": _olmo2,
    "phi3": _phi3,
    "qwen2": _qwen2,
    "qwen3": _qwen3,
    "qwen35": hybrids.qwen3_5,
    "qwen35moe": hybrids.qwen3_5_moe,
    "qwen3moe": _qwen3_moe,
    "qwen3next": hybrids.qwen3_next,
    "smollm3": _smollm3,
}

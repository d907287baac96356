"""Llama, and the families that differ from it in a few details."""

from __future__ import annotations

from collections.abc import Callable

from foredraft.backends.cpu.architectures import settings
from foredraft.backends.cpu.architectures.settings import MAX_COUNT, MAX_POSITIONS, size
from foredraft.backends.cpu.plan import Plan
from foredraft.checkpoint import Config

Windows = Callable[[int], int | None]
"""A layer's sliding window, if it has one."""


def llama(config: Config) -> Plan:
    bias = config.flag("attention_bias", default=False)
    return _decoder(config, context=2048, qkv_bias=bias, out_bias=bias, mlp_bias=config.flag("mlp_bias", default=False))


def mistral(config: Config) -> Plan:
    return _decoder(config, context=131_072, windows=_windows(config, first_layer=0))


def qwen2(config: Config) -> Plan:
    return _decoder(config, context=32_768, qkv_bias=True, windows=_qwen_windows(config))


def qwen3(config: Config) -> Plan:
    bias = config.flag("attention_bias", default=False)
    windows = _qwen_windows(config)
    return _decoder(config, context=32_768, head_dim=128, qkv_bias=bias, out_bias=bias, qk_norm=True, windows=windows)


def _qwen_windows(config: Config) -> Windows | None:
    if not config.flag("use_sliding_window", default=False):
        return None
    return _windows(config, first_layer=config.integer("max_window_layers", default=28, minimum=0))


def _windows(config: Config, first_layer: int) -> Windows:
    window = config.integer("sliding_window", default=None if config.has("sliding_window") else 4096)
    types = config.get("layer_types")
    if types is None:
        return lambda layer: window if layer >= first_layer else None
    return lambda layer: window if types[layer] == "sliding_attention" else None


def _check_layer_types(config: Config, layers: int) -> None:
    types, known = config.get("layer_types"), ("full_attention", "sliding_attention")
    if types is not None and not (isinstance(types, list) and len(types) == layers and all(t in known for t in types)):
        raise config.invalid("layer_types", f"{' or '.join(known)} for each of the {layers} layers")


def _decoder(
    config: Config,
    *,
    context: int,
    head_dim: int | None = None,
    qkv_bias: bool = False,
    out_bias: bool = False,
    mlp_bias: bool = False,
    qk_norm: bool = False,
    windows: Windows | None = None,
) -> Plan:
    """`context` and `head_dim` are the family's defaults for a config that lacks them."""
    width, inner = size(config, "hidden_size"), size(config, "intermediate_size")
    heads = size(config, "num_attention_heads", limit=MAX_COUNT)
    kv_heads = size(config, "num_key_value_heads", default=heads)
    if heads % kv_heads:
        raise config.invalid("num_key_value_heads", f"a divisor of the {heads} attention heads")
    head_dim = size(config, "head_dim", default=head_dim or width // heads, limit=MAX_COUNT)
    epsilon = settings.positive(config, "rms_norm_eps", 1e-6)
    activation = settings.activation(config, "hidden_act", "silu")
    frequencies = settings.rope_frequencies(config, head_dim)

    plan = Plan(
        vocab_size=size(config, "vocab_size"),
        max_context=size(config, "max_position_embeddings", default=context, limit=MAX_POSITIONS),
        layers=size(config, "num_hidden_layers", limit=MAX_COUNT),
        kv_heads=kv_heads,
        head_dim=head_dim,
        prefix="model.",
        ignored=("rotary_emb.inv_freq",),
        tied=("embed_tokens.weight", "lm_head.weight") if config.flag("tie_word_embeddings", default=False) else None,
    )
    _check_layer_types(config, plan.layers)
    q_width, kv_width = heads * head_dim, kv_heads * head_dim
    residual, normed = plan.buffer(width), plan.buffer(width)
    qkv, mixed = plan.buffer(q_width + 2 * kv_width), plan.buffer(q_width)
    gate_and_up, gated = plan.buffer(2 * inner), plan.buffer(inner)
    queries, keys = qkv.split(q_width, kv_width)
    (queries_and_keys,) = qkv.split(q_width + kv_width)

    plan.embed_tokens("embed_tokens.weight", residual)
    for layer in range(plan.layers):
        block = f"layers.{layer}"
        attention, mlp = f"{block}.self_attn", f"{block}.mlp"
        plan.rms_norm(f"{block}.input_layernorm", residual, normed, epsilon)
        projections = {f"{attention}.q_proj": q_width, f"{attention}.k_proj": kv_width, f"{attention}.v_proj": kv_width}
        plan.linear(projections, normed, qkv, bias=qkv_bias)
        if qk_norm:
            plan.rms_norm(f"{attention}.q_norm", queries, queries, epsilon, size=head_dim)
            plan.rms_norm(f"{attention}.k_norm", keys, keys, epsilon, size=head_dim)
        plan.rotate(queries_and_keys, frequencies)
        window = windows(layer) if windows else None
        plan.attention(layer, qkv, mixed, residual=residual, scale=head_dim**-0.5, window=window)
        plan.linear(f"{attention}.o_proj", mixed, residual, bias=out_bias, add=True)

        plan.rms_norm(f"{block}.post_attention_layernorm", residual, normed, epsilon)
        plan.linear({f"{mlp}.gate_proj": inner, f"{mlp}.up_proj": inner}, normed, gate_and_up, bias=mlp_bias)
        plan.activate(gate_and_up, gated, activation, gated=True)
        plan.linear(f"{mlp}.down_proj", gated, residual, bias=mlp_bias, add=True)
    plan.rms_norm("norm", residual, normed, epsilon)
    plan.head("lm_head.weight", normed)
    return plan

"""Granite: Llama with four constant multipliers. Some have experts, and Granite 4-H has Mamba 2 in most layers."""

import dataclasses
import math
from collections.abc import Callable, Sequence

from foredraft.checkpoint import Config
from foredraft.models.blocks import Decoder
from foredraft.models.experts import mixture
from foredraft.models.graph import Graph, Value, Vector
from foredraft.models.settings import MAX_COUNT, MAX_TAPS, Unsupported, constant, recurrent_layers, size

_EXPERTS = {"num_local_experts": 8, "num_experts_per_tok": 2}
_NO_TIME_LIMITS = (None, [0, math.inf], [0, {"__float__": "Infinity"}])


def granite3(config: Config) -> Graph:
    net, bias = Decoder(config, {}), config.flag("mlp_bias", default=False)
    return _granite(net, lambda layer, x: net.mlp(layer, x, bias=bias), rotates=True)


def granite_moe(config: Config) -> Graph:
    net = Decoder(config, _EXPERTS)
    return _granite(net, lambda layer, x: _experts(net, layer, x), rotates=True)


def granite4(config: Config) -> Graph:
    sparse = config.integer("num_local_experts", default=8, minimum=0)
    inner = size(config, "shared_intermediate_size", default=1024)
    # The config's own width is the experts', and may be 0 if there are none.
    net = Decoder(config if sparse else config.overridden({"intermediate_size": inner}), _EXPERTS)
    types = config.overridden({"layer_types": config.get(config.spelling("layers_block_type", "layer_types"))})
    recurs = recurrent_layers(types, len(net.layers), ["mamba", "linear_attention"], lambda index: True)

    def mlp(layer: str, x: Value) -> Value:
        name = f"{layer}.shared_mlp"
        if config.flag("shared_mlp_separate_gate", default=False):  # as in GGUF
            shared = net.gated_mlp(name, x, inner)
        else:
            shared = net.fused_mlp(f"{name}.input_linear", f"{name}.output_linear", x, inner)
        return net.add(_experts(net, layer, x), shared) if sparse else shared

    return _granite(net, mlp, recurs, rotates=config.text("position_embedding_type", default="") == "rope")


def _experts(net: Decoder, layer: str, x: Value) -> Value:
    net.naming = dataclasses.replace(net.naming, aliases=(("router.layer.", "router."),))
    return mixture(net, f"{layer}.block_sparse_moe", f"{layer}.block_sparse_moe.router.layer", x, net.inner)


def _mamba(net: Decoder, name: str, x: Value) -> Value:
    config, bias = net.config, net.config.flag("mamba_proj_bias", default=False)
    if config.get("time_step_limit") not in _NO_TIME_LIMITS:
        raise Unsupported(config, "a time_step_limit", ["none"])
    inner = size(config, "mamba_expand", default=2, limit=MAX_TAPS) * net.width
    heads, groups = (
        size(config, "mamba_n_heads", default=128, limit=MAX_COUNT),
        size(config, "mamba_n_groups", default=1),
    )
    if inner % heads or heads % groups or inner // heads > MAX_COUNT:
        raise config.invalid("mamba_n_heads", f"a divisor of {inner}, and a multiple of mamba_n_groups")
    key_dim, taps = (
        size(config, "mamba_d_state", default=256, limit=MAX_COUNT),
        size(config, "mamba_d_conv", default=4, limit=MAX_TAPS),
    )
    widths = inner, groups * key_dim, groups * key_dim

    gate, inputs, times = net.linear(f"{name}.in_proj", x, inner + sum(widths) + heads, bias=bias).split(
        inner, sum(widths), heads
    )
    convolved = net.convolve(
        f"{name}.conv1d", inputs, taps, net.activation, bias=config.flag("mamba_conv_bias", default=True)
    )
    values, keys, queries = convolved.split(*widths)
    gated = net.activate(gate, "silu", net.recur(name, queries, keys, values, times, key_dim))
    normed = net.rms_norm(Vector(((f"{name}.norm.weight", inner),)), gated, net.epsilon, inner // groups)
    return net.linear(f"{name}.out_proj", normed, net.width, bias=bias)


def _granite(net: Decoder, mlp: Callable[[str, Value], Value], recurs: Sequence[bool] = (), *, rotates: bool) -> Graph:
    keys = ("embedding_multiplier", "attention_multiplier", "residual_multiplier", "logits_scaling")
    embedding, attention, residual, logits = (constant(net.config, key, 1.0) for key in keys)
    rotation, bias = net.rotation() if rotates else None, net.config.flag("attention_bias", default=False)

    x = net.scale(net.tokens(), embedding)
    for index, layer in enumerate(net.layers):
        normed = net.norm(f"{layer}.input_layernorm", x)
        if recurs and recurs[index]:
            mixed = _mamba(net, f"{layer}.mamba", normed)
        else:
            mixed = net.attention(net.qkv(layer, normed, bias=bias), rotation, scale=attention)
            mixed = net.attention_output(layer, mixed, bias=bias)
        x = net.add(x, mixed, residual)
        x = net.add(x, mlp(layer, net.norm(f"{layer}.post_attention_layernorm", x)), residual)
    return net.logits(net.scale(net.norm("norm", x), 1 / logits))  # the same as dividing every logit, and less work

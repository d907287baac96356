"""Qwen3.5, dense and sparse, and Qwen3-Next: three layers of Gated DeltaNet to each of gated attention."""

import dataclasses
from collections.abc import Callable
from typing import TypeAlias

from foredraft.checkpoint import Config
from foredraft.models.blocks import Decoder, ZeroCentredDecoder
from foredraft.models.experts import mixture
from foredraft.models.families.qwen import sparse_layers
from foredraft.models.graph import Graph, Rotation, Value
from foredraft.models.rope import rope_settings
from foredraft.models.settings import MAX_COUNT, MAX_TAPS, recurrent_layers, size, sizes

_SHARED = {"head_dim": 256, "max_position_embeddings": 32_768, "partial_rotary_factor": 0.25, "num_key_value_heads": 2}
_DENSE = sizes(248_320, 4096, 12_288, 32, 16) | _SHARED | {"num_key_value_heads": 4}
_SPARSE = sizes(248_320, 2048, 512, 40, 16) | _SHARED | {"num_experts": 256, "num_experts_per_tok": 8}
_NEXT = sizes(151_936, 2048, 5632, 48, 16) | _SHARED | {"num_experts": 512, "num_experts_per_tok": 10}
_L2_EPSILON = 1e-6


FeedForward: TypeAlias = Callable[[int, str, Value], Value]
"""Takes a layer's number, its name and its input."""


def qwen3_5(config: Config) -> Graph:
    return _hybrid(*_dense(config))


def qwen3_5_moe(config: Config) -> Graph:
    return _hybrid(*_sparse(config))


def qwen3_next(config: Config) -> Graph:
    return _hybrid(*_next(config), fused=True)


def _dense(config: Config) -> tuple[Decoder, FeedForward]:
    net = ZeroCentredDecoder(config, _DENSE)
    return net, lambda index, layer, x: net.mlp(layer, x)


def _sparse(config: Config) -> tuple[Decoder, FeedForward]:
    net = ZeroCentredDecoder(config.overridden({"num_local_experts": None, "intermediate_size": 1}), _SPARSE)
    return net, lambda index, layer, x: _experts(net, layer, x, normalized=True)


def _next(config: Config) -> tuple[Decoder, FeedForward]:
    net = ZeroCentredDecoder(config.overridden({"num_local_experts": None}), _NEXT)
    sparse, normalized = sparse_layers(net), config.flag("norm_topk_prob", default=True)

    def feed_forward(index: int, layer: str, x: Value) -> Value:
        return _experts(net, layer, x, normalized=normalized) if sparse[index] else net.mlp(layer, x)

    return net, feed_forward


PARTS = {"qwen3_5_text": _dense, "qwen3_5_moe_text": _sparse, "qwen3_next": _next}
"""Each family's builder and MLP, which its MTP layer has too."""


def _hybrid(net: Decoder, feed_forward: FeedForward, *, fused: bool = False) -> Graph:
    rotation = rotation_of(net)
    interval = 4 if net.config.get("layer_types") else net.config.integer("full_attention_interval", default=4)
    recurs = recurrent_layers(net.config, len(net.layers), ["linear_attention"], lambda i: (i + 1) % interval != 0)

    x = net.tokens()
    for index, layer in enumerate(net.layers):
        normed = net.norm(f"{layer}.input_layernorm", x)
        if recurs[index]:
            x = net.add(x, _delta_net(net, f"{layer}.linear_attn", normed, fused=fused))
        else:
            x = net.add(x, gated_attention(net, layer, normed, rotation))
        x = net.add(x, feed_forward(index, layer, net.norm(f"{layer}.post_attention_layernorm", x)))
    net.naming = dataclasses.replace(net.naming, unused=rf"{net.naming.unused}|^mtp\.")
    return net.finish(x)


def rotation_of(net: Decoder) -> Rotation:
    return net.partial_rotation(rope_settings(net.config, 10_000.0))


def gated_attention(net: Decoder, layer: str, x: Value, rotation: Rotation) -> Value:
    heads, bias = (
        {"q": 2 * net.heads, "k": net.kv_heads, "v": net.kv_heads},
        net.config.flag("attention_bias", default=False),
    )
    both, k, v = net.linears({f"{layer}.self_attn.{n}_proj": h * net.head_dim for n, h in heads.items()}, x, bias=bias)
    q, gate = net.regroup(both, net.head_dim, net.head_dim).split(both.width // 2, both.width // 2)
    mixed = net.attention(net.qk_norm(layer, [q, k, v], net.head_dim), rotation)
    return net.attention_output(layer, net.activate(gate, "sigmoid", mixed), bias=bias)


def _delta_net(net: Decoder, name: str, x: Value, *, fused: bool) -> Value:
    """Qwen3-Next's projections are `fused`, and ordered by key head. The `linear_` flags are for GGUF's layouts."""
    config = net.config
    key_dim, value_dim = (size(config, f"linear_{n}_head_dim", default=128, limit=MAX_COUNT) for n in ("key", "value"))
    key_heads = size(config, "linear_num_key_heads", default=16, limit=MAX_COUNT)
    heads = size(config, "linear_num_value_heads", default=32, limit=MAX_COUNT)
    if heads % key_heads:
        raise config.invalid("linear_num_key_heads", f"a divisor of the {heads} value heads")
    keys, values, sharing = key_heads * key_dim, heads * value_dim, heads // key_heads

    if fused and not config.flag("linear_separate_gate", default=False):
        grouped = net.linear(f"{name}.in_proj_qkvz", x, 2 * keys + 2 * values)
        qkv, gate = net.regroup(grouped, key_dim, key_dim, *[sharing * value_dim] * 2).split(2 * keys + values, values)
    else:
        qkv, gate = net.linears({f"{name}.in_proj_qkv": 2 * keys + values, f"{name}.in_proj_z": values}, x)
    if fused:
        grouped = net.linear(f"{name}.in_proj_ba", x, 2 * heads, role="gate")
        strengths, times = net.regroup(grouped, sharing, sharing).split(heads, heads)
    else:
        strengths, times = net.linears({f"{name}.in_proj_b": heads, f"{name}.in_proj_a": heads}, x, role="gate")

    taps = size(config, "linear_conv_kernel_dim", default=4, limit=MAX_TAPS)
    qk, v = net.convolve(f"{name}.conv1d", qkv, taps, net.activation).split(2 * keys, values)
    q, k = net.rms_norm(None, qk, _L2_EPSILON / key_dim, key_dim).split(keys, keys)  # a length of sqrt(key_dim)
    tiled = config.flag("linear_tiled_heads", default=False)
    mixed = net.recur(
        name, net.scale(q, 1 / key_dim), net.scale(k, key_dim**-0.5), v, times, key_dim, strengths, tiled=tiled
    )
    normed = net.rms_norm(f"{name}.norm", mixed, net.epsilon, value_dim)
    return net.linear(f"{name}.out_proj", net.activate(gate, "silu", normed), net.width)


def _experts(net: Decoder, layer: str, x: Value, *, normalized: bool) -> Value:
    name, config = f"{layer}.mlp", net.config
    routed = mixture(
        net, name, f"{name}.gate", x, size(config, "moe_intermediate_size", default=512), normalized=normalized
    )
    shared = net.gated_mlp(f"{name}.shared_expert", x, size(config, "shared_expert_intermediate_size", default=512))
    return net.add(routed, net.activate(net.linear(f"{name}.shared_expert_gate", x, 1, role="gate"), "sigmoid", shared))

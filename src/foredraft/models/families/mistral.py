"""Mistral and Ministral, which slide a window; Mixtral, with experts; and Ministral 3, which sharpens its attention."""

import dataclasses
import math

from foredraft.checkpoint import Config
from foredraft.models.blocks import Decoder
from foredraft.models.experts import mixture
from foredraft.models.graph import Graph, Steps
from foredraft.models.rope import rope_settings
from foredraft.models.settings import MAX_COUNT, Unsupported, positive, sizes

_MISTRAL = sizes(32_000, 4096, 14_336, 32, 32) | {"max_position_embeddings": 131_072, "num_key_value_heads": 8}
_MINISTRAL3 = _MISTRAL | {"vocab_size": 131_072, "num_hidden_layers": 34, "max_position_embeddings": 262_144}
_MINISTRAL3_ROPE = {
    "rope_type": "yarn",
    "rope_theta": 1e6,
    "factor": 16.0,
    "original_max_position_embeddings": 16_384,
    "mscale": 1.0,
    "mscale_all_dim": 1.0,
    "llama_4_scaling_beta": 0.1,
}


def mistral(config: Config) -> Graph:
    return ministral(config.overridden({"layer_types": None}))


def ministral(config: Config) -> Graph:
    net = Decoder(config, _MISTRAL | {"sliding_window": 4096})
    rotation = net.rotation()

    x = net.tokens()
    for layer, kind in zip(net.layers, net.layer_types(lambda index: True), strict=True):
        qkv = net.qkv(layer, net.norm(f"{layer}.input_layernorm", x))
        x = net.add(x, net.attention_output(layer, net.attention(qkv, rotation, net.window(kind))))
        x = net.add(x, net.mlp(layer, net.norm(f"{layer}.post_attention_layernorm", x)))
    return net.finish(x)


def mixtral(config: Config) -> Graph:
    net = Decoder(config, _MISTRAL | {"rms_norm_eps": 1e-5, "num_experts": 8, "num_experts_per_tok": 2})
    net.naming = dataclasses.replace(net.naming, aliases=(("block_sparse_moe.", "mlp."),))
    rotation = net.rotation(rope_settings(net.config, 1e6))

    x = net.tokens()
    for layer in net.layers:
        qkv, name = net.qkv(layer, net.norm(f"{layer}.input_layernorm", x)), f"{layer}.block_sparse_moe"
        x = net.add(x, net.attention_output(layer, net.attention(qkv, rotation, net.window())))
        x = net.add(x, mixture(net, name, f"{name}.gate", net.norm(f"{layer}.post_attention_layernorm", x), net.inner))
    return net.finish(x)


def ministral3(config: Config) -> Graph:
    if config.get("rope_parameters") is None:
        config = config.overridden({"rope_parameters": _MINISTRAL3_ROPE})
    net = Decoder(config, _MINISTRAL3 | {"head_dim": 128, "rms_norm_eps": 1e-5})
    rope = rope_settings(net.config, 10_000.0)
    rotation = net.rotation(rope)
    beta, period = rope.number("llama_4_scaling_beta"), math.ceil(positive(rope, "original_max_position_embeddings"))
    if not period <= 1 << 40 or net.max_context > period * MAX_COUNT:
        raise Unsupported(rope, "this original_max_position_embeddings", ["one nearer to its context length"])
    sharpening = Steps(tuple(1 + beta * math.log1p(step) for step in range(net.max_context // period + 1)), period)

    x = net.tokens()
    for layer in net.layers:
        q, k, v = net.qkv(layer, net.norm(f"{layer}.input_layernorm", x))
        mixed = net.attention([net.scale(q, sharpening), k, v], rotation, net.window())
        x = net.add(x, net.attention_output(layer, mixed))
        x = net.add(x, net.mlp(layer, net.norm(f"{layer}.post_attention_layernorm", x)))
    return net.finish(x)

"""Qwen2 and 2.5, with biased projections, and the dense Qwen3, which normalises each query and key instead."""

from foredraft.checkpoint import Config
from foredraft.models.blocks import Decoder
from foredraft.models.graph import Graph
from foredraft.models.settings import sizes

_DEFAULTS = sizes(151_936, 4096, 22_016, 32, 32)
_DEFAULTS |= {"max_position_embeddings": 32_768, "num_key_value_heads": 32, "sliding_window": 4096}


def qwen2(config: Config) -> Graph:
    net = Decoder(config, _DEFAULTS)
    rotation = net.rotation()

    x = net.tokens()
    for layer, window in zip(net.layers, _windows(net), strict=True):
        qkv = net.qkv(layer, net.norm(f"{layer}.input_layernorm", x), bias=True)
        x = net.add(x, net.attention_output(layer, net.attention(qkv, rotation, window)))
        x = net.add(x, net.mlp(layer, net.norm(f"{layer}.post_attention_layernorm", x)))
    return net.finish(x)


def qwen3(config: Config) -> Graph:
    net = Decoder(config, _DEFAULTS | {"head_dim": 128})
    rotation, bias = net.rotation(), config.flag("attention_bias", default=False)

    x = net.tokens()
    for layer, window in zip(net.layers, _windows(net), strict=True):
        qkv = net.qk_norm(layer, net.qkv(layer, net.norm(f"{layer}.input_layernorm", x), bias=bias), net.head_dim)
        x = net.add(x, net.attention_output(layer, net.attention(qkv, rotation, window), bias=bias))
        x = net.add(x, net.mlp(layer, net.norm(f"{layer}.post_attention_layernorm", x)))
    return net.finish(x)


def _windows(net: Decoder) -> list[int | None]:
    slides = net.config.flag("use_sliding_window", default=False)
    first = net.config.integer("max_window_layers", default=28, minimum=0) if slides else 0
    return [net.window(kind) if slides else None for kind in net.layer_types(lambda index: index >= first)]

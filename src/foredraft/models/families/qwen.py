"""Qwen2 and 2.5, with biased projections, and Qwen3, dense and sparse, which normalises each query and key instead."""

from collections.abc import Callable

from foredraft.checkpoint import Config
from foredraft.models.blocks import Decoder
from foredraft.models.experts import mixture
from foredraft.models.graph import Graph, Value
from foredraft.models.settings import size, sizes

_DEFAULTS = sizes(151_936, 4096, 22_016, 32, 32)
_DEFAULTS |= {"max_position_embeddings": 32_768, "num_key_value_heads": 32, "sliding_window": 4096}
_SPARSE = sizes(151_936, 2048, 6144, 24, 32) | {"num_key_value_heads": 4, "num_experts": 128, "num_experts_per_tok": 8}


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
    return _qwen3(net, _windows(net), lambda index, layer, x: net.mlp(layer, x))


def qwen3_moe(config: Config) -> Graph:
    net = Decoder(config, _DEFAULTS | _SPARSE)
    sparse, normalized = sparse_layers(net), config.flag("norm_topk_prob", default=False)
    window = net.window() if config.flag("use_sliding_window", default=False) else None

    def feed_forward(index: int, layer: str, x: Value) -> Value:
        if not sparse[index]:
            return net.mlp(layer, x)
        inner = size(config, "moe_intermediate_size", default=768)
        return mixture(net, f"{layer}.mlp", f"{layer}.mlp.gate", x, inner, normalized=normalized)

    return _qwen3(net, [window] * len(net.layers), feed_forward)


def sparse_layers(net: Decoder) -> list[bool]:
    """Whether each layer has experts."""
    dense, step = net.config.get("mlp_only_layers") or [], net.config.integer("decoder_sparse_step", default=1)
    if not isinstance(dense, list):
        raise net.config.invalid("mlp_only_layers", "a list of layer numbers")
    any_experts = net.config.integer("num_local_experts", "num_experts", minimum=0) > 0
    return [any_experts and index not in dense and (index + 1) % step == 0 for index in range(len(net.layers))]


def _qwen3(net: Decoder, windows: list[int | None], feed_forward: Callable[[int, str, Value], Value]) -> Graph:
    rotation, bias = net.rotation(), net.config.flag("attention_bias", default=False)

    x = net.tokens()
    for index, (layer, window) in enumerate(zip(net.layers, windows, strict=True)):
        qkv = net.qk_norm(layer, net.qkv(layer, net.norm(f"{layer}.input_layernorm", x), bias=bias), net.head_dim)
        x = net.add(x, net.attention_output(layer, net.attention(qkv, rotation, window), bias=bias))
        x = net.add(x, feed_forward(index, layer, net.norm(f"{layer}.post_attention_layernorm", x)))
    return net.finish(x)


def _windows(net: Decoder) -> list[int | None]:
    slides = net.config.flag("use_sliding_window", default=False)
    first = net.config.integer("max_window_layers", default=28, minimum=0) if slides else 0
    return [net.window(kind) if slides else None for kind in net.layer_types(lambda index: index >= first)]

"""Llama 1 to 3, and SmolLM2."""

from foredraft.checkpoint import Config
from foredraft.models.blocks import Decoder
from foredraft.models.graph import Graph


def llama(config: Config) -> Graph:
    net = Decoder(config, {})
    bias, mlp_bias = config.flag("attention_bias", default=False), config.flag("mlp_bias", default=False)
    rotation = net.rotation()

    x = net.tokens()
    for layer in net.layers:
        qkv = net.qkv(layer, net.norm(f"{layer}.input_layernorm", x), bias=bias)
        x = net.add(x, net.attention_output(layer, net.attention(qkv, rotation), bias=bias))
        x = net.add(x, net.mlp(layer, net.norm(f"{layer}.post_attention_layernorm", x), bias=mlp_bias))
    return net.finish(x)

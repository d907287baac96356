"""Gemma 3: a norm before and after each block, and five sliding layers to each full one."""

import math

from foredraft.checkpoint import Config
from foredraft.models.blocks import ZeroCentredDecoder
from foredraft.models.graph import Graph
from foredraft.models.rope import rope_settings_by_layer_type
from foredraft.models.settings import FULL, SLIDING, optional_positive, positive, sizes

DEFAULTS = sizes(262_208, 2304, 9216, 26, 8) | {  # published multimodal configs leave out whatever equals these
    "num_key_value_heads": 4,
    "head_dim": 256,
    "hidden_activation": "gelu_pytorch_tanh",
    "max_position_embeddings": 131_072,
    "sliding_window": 4096,
    "tie_word_embeddings": True,
}


def gemma3(config: Config) -> Graph:
    net, bias = ZeroCentredDecoder(config, DEFAULTS), config.flag("attention_bias", default=False)
    thetas = {FULL: positive(config, "rope_theta", 1e6), SLIDING: positive(config, "rope_local_base_freq", 1e4)}
    rotations = {kind: net.rotation(rope) for kind, rope in rope_settings_by_layer_type(net.config, thetas).items()}
    pattern = 6 if config.get("layer_types") else config.integer("sliding_window_pattern", default=6)
    scale = positive(config, "query_pre_attn_scalar", 256) ** -0.5

    x = net.scale(net.tokens(), math.sqrt(net.width))
    for layer, kind in zip(net.layers, net.layer_types(lambda index: (index + 1) % pattern != 0), strict=True):
        qkv = net.qk_norm(layer, net.qkv(layer, net.norm(f"{layer}.input_layernorm", x), bias=bias), net.head_dim)
        attended = net.attention_output(layer, net.attention(qkv, rotations[kind], net.window(kind), scale), bias=bias)
        x = net.add(x, net.norm(f"{layer}.post_attention_layernorm", attended))
        fed = net.mlp(layer, net.norm(f"{layer}.pre_feedforward_layernorm", x))
        x = net.add(x, net.norm(f"{layer}.post_feedforward_layernorm", fed))
    return net.finish(x, optional_positive(config, "final_logit_softcapping"))

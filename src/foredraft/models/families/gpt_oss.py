"""gpt-oss: experts with a clamped activation, and attention with sinks, where every other layer slides."""

from foredraft.checkpoint import Config
from foredraft.models.blocks import Decoder
from foredraft.models.experts import mixture
from foredraft.models.graph import Graph, Vector
from foredraft.models.rope import rope_settings
from foredraft.models.settings import positive, sizes

_DEFAULTS = sizes(201_088, 2880, 2880, 36, 64) | {
    "num_key_value_heads": 8,
    "head_dim": 64,
    "num_experts": 128,
    "num_experts_per_tok": 4,
    "sliding_window": 128,
    "max_position_embeddings": 131_072,
    "rms_norm_eps": 1e-5,
}
_ROPE = {"rope_type": "yarn", "factor": 32.0, "truncate": False, "original_max_position_embeddings": 4096}


def gpt_oss(config: Config) -> Graph:
    if config.get("rope_parameters") is None:
        config = config.overridden({"rope_parameters": _ROPE})
    net, bias = (
        Decoder(config.overridden({"hidden_act": "silu"}), _DEFAULTS),
        config.flag("attention_bias", default=True),
    )
    rotation = net.rotation(rope_settings(net.config, 150_000.0))
    clamp = positive(config, "swiglu_alpha", 1.702), positive(config, "swiglu_limit", 7.0)

    x = net.tokens()
    for layer, kind in zip(net.layers, net.layer_types(lambda index: index % 2 == 0), strict=True):
        qkv = net.qkv(layer, net.norm(f"{layer}.input_layernorm", x), bias=bias)
        mixed = net.attention(qkv, rotation, net.window(kind), sinks=Vector(((f"{layer}.self_attn.sinks", net.heads),)))
        x = net.add(x, net.attention_output(layer, mixed, bias=bias))
        normed = net.norm(f"{layer}.post_attention_layernorm", x)
        x = net.add(x, mixture(net, f"{layer}.mlp", f"{layer}.mlp.router", normed, net.inner, bias=True, clamp=clamp))
    return net.finish(x)

"""OLMo 2 and 3, which normalise each block's output rather than its input. OLMo 3 adds sliding windows."""

from collections.abc import Mapping

from foredraft.checkpoint import Config
from foredraft.models.blocks import Decoder
from foredraft.models.graph import Graph, Rotation
from foredraft.models.rope import rope_settings_by_layer_type
from foredraft.models.settings import FULL, SLIDING, positive

_DEFAULTS = {"vocab_size": 50_304, "rms_norm_eps": 1e-5}


def olmo2(config: Config) -> Graph:
    net = Decoder(config, _DEFAULTS)
    return _olmo(net, [FULL] * len(net.layers), {FULL: net.rotation()})


def olmo3(config: Config) -> Graph:
    net = Decoder(config, _DEFAULTS | {"sliding_window": 4096})
    # In transformers, a top-level theta reaches the full layers alone.
    ropes = rope_settings_by_layer_type(net.config, {FULL: positive(config, "rope_theta", 5e5), SLIDING: 5e5})
    kinds = net.layer_types(lambda index: (index + 1) % 4 != 0)
    return _olmo(net, kinds, {kind: net.rotation(rope) for kind, rope in ropes.items()})


def _olmo(net: Decoder, kinds: list[str], rotations: Mapping[str, Rotation]) -> Graph:
    bias = net.config.flag("attention_bias", default=False)
    x = net.tokens()
    for layer, kind in zip(net.layers, kinds, strict=True):
        qkv = net.qk_norm(layer, net.qkv(layer, x, bias=bias), size=None)
        attended = net.attention_output(layer, net.attention(qkv, rotations[kind], net.window(kind)), bias=bias)
        x = net.add(x, net.norm(f"{layer}.post_attention_layernorm", attended))
        x = net.add(x, net.norm(f"{layer}.post_feedforward_layernorm", net.mlp(layer, x)))
    return net.finish(x)

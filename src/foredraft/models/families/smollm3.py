"""SmolLM3: Llama with no position embedding in every fourth layer."""

from foredraft.checkpoint import Config
from foredraft.models.blocks import Decoder
from foredraft.models.graph import Graph
from foredraft.models.rope import rope_settings
from foredraft.models.settings import sizes

_DEFAULTS = {"max_position_embeddings": 32_768, "num_key_value_heads": 4, "tie_word_embeddings": True}


def smollm3(config: Config) -> Graph:
    net = Decoder(config, sizes(128_256, 2048, 11_008, 36, 16) | _DEFAULTS)
    bias, mlp_bias = config.flag("attention_bias", default=False), config.flag("mlp_bias", default=False)
    rotation, rotates = net.rotation(rope_settings(net.config, 2e6)), _rotating_layers(config, len(net.layers))
    slides = config.flag("use_sliding_window", default=False)
    kinds = net.layer_types(lambda index: slides and not rotates[index])

    x = net.tokens()
    for layer, rotated, kind in zip(net.layers, rotates, kinds, strict=False):
        qkv = net.qkv(layer, net.norm(f"{layer}.input_layernorm", x), bias=bias)
        mixed = net.attention(qkv, rotation if rotated else None, net.window(kind))
        x = net.add(x, net.attention_output(layer, mixed, bias=bias))
        x = net.add(x, net.mlp(layer, net.norm(f"{layer}.post_attention_layernorm", x), bias=mlp_bias))
    return net.finish(x)


def _rotating_layers(config: Config, layers: int) -> list[bool]:
    listed = config.get("no_rope_layers")  # despite the name, 1 means that the layer has rope
    if listed is None:
        interval = config.integer("no_rope_layer_interval", default=4)
        return [(index + 1) % interval != 0 for index in range(layers)]
    if not (isinstance(listed, list) and len(listed) >= layers and all(entry in (0, 1) for entry in listed)):
        raise config.invalid("no_rope_layers", f"0 or 1 for each of the {layers} layers")
    return [bool(entry) for entry in listed]

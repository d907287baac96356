"""Granite 3 and the attention-only Granite 4: Llama with four constant multipliers."""

from collections.abc import Callable

from foredraft.checkpoint import Config
from foredraft.models.blocks import Decoder
from foredraft.models.graph import Graph, Value
from foredraft.models.settings import FULL, Unsupported, constant, size


def granite3(config: Config) -> Graph:
    net, bias = Decoder(config, {}), config.flag("mlp_bias", default=False)
    return _granite(net, lambda layer, x: net.mlp(layer, x, bias=bias), rotates=True)


def granite4(config: Config) -> Graph:
    types = config.get(config.spelling("layers_block_type", "layer_types"))
    if not isinstance(types, list) or any(kind not in ("attention", FULL) for kind in types):
        raise Unsupported(config, "Granite with Mamba layers", ["attention in every layer"])
    if config.integer("num_local_experts", default=8, minimum=0):
        raise Unsupported(config, "Granite with experts", ["dense layers"])
    inner = size(config, "shared_intermediate_size", default=1024)
    net = Decoder(config.overridden({"intermediate_size": inner}), {})  # the config's own is the experts', and may be 0

    def mlp(layer: str, x: Value) -> Value:
        return net.fused_mlp(f"{layer}.shared_mlp.input_linear", f"{layer}.shared_mlp.output_linear", x, inner)

    return _granite(net, mlp, rotates=config.text("position_embedding_type", default="") == "rope")


def _granite(net: Decoder, mlp: Callable[[str, Value], Value], *, rotates: bool) -> Graph:
    keys = ("embedding_multiplier", "attention_multiplier", "residual_multiplier", "logits_scaling")
    embedding, attention, residual, logits = (constant(net.config, key, 1.0) for key in keys)
    rotation, bias = net.rotation() if rotates else None, net.config.flag("attention_bias", default=False)

    x = net.scale(net.tokens(), embedding)
    for layer in net.layers:
        qkv = net.qkv(layer, net.norm(f"{layer}.input_layernorm", x), bias=bias)
        x = net.add(x, net.attention_output(layer, net.attention(qkv, rotation, scale=attention), bias=bias), residual)
        x = net.add(x, mlp(layer, net.norm(f"{layer}.post_attention_layernorm", x)), residual)
    return net.logits(net.scale(net.norm("norm", x), 1 / logits))  # the same as dividing every logit, and less work

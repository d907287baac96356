"""Gemma 4: Gemma 3 with a head size for each layer, shared keys and values, and per-layer embeddings or experts."""

import dataclasses
import math

from foredraft.checkpoint import Config
from foredraft.models.blocks import Decoder
from foredraft.models.experts import expert_counts
from foredraft.models.families import gemma3
from foredraft.models.graph import Graph, KeyValues, Rotation, Value, Vector
from foredraft.models.rope import rope_settings_by_layer_type
from foredraft.models.settings import FULL, MAX_COUNT, SLIDING, Unsupported, optional_positive, positive, size

_DEFAULTS = gemma3.DEFAULTS | {"vocab_size": 262_144, "num_hidden_layers": 30, "sliding_window": 512}
_ROPES = {
    FULL: {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6},
    SLIDING: {"rope_theta": 1e4},
}
_PER_LAYER_KEYS = ("head_dim", "num_key_value_heads")


def decoder(config: Config) -> tuple[Decoder, list[str]]:
    """The builder, and each layer's type."""
    # In this family, transformers takes rope_scaling as another name for the whole of rope_parameters.
    ropes = config.get("rope_scaling") or config.get("rope_parameters") or _ROPES
    net = Decoder(
        config.overridden({"rope_parameters": ropes, "rope_scaling": None, "num_local_experts": None}), _DEFAULTS
    )
    return net, [*net.layer_types(lambda index: (index + 1) % 6 != 0)[:-1], FULL]


def gemma4(config: Config) -> Graph:
    net, kinds = decoder(config)
    first_sharing = len(kinds) - config.integer("num_kv_shared_layers", default=0, minimum=0)
    if first_sharing < 1 or set(kinds[:first_sharing]) != set(kinds):
        raise config.invalid("num_kv_shared_layers", "few enough that a layer of each type keeps its own keys")
    wide = 2 * net.inner if config.flag("use_double_wide_mlp", default=False) else net.inner

    x = net.scale(net.tokens(), math.sqrt(net.width))
    layer_inputs = _per_layer_inputs(net, x)
    states: dict[str, KeyValues] = {}
    for index, (layer, kind, own) in enumerate(zip(net.layers, kinds, layer_configs(net, kinds), strict=True)):
        shared = states[kind] if index >= first_sharing else None
        attended, states[kind] = _attention(net, own, layer, kind, net.norm(f"{layer}.input_layernorm", x), shared)
        x = net.add(x, net.norm(f"{layer}.post_attention_layernorm", attended))
        fed = net.mlp(layer, net.norm(f"{layer}.pre_feedforward_layernorm", x), inner=wide if shared else net.inner)
        if config.flag("enable_moe_block", default=False):
            fed = net.add(net.norm(f"{layer}.post_feedforward_layernorm_1", fed), _experts(net, layer, x))
        x = net.add(x, net.norm(f"{layer}.post_feedforward_layernorm", fed))
        if layer_inputs:
            gate = net.linear(f"{layer}.per_layer_input_gate", x, layer_inputs[index].width)
            gated = net.activate(gate, net.activation, layer_inputs[index])
            added = net.linear(f"{layer}.per_layer_projection", gated, net.width)
            x = net.add(x, net.norm(f"{layer}.post_per_layer_input_norm", added))
        x = net.scale(x, Vector(((f"{layer}.layer_scalar", 1),)))

    # The layers that share still have keys and values of their own in published checkpoints.
    net.naming = dataclasses.replace(net.naming, unused=rf"{net.naming.unused}|self_attn\.[kv]_(proj|norm)\.")
    return net.finish(x, optional_positive(config, "final_logit_softcapping"))


def gemma4_unified(config: Config) -> Graph:
    config = config.with_defaults({"max_position_embeddings": 262_144, "sliding_window": 1024})
    return gemma4(config.overridden({"hidden_size_per_layer_input": 0, "enable_moe_block": False}))


def rotation_of(net: Decoder, config: Config, kind: str, head_dim: int) -> Rotation:
    theta = positive(config, "rope_theta", 1e6 if kind == FULL else 1e4)
    return net.rotation(rope_settings_by_layer_type(config, {kind: theta})[kind], head_dim)


def _attention(
    net: Decoder, config: Config, layer: str, kind: str, x: Value, shared: KeyValues | None
) -> tuple[Value, KeyValues]:
    name, bias = f"{layer}.self_attn", config.flag("attention_bias", default=False)
    kv_heads, head_dim = net.head_shape(config)
    if shared and (shared.heads, shared.head_dim) != (kv_heads, head_dim):
        raise config.invalid("per_layer_config", "the same for layers that share their keys")
    rotation = rotation_of(net, config, kind, head_dim)
    keys_are_values = kind == FULL and config.flag("attention_k_eq_v", default=False)
    parts = "q" if shared else "qk" if keys_are_values else "qkv"
    widths = {f"{name}.{part}_proj": (net.heads if part == "q" else kv_heads) * head_dim for part in parts}
    q, *kv = net.linears(widths, x, bias=bias)
    if not (state := shared):
        keys = net.rope(net.norm(f"{name}.k_norm", kv[0], head_dim), rotation)
        state = net.store(keys, net.norm(None, kv[-1], head_dim), head_dim, net.window(kind))
    mixed = net.attend(net.rope(net.norm(f"{name}.q_norm", q, head_dim), rotation), state, scale=1.0)
    return net.attention_output(layer, mixed, bias=bias), state


def _experts(net: Decoder, layer: str, x: Value) -> Value:
    (experts, chosen), inner = expert_counts(net, "top_k_experts"), size(net.config, "moe_intermediate_size")
    routed = net.scale(net.rms_norm(Vector(((f"{layer}.router.scale", net.width),)), x, net.epsilon), net.width**-0.5)
    scores = net.linear(f"{layer}.router.proj", routed, experts, role="gate")
    normed, factor = (
        net.norm(f"{layer}.pre_feedforward_layernorm_2", x),
        Vector(((f"{layer}.router.per_expert_scale", experts),)),
    )
    mixed = net.experts(f"{layer}.experts", normed, scores, inner, chosen, activation=net.activation, factor=factor)
    return net.norm(f"{layer}.post_feedforward_layernorm_2", mixed)


def _per_layer_inputs(net: Decoder, x: Value) -> list[Value]:
    """A small vector for each layer: a blend of the token's own table entry and a projection of its embedding."""
    key, layers = "hidden_size_per_layer_input", len(net.layers)
    if net.config.has(key) and not net.config.get(key):
        return []
    if size(net.config, "vocab_size_per_layer_input", default=262_144) != net.vocab_size:
        raise Unsupported(net.config, "a per-layer embedding of another vocabulary", ["one vocabulary"])
    width = size(net.config, key, default=256, limit=MAX_COUNT)
    projected = net.scale(net.linear("per_layer_model_projection", x, layers * width), 1 / math.sqrt(net.width))
    normed = net.norm("per_layer_projection_norm", projected, width)
    both = net.add(normed, net.embed("embed_tokens_per_layer", layers * width), math.sqrt(width))
    return net.scale(both, math.sqrt(0.5)).split(*[width] * layers)


def layer_configs(net: Decoder, kinds: list[str]) -> list[Config]:
    """Each layer's own view of the config. Earlier configs give the full layers' sizes under `global` keys."""
    config = net.config
    if not config.has("per_layer_config"):
        full = {"head_dim": size(config, "global_head_dim", default=512, limit=MAX_COUNT)}
        if config.flag("attention_k_eq_v", default=False):
            full["num_key_value_heads"] = size(config, "num_global_key_value_heads", default=net.kv_heads)
        return [config.overridden(full) if kind == FULL else config for kind in kinds]
    listed, configs = config.section("per_layer_config"), [config] * len(kinds)
    for key in listed.keys():  # noqa: SIM118 (it is no dictionary)
        if not (key.isdecimal() and len(key) < 9 and int(key) < len(kinds)):
            raise config.invalid("per_layer_config", "an object whose keys are layer numbers")
        if others := set(listed.section(key).keys()).difference(_PER_LAYER_KEYS):
            raise Unsupported(config, f"a layer with its own {min(others)!r}", ["only head sizes by layer"])
        configs[int(key)] = config.overridden(listed.get(key) or {})
    return configs

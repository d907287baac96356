"""DFlash (Chen et al. 2026): Qwen3 layers that fill in a masked block, with the target's rows as their earlier keys."""

from __future__ import annotations

import math
from collections.abc import Container

from foredraft.checkpoint import Config
from foredraft.models.blocks import Decoder
from foredraft.models.graph import KeyValues, Matrix, Value
from foredraft.models.heads.head import Head, Target, inputs_after
from foredraft.models.settings import FULL, SLIDING, Unsupported, size

_LONGEST_BLOCK = 64
_LATER_FEATURES: tuple[str, ...] = ("conv_kernel_size", "selector_rank", "attention_value_scale", "use_swa")
_LATER_FEATURES += ("projector_type", "markov_rank", "shift_label", "sample_from_anchor")


def dflash(config: Config, target: Target, tensors: Container[str]) -> Head:
    own = config.section("dflash_config")
    config = config.overridden({key: own.get(key) for key in own.keys()})  # noqa: SIM118 (it is no dictionary)
    if later := [key for key in _LATER_FEATURES if config.get(key)]:
        raise Unsupported(config, f"a DFlash head with {later[0]}", ["the first version's layers"])
    graft, net = (Decoder(config, {"head_dim": 128}) for _ in range(2))
    layers = config.integer("num_target_layers", default=None)
    if layers == target.layers + 1:  # some count the embeddings too
        layers = target.layers
    target.check(config, width=net.width, vocab_size=net.vocab_size, layers=layers)
    kinds, bias = net.layer_types(lambda index: False), config.flag("attention_bias", default=False)
    is_causal = config.flag("is_causal", "causal", default=None)
    if is_causal is False and SLIDING in kinds:
        raise Unsupported(config, "a sliding window that looks ahead", ["causal sliding layers"])
    if (mask := config.integer("mask_token_id", minimum=0)) >= net.vocab_size:
        raise config.invalid("mask_token_id", "a token of the vocabulary")

    def store(net: Decoder, layer: str, kind: str, x: Value) -> KeyValues:
        width = net.kv_heads * net.head_dim
        keys, values = net.linears({f"{layer}.self_attn.{part}_proj": width for part in "kv"}, x, bias=bias)
        keys = net.rope(net.norm(f"{layer}.self_attn.k_norm", keys, net.head_dim), net.rotation())
        return net.store(keys, values, net.head_dim, net.window(kind))

    graft.serve(target.graph, grafted=True)
    tapped = graft.join(*target.hidden_at(config, _read_layers(config, target.layers, len(net.layers))))
    context = graft.norm("draft.hidden_norm", graft.linear("draft.fc", tapped, net.width))

    net.serve(target.graph, grafted=False)
    embeddings = target.embeddings
    if "draft.embed_tokens.weight" in tensors:
        embeddings = Matrix((("draft.embed_tokens.weight", net.vocab_size),), net.width, "tokens")
    usual_scale = math.sqrt(net.width) if target.config.model_type.startswith("gemma") else 1.0
    x = net.scale(net.look_up(embeddings), config.number("input_embedding_scale", default=usual_scale))
    for layer, kind in zip((f"draft.{layer}" for layer in net.layers), kinds, strict=True):
        store(graft, layer, kind, context)
        normed = net.norm(f"{layer}.input_layernorm", x)
        state = store(net, layer, kind, normed)
        queries = net.linear(f"{layer}.self_attn.q_proj", normed, net.heads * net.head_dim, bias=bias)
        queries = net.rope(net.norm(f"{layer}.self_attn.q_norm", queries, net.head_dim), net.rotation())
        mixed = net.attend(queries, state, sight="block" if kind == FULL and not is_causal else "causal")
        x = net.add(x, net.attention_output(layer, mixed, bias=bias))
        x = net.add(x, net.mlp(layer, net.norm(f"{layer}.post_attention_layernorm", x)))
    x = net.scale(net.norm("draft.norm", x), config.number("output_multiplier", default=1.0))
    cap = max(config.number("final_logit_softcapping", default=0.0), 0) or None
    if (length := size(config, "block_size", default=16, limit=_LONGEST_BLOCK)) < 2:
        raise config.invalid("block_size", "at least 2")
    step = net.logits(x, cap, target.output_for(net, tensors))
    return Head(graft.graft_onto(target.graph), step, (mask,) * (length - 1))


def _read_layers(config: Config, target_layers: int, own_layers: int) -> object:
    """By default they are evenly spread."""
    spread = [round(1 + i * (target_layers - 4) / max(own_layers - 1, 1)) for i in range(own_layers)]
    return inputs_after(config.get("target_layer_ids") or (spread if own_layers > 1 else [target_layers // 2]))

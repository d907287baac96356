"""EAGLE-3 (Li et al. 2025), as SpecForge and speculators save it: one layer over three of the target's."""

from __future__ import annotations

from collections.abc import Container

from foredraft.checkpoint import Config
from foredraft.models.blocks import Decoder
from foredraft.models.graph import KeyValues, Matrix, Value
from foredraft.models.heads.head import Head, Target, chained, inputs_after
from foredraft.models.settings import SLIDING, Unsupported, size

_LAYER = "draft.layers.0"
_LAYERS_KEY = "eagle_aux_hidden_state_layer_ids"
_LAYER_DEFAULTS = {"llama": {}, "qwen3": {"head_dim": 128}}


def eagle3(config: Config, target: Target, tensors: Container[str]) -> Head:
    is_speculators = config.has("transformer_layer_config")
    own = config.section("transformer_layer_config") if is_speculators else config
    own = own.overridden({"draft_vocab_size": config.get("draft_vocab_size")})
    family = own.text("model_type", default="qwen3") if is_speculators else "llama"
    if family not in _LAYER_DEFAULTS:
        raise Unsupported(config, f"an EAGLE-3 layer of {family!r:.40}", _LAYER_DEFAULTS)

    def new() -> Decoder:
        return Decoder(own, _LAYER_DEFAULTS[family])

    def flag(key: str, default: bool = False) -> bool:
        return config.flag(key, default=default)

    sizes = new()
    if len(sizes.layers) != 1:
        raise Unsupported(config, f"an EAGLE-3 head of {len(sizes.layers)} layers", ["one"])
    target.check(config, width=size(config, "target_hidden_size", default=sizes.width), vocab_size=sizes.vocab_size)
    layers = config.get(_LAYERS_KEY) or inputs_after(config.section("eagle_config").get(_LAYERS_KEY))
    tapped = target.hidden_at(config, layers or [2, target.layers // 2, target.layers - 3])
    embeddings = target.embeddings
    if sizes.width != target.width or (flag("embed_requires_grad") and "draft.embed_tokens.weight" in tensors):
        embeddings = Matrix((("draft.embed_tokens.weight", sizes.vocab_size),), sizes.width, "tokens")
    window = sizes.window() if own.get("layer_types") == [SLIDING] else None
    bias = own.flag("attention_bias", default=False)

    def hidden(net: Decoder) -> Value:
        x = net.join(*[net.norm(f"draft.fc_norm.{i}", x) if flag("fc_norm") else x for i, x in enumerate(tapped)])
        return net.linear("draft.fc", net.norm("draft.input_norm", x) if flag("norm_before_fc") else x, net.width)

    def forward(net: Decoder, rows: KeyValues) -> tuple[Value, Value]:
        embedded = net.look_up(embeddings)
        x = net.previous(rows, embedded)
        normed = net.norm(f"{_LAYER}.hidden_norm", x)
        qkv = net.qkv(_LAYER, net.join(net.norm(f"{_LAYER}.input_layernorm", embedded), normed), bias=bias)
        qkv = net.qk_norm(_LAYER, qkv, net.head_dim) if family == "qwen3" else qkv
        attended = net.attention_output(_LAYER, net.attention(qkv, net.rotation(), window), bias=bias)
        x = net.add(normed if flag("norm_before_residual") else x, attended)
        fed = net.norm(f"{_LAYER}.post_attention_layernorm", x)
        x = net.add(x, net.mlp(_LAYER, fed, bias=own.flag("mlp_bias", default=False)))
        if not is_speculators:  # the two give this key different meanings
            return x, net.norm("draft.norm", x) if flag("norm_output", True) else x
        normed = net.norm("draft.norm", x)
        return normed if flag("norm_output") else x, normed

    return chained(target, new, hidden, forward, target.output_for(sizes, tensors))

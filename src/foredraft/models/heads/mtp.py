"""Multi-token prediction: one more layer of the target's own kind, as Qwen3.5 and Qwen3-Next are published with."""

from __future__ import annotations

from collections.abc import Container

from foredraft.checkpoint import Checkpoint, Config
from foredraft.errors import ModelError
from foredraft.models.blocks import Decoder
from foredraft.models.families import qwen3_5, text_config
from foredraft.models.graph import KeyValues, Value
from foredraft.models.heads.head import Head, Target, chained


def has_mtp(checkpoint: Checkpoint) -> bool:
    """The tensors decide: transformers drops them when it saves a model, and keeps the config's key."""
    if text_config(checkpoint.config).model_type not in qwen3_5.PARTS:
        return False
    with checkpoint.weights() as weights:
        return "mtp.fc.weight" in weights or "model.mtp.fc.weight" in weights


def mtp(config: Config, target: Target, tensors: Container[str]) -> Head:
    """Its sizes are the target's. A checkpoint with several such layers uses the first at every depth."""
    if target.config.model_type not in qwen3_5.PARTS:
        raise ModelError(f"{target.config.source} is not of a family with MTP layers; choose another draft")
    own = config.section("text_config") if config.get("text_config") else config
    width, vocab_size = own.integer("hidden_size", default=0), own.integer("vocab_size", default=0)
    target.check(config, width=width or target.width, vocab_size=vocab_size or target.graph.vocab_size)
    if "draft.fc.weight" in tensors:
        raise ModelError(f"{config.source} is in MLX's layout, whose norms differ; use the MTP layer's GGUF file")
    name = "draft.mtp"
    layer, feed_forwards = f"{name}.layers.0", {}

    def new() -> Decoder:
        net, feed_forward = qwen3_5.PARTS[target.config.model_type](target.config)
        feed_forwards[net] = feed_forward
        return net

    def forward(net: Decoder, rows: KeyValues) -> tuple[Value, Value]:
        embedded = net.look_up(target.embeddings)
        hidden = net.norm(f"{name}.pre_fc_norm_hidden", net.previous(rows, embedded))
        x = net.linear(f"{name}.fc", net.join(net.norm(f"{name}.pre_fc_norm_embedding", embedded), hidden), net.width)
        normed = net.norm(f"{layer}.input_layernorm", x)
        x = net.add(x, qwen3_5.gated_attention(net, layer, normed, qwen3_5.rotation_of(net)))
        x = net.add(x, feed_forwards[net](target.layers - 1, layer, net.norm(f"{layer}.post_attention_layernorm", x)))
        x = net.norm(f"{name}.norm", x)
        return x, x

    return chained(target, new, lambda net: target.hidden[-1], forward, target.graph.head)

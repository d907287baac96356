"""Gemma 4's assistant: a few narrow layers that attend to the target's own keys and values, and store none."""

from __future__ import annotations

import math
from collections.abc import Container

from foredraft.checkpoint import Config
from foredraft.models.families import gemma4
from foredraft.models.graph import Matrix, Vector
from foredraft.models.heads.head import Head, Target
from foredraft.models.settings import FULL, size


def assistant(config: Config, target: Target, tensors: Container[str]) -> Head:
    """Every token is scored, as in llama.cpp. The checkpoint's centroids, which choose among them, are not read."""
    net, kinds = gemma4.decoder(config.section("text_config"))
    target.check(config, width=size(config, "backbone_hidden_size", default=1536), vocab_size=net.vocab_size)
    if not target.config.model_type.startswith("gemma4"):
        raise target.mismatch(config, "it expects Gemma 4")
    # The last of each kind. States come in the order of the layers, and those that share keys come after them all.
    states = dict(zip(gemma4.decoder(target.config)[1], target.graph.states, strict=False))

    graft, _ = gemma4.decoder(target.config)
    graft.serve(target.graph, grafted=True)
    graft.remember(target.hidden[-1], graft.hidden_rows(target.width), every_row=False)

    net.serve(target.graph, grafted=False)
    rows, embedded = net.hidden_rows(target.width), net.scale(net.look_up(target.embeddings), math.sqrt(target.width))
    x = net.linear("draft.pre_projection", net.join(embedded, net.previous(rows, embedded)), net.width)
    for layer, kind, own in zip(net.layers, kinds, gemma4.layer_configs(net, kinds), strict=True):
        layer, head_dim, state = f"draft.{layer}", net.head_shape(own)[1], states.get(kind)
        if state is None or state.head_dim != head_dim or net.heads % state.heads or state.window == 1:
            raise target.mismatch(config, f"their {'full' if kind == FULL else 'sliding'} layers' heads differ")
        name, bias = f"{layer}.self_attn", own.flag("attention_bias", default=False)
        queries = net.linear(f"{name}.q_proj", net.norm(f"{layer}.input_layernorm", x), net.heads * head_dim, bias=bias)
        rotation = gemma4.rotation_of(net, own, kind, head_dim)
        queries = net.rope(net.norm(f"{name}.q_norm", queries, head_dim), rotation, at_root=True)
        attended = net.attention_output(layer, net.attend(queries, state, scale=1.0, sight="text"), bias=bias)
        x = net.add(x, net.norm(f"{layer}.post_attention_layernorm", attended))
        fed = net.mlp(layer, net.norm(f"{layer}.pre_feedforward_layernorm", x))
        x = net.add(x, net.norm(f"{layer}.post_feedforward_layernorm", fed))
        x = net.scale(x, Vector(((f"{layer}.layer_scalar", 1),)))
    x = net.norm("draft.norm", x)
    net.remember(net.linear("draft.post_projection", x, target.width), rows)
    table = "draft.lm_head.weight" if "draft.lm_head.weight" in tensors else "draft.embed_tokens.weight"
    output = Matrix(((table, net.vocab_size),), net.width, "tokens")
    return Head(graft.graft_onto(target.graph), net.logits(x, head=output))

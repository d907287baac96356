"""Phi-3, Phi-3.5 and Phi-4: Llama with fused projections, and a rope that may turn only part of each head."""

from foredraft.checkpoint import Config
from foredraft.models.blocks import Decoder
from foredraft.models.graph import Graph
from foredraft.models.rope import rope_settings, rope_type
from foredraft.models.settings import sizes

_DEFAULTS = {"max_position_embeddings": 4096, "original_max_position_embeddings": 4096, "rms_norm_eps": 1e-5}


def phi3(config: Config) -> Graph:
    net = Decoder(config, sizes(32_064, 3072, 8192, 32, 32) | _DEFAULTS)
    rope = rope_settings(net.config, 10_000.0)
    if rope_type(rope) in ("su", "yarn"):  # LongRoPE's earlier names in this family
        rope = rope.overridden({"rope_type": "longrope"})
    rotation = net.partial_rotation(rope)
    widths = [heads * net.head_dim for heads in (net.heads, net.kv_heads, net.kv_heads)]

    x = net.tokens()
    for layer in net.layers:
        qkv = net.linear(f"{layer}.self_attn.qkv_proj", net.norm(f"{layer}.input_layernorm", x), sum(widths))
        x = net.add(x, net.attention_output(layer, net.attention(qkv.split(*widths), rotation, net.window())))
        normed = net.norm(f"{layer}.post_attention_layernorm", x)
        x = net.add(x, net.fused_mlp(f"{layer}.mlp.gate_up_proj", f"{layer}.mlp.down_proj", normed, net.inner))
    return net.finish(x)

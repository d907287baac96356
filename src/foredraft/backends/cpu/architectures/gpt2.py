"""GPT-2: learnt positions, layer norm, and weights stored transposed."""

from __future__ import annotations

from foredraft.backends.cpu.architectures import settings
from foredraft.backends.cpu.architectures.settings import MAX_COUNT, size
from foredraft.backends.cpu.plan import Plan
from foredraft.checkpoint import Config


def gpt2(config: Config) -> Plan:
    if config.flag("add_cross_attention", default=False):
        raise settings.unsupported(config, "cross-attention", ["a decoder alone"])
    width = size(config, "n_embd", "hidden_size", default=768)
    heads = size(config, "n_head", "num_attention_heads", default=12, limit=MAX_COUNT)
    if width % heads or width // heads > MAX_COUNT:
        raise config.invalid("n_head", f"a divisor of the width, {width}, that leaves heads of at most {MAX_COUNT}")
    inner = size(config, "n_inner", default=4 * width)
    epsilon = settings.positive(config, "layer_norm_epsilon", 1e-5)
    activation = settings.activation(config, "activation_function", "gelu_new")
    scale = (width // heads) ** -0.5 if config.flag("scale_attn_weights", default=True) else 1.0
    scale_by_layer = config.flag("scale_attn_by_inverse_layer_idx", default=False)

    plan = Plan(
        vocab_size=size(config, "vocab_size", default=50_257),
        max_context=size(config, "n_positions", "max_position_embeddings", default=1024),
        layers=size(config, "n_layer", "num_hidden_layers", default=12, limit=MAX_COUNT),
        kv_heads=heads,
        head_dim=width // heads,
        prefix="transformer.",
        ignored=(".attn.bias", ".attn.masked_bias"),
        tied=("wte.weight", "lm_head.weight") if config.flag("tie_word_embeddings", default=True) else None,
    )
    residual, normed, mixed = plan.buffer(width), plan.buffer(width), plan.buffer(width)
    qkv, hidden = plan.buffer(3 * width), plan.buffer(inner)

    plan.embed_tokens("wte.weight", residual)
    plan.add_position_embedding("wpe.weight", residual)
    for layer in range(plan.layers):
        block = f"h.{layer}"
        plan.layer_norm(f"{block}.ln_1", residual, normed, epsilon)
        plan.linear(f"{block}.attn.c_attn", normed, qkv, bias=True, transposed=True)
        plan.attention(layer, qkv, mixed, residual=residual, scale=scale / (layer + 1) if scale_by_layer else scale)
        plan.linear(f"{block}.attn.c_proj", mixed, residual, bias=True, transposed=True, add=True)

        plan.layer_norm(f"{block}.ln_2", residual, normed, epsilon)
        plan.linear(f"{block}.mlp.c_fc", normed, hidden, bias=True, transposed=True)
        plan.activate(hidden, hidden, activation)
        plan.linear(f"{block}.mlp.c_proj", hidden, residual, bias=True, transposed=True, add=True)
    plan.layer_norm("ln_f", residual, normed, epsilon)
    plan.head("lm_head.weight", normed)
    return plan

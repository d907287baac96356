"""GPT-2: learnt positions, layer norm, and weights stored transposed."""

from functools import partial

from foredraft.checkpoint import Config
from foredraft.models import settings
from foredraft.models.builder import GraphBuilder
from foredraft.models.graph import Graph, Naming
from foredraft.models.settings import MAX_COUNT, Unsupported, size


def gpt2(config: Config) -> Graph:
    if config.flag("add_cross_attention", default=False):
        raise Unsupported(config, "cross-attention", ["a decoder alone"])
    # Where a config has both spellings, transformers takes the one that other families use.
    width = size(config, "hidden_size", "n_embd", default=768)
    heads = size(config, "num_attention_heads", "n_head", default=12, limit=MAX_COUNT)
    if width % heads or width // heads > MAX_COUNT:
        key = config.spelling("num_attention_heads", "n_head")
        raise config.invalid(key, f"a divisor of the width, {width}, that leaves heads of at most {MAX_COUNT}")
    inner = size(config, "n_inner", default=4 * width)
    epsilon = settings.constant(config, "layer_norm_epsilon", 1e-5)
    activation = settings.activation(config, "activation_function", "gelu_new")
    scale = (width // heads) ** -0.5 if config.flag("scale_attn_weights", default=True) else 1.0
    scale_by_layer = config.flag("scale_attn_by_inverse_layer_idx", default=False)
    tied = ("wte.weight", "lm_head.weight") if config.flag("tie_word_embeddings", default=True) else None
    net = GraphBuilder(
        vocab_size=size(config, "vocab_size", default=50_257),
        max_context=size(config, "max_position_embeddings", "n_positions", default=1024),
        naming=Naming(("", "transformer."), r"\.attn\.(masked_)?bias$", tied),
    )
    linear = partial(net.linear, bias=True, transposed=config.flag("conv1d_weights", default=True))  # not in GGUF

    x = net.add(net.embed("wte", width), net.embed("wpe", width, "positions"))
    for index in range(size(config, "num_hidden_layers", "n_layer", default=12, limit=MAX_COUNT)):
        layer = f"h.{index}"
        qkv = linear(f"{layer}.attn.c_attn", net.layer_norm(f"{layer}.ln_1", x, epsilon), 3 * width)
        q, k, v = qkv.split(width, width, width)
        mixed = net.attend(q, net.store(k, v, width // heads), scale / (index + 1) if scale_by_layer else scale)
        x = net.add(x, linear(f"{layer}.attn.c_proj", mixed, width))
        hidden = linear(f"{layer}.mlp.c_fc", net.layer_norm(f"{layer}.ln_2", x, epsilon), inner)
        x = net.add(x, linear(f"{layer}.mlp.c_proj", net.activate(hidden, activation), width))
    return net.logits(net.layer_norm("ln_f", x, epsilon))

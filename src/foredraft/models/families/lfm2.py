"""LFM2, dense and sparse: most layers have a gated short convolution in place of attention."""

from collections.abc import Callable

from foredraft.checkpoint import Config
from foredraft.models.blocks import Decoder
from foredraft.models.experts import expert_counts, mixture
from foredraft.models.graph import Graph, Value, Vector
from foredraft.models.rope import rope_settings
from foredraft.models.settings import MAX_TAPS, constant, positive, recurrent_layers, size, sizes

_DEFAULTS = {"num_key_value_heads": 8, "max_position_embeddings": 128_000, "tie_word_embeddings": True}
_DENSE = sizes(65_536, 2560, 12_288, 32, 32)
_SPARSE = sizes(65_536, 2048, 7168, 32, 32) | {"num_experts": 32, "num_experts_per_tok": 4}


def lfm2(config: Config) -> Graph:
    net = _decoder(config, _DENSE)
    inner = size(net.config, "block_ff_dim", default=net.inner)
    if config.flag("block_auto_adjust_ff_dim", default=True):
        inner = int(2 * inner / 3)
        if config.get("block_ffn_dim_multiplier") is not None or not config.has("block_ffn_dim_multiplier"):
            inner = int(positive(config, "block_ffn_dim_multiplier", 1.0) * inner)
            inner += -inner % size(config, "block_multiple_of", default=256)
    inner = size(config.overridden({"intermediate_size": inner}), "intermediate_size")
    return _lfm2(net, lambda index, name, x: _mlp(net, name, x, inner))


def lfm2_moe(config: Config) -> Graph:
    net = _decoder(config.overridden({"num_local_experts": None}), _SPARSE)
    inner, dense = (
        size(config, "moe_intermediate_size", default=1792),
        config.integer("num_dense_layers", default=2, minimum=0),
    )
    normalized, factor = config.flag("norm_topk_prob", default=True), constant(config, "routed_scaling_factor", 1.0)
    biased = config.flag("use_expert_bias", default=True)

    def feed_forward(index: int, name: str, x: Value) -> Value:
        if index < dense:
            return _mlp(net, name, x, net.inner)
        bias = Vector(((f"{name}.expert_bias", expert_counts(net)[0]),)) if biased else None
        return mixture(
            net, name, f"{name}.gate", x, inner, sigmoid=True, normalized=normalized, factor=factor, choice_bias=bias
        )

    return _lfm2(net, feed_forward)


def _decoder(config: Config, defaults: dict[str, object]) -> Decoder:
    usual = {"rms_norm_eps": constant(config, "norm_eps", 1e-5), "hidden_act": "silu"}
    tied = {"tie_word_embeddings": config.flag("tie_embedding", default=False)} if config.has("tie_embedding") else {}
    return Decoder(config.overridden(usual | tied), defaults | _DEFAULTS)


def _mlp(net: Decoder, name: str, x: Value, inner: int) -> Value:
    gate, up = net.linears({f"{name}.w1": inner, f"{name}.w3": inner}, x)
    return net.linear(f"{name}.w2", net.activate(gate, "silu", up), net.width)


def _lfm2(net: Decoder, feed_forward: Callable[[int, str, Value], Value]) -> Graph:
    config, rotation = net.config, net.rotation(rope_settings(net.config, 1e6))
    taps, bias = size(config, "conv_L_cache", default=3, limit=MAX_TAPS), config.flag("conv_bias", default=False)
    attending = config.get("full_attn_idxs")
    if not isinstance(attending, list | None):
        raise config.invalid("full_attn_idxs", "a list of layer numbers")
    convolves = recurrent_layers(
        config, len(net.layers), ["conv"], lambda i: attending is not None and i not in attending
    )

    x = net.tokens()
    for index, layer in enumerate(net.layers):
        normed = net.norm(f"{layer}.operator_norm", x)
        if convolves[index]:
            before, after, inputs = net.linear(f"{layer}.conv.in_proj", normed, 3 * net.width, bias=bias).split(
                *[net.width] * 3
            )
            mixed = net.convolve(
                f"{layer}.conv.conv", net.activate(before, "identity", inputs), taps, "identity", bias=bias
            )
            mixed = net.linear(f"{layer}.conv.out_proj", net.activate(after, "identity", mixed), net.width, bias=bias)
        else:
            q, k, v = net.qkv(layer, normed)
            q, k = (net.norm(f"{layer}.self_attn.{n}_layernorm", y, net.head_dim) for n, y in (("q", q), ("k", k)))
            mixed = net.linear(f"{layer}.self_attn.out_proj", net.attention([q, k, v], rotation), net.width)
        x = net.add(x, mixed)
        x = net.add(x, feed_forward(index, f"{layer}.feed_forward", net.norm(f"{layer}.ffn_norm", x)))
    return net.logits(net.norm("embedding_norm", x))

"""The blocks that Llama and its relatives are made of."""

from __future__ import annotations

from collections.abc import Callable, Mapping

from foredraft.checkpoint import Config
from foredraft.models import rope, settings
from foredraft.models.builder import GraphBuilder
from foredraft.models.graph import Graph, Naming, Rotation, Value, Vector
from foredraft.models.settings import MAX_COUNT, SLIDING, size

_LLAMA = settings.sizes(32_000, 4096, 11_008, 32, 32) | {"max_position_embeddings": 2048}


class Decoder(GraphBuilder):
    """A builder that knows the usual config keys and tensor names. A `layer` is a prefix such as "layers.3".

    `defaults` are what transformers assumes for a key that the config lacks, where this family differs from Llama.
    """

    def __init__(self, config: Config, defaults: Mapping[str, object]) -> None:
        config = self.config = config.with_defaults(defaults).with_defaults(_LLAMA)
        tied = config.flag("tie_word_embeddings", default=False)
        super().__init__(
            vocab_size=size(config, "vocab_size"),
            max_context=settings.context_length(config),
            naming=Naming(
                prefixes=("", "model."),
                unused=r"rotary_emb\.inv_freq$",
                tied=("embed_tokens.weight", "lm_head.weight") if tied else None,
            ),
        )
        self.layers = [f"layers.{index}" for index in range(size(config, "num_hidden_layers", limit=MAX_COUNT))]
        self.width, self.inner = size(config, "hidden_size"), size(config, "intermediate_size")
        self.heads = size(config, "num_attention_heads", limit=MAX_COUNT)
        self.kv_heads, self.head_dim = self.head_shape(config)
        self.epsilon = settings.constant(config, "rms_norm_eps", 1e-6)
        key = "hidden_activation" if "hidden_activation" in defaults else "hidden_act"
        self.activation = settings.activation(config, key, str(defaults.get(key, "silu")))

    def head_shape(self, config: Config) -> tuple[int, int]:
        """The number of key-value heads, and the dimensions in a head."""
        kv_heads = size(config, "num_key_value_heads", default=self.heads)
        if self.heads % kv_heads:
            raise config.invalid("num_key_value_heads", f"a divisor of the {self.heads} attention heads")
        return kv_heads, size(config, "head_dim", default=self.width // self.heads, limit=MAX_COUNT)

    def layer_types(self, slides: Callable[[int], bool]) -> list[str]:
        return settings.layer_types(self.config, len(self.layers), slides)

    def window(self, layer_type: str = SLIDING) -> int | None:
        if layer_type != SLIDING:
            return None
        if self.config.get("sliding_window") == 0:  # not Unsupported: transformers would then mask every token
            raise self.config.invalid("sliding_window", "at least 1, or null for no window")
        return self.config.integer("sliding_window", default=None)

    def rotation(self, settings: Config | None = None, head_dim: int | None = None) -> Rotation:
        """By default, the config's one rope. Unscaled, it turns the whole head, as it does in transformers' Llama."""
        settings = settings or rope.rope_settings(self.config, 10_000.0)
        if rope.rope_type(settings) == "default" and settings.get("partial_rotary_factor") not in (None, 1):
            self.notices.append("sets partial_rotary_factor, which this family ignores, as it does in transformers")
            settings = settings.overridden({"partial_rotary_factor": 1.0})
        return self.partial_rotation(settings, head_dim)

    def partial_rotation(self, settings: Config, head_dim: int | None = None) -> Rotation:
        """A rope that may turn only the start of each head, whatever its type."""
        rotation = rope.rotation(settings, head_dim or self.head_dim)
        if rope.rope_type(settings) == "default" and settings.get("type") not in (None, "default"):
            self.notices.append("names its rope scaling under `type`, which is ignored here, as it is in transformers")
        if rope.rope_type(settings) == "longrope":
            # Past the switch, even earlier rows get other frequencies, so no cached key could be used again.
            switch = max(int(settings.number("original_max_position_embeddings")), 2)
            if switch < self.max_context:
                self.notices.append(f"takes {switch} tokens, not {self.max_context}: LongRoPE switches there")
                self.max_context = switch
        return rotation

    def tokens(self) -> Value:
        return self.embed("embed_tokens", self.width)

    def norm(self, name: str | None, x: Value, size: int | None = None) -> Value:
        return self.rms_norm(name, x, self.epsilon, size)

    def qkv(self, layer: str, x: Value, *, bias: bool = False) -> list[Value]:
        heads = {"q": self.heads, "k": self.kv_heads, "v": self.kv_heads}
        return self.linears({f"{layer}.self_attn.{n}_proj": h * self.head_dim for n, h in heads.items()}, x, bias=bias)

    def qk_norm(self, layer: str, qkv: list[Value], size: int | None) -> list[Value]:
        """Normalise the queries and the keys, `size` columns at a time, or whole."""
        q, k, v = qkv
        return [self.norm(f"{layer}.self_attn.q_norm", q, size), self.norm(f"{layer}.self_attn.k_norm", k, size), v]

    def attention(
        self,
        qkv: list[Value],
        rotation: Rotation | None,
        window: int | None = None,
        scale: float | None = None,
        sinks: Vector | None = None,
    ) -> Value:
        q, k, v = qkv
        state = self.store(self.rope(k, rotation), v, self.head_dim, window)
        return self.attend(self.rope(q, rotation), state, scale, sinks)

    def attention_output(self, layer: str, x: Value, *, bias: bool = False) -> Value:
        return self.linear(f"{layer}.self_attn.o_proj", x, self.width, bias=bias)

    def mlp(self, layer: str, x: Value, *, bias: bool = False, inner: int | None = None) -> Value:
        return self.gated_mlp(f"{layer}.mlp", x, inner or self.inner, bias=bias)

    def gated_mlp(self, name: str, x: Value, inner: int, *, bias: bool = False) -> Value:
        gate, up = self.linears({f"{name}.gate_proj": inner, f"{name}.up_proj": inner}, x, bias=bias)
        return self.linear(f"{name}.down_proj", self.activate(gate, self.activation, up), self.width, bias=bias)

    def fused_mlp(self, first: str, second: str, x: Value, inner: int) -> Value:
        """The same, where the checkpoint holds the gate and the up projection in one tensor."""
        gate, up = self.linear(first, x, 2 * inner).split(inner, inner)
        return self.linear(second, self.activate(gate, self.activation, up), self.width)

    def finish(self, x: Value, cap: float | None = None) -> Graph:
        return self.logits(self.norm("norm", x), cap)


class ZeroCentredDecoder(Decoder):
    """For families that store a norm's gain as its difference from one."""

    def norm(self, name: str | None, x: Value, size: int | None = None) -> Value:
        return self.rms_norm(name, x, self.epsilon, size, plus=1.0)

"""The settings that GGUF's architectures share, under transformers' names."""

from __future__ import annotations

from typing import Any, TypeAlias

from foredraft.checkpoint.config import Config
from foredraft.checkpoint.gguf.files import TensorReader
from foredraft.checkpoint.gguf.header import Header, damaged
from foredraft.checkpoint.gguf.names import Naming
from foredraft.checkpoint.gguf.weights import read_floats
from foredraft.errors import ModelError

Json: TypeAlias = dict[str, Any]
Translation: TypeAlias = tuple[Json, Naming]

_MOST_LAYERS = 4096
_MOST_FREQUENCIES = 4096
_SOFTMAX, SIGMOID = 1, 2
_NEUTRAL: dict[str, tuple[float, ...]] = {
    "expert_group_count": (0, 1),
    "expert_group_used_count": (0, 1),
    "expert_latent_length": (0,),
    "expert_weights_norm": (True,),
    "swiglu_clamp": (),
    "swiglu_clamp_exp": (),
    "swiglu_clamp_shexp": (),
}
"""Keys that we do not apply, with the values at which that makes no difference."""
_ROPE_KEYS = {
    "factor": "factor",
    "original_max_position_embeddings": "original_context_length",
    "attention_factor": "yarn_attn_factor",
    "beta_fast": "yarn_beta_fast",
    "beta_slow": "yarn_beta_slow",
    "truncate": "yarn_truncate",
    "mscale_all_dim": "yarn_log_multiplier",
}


class Hyperparameters:
    """Reads the keys that begin with the architecture's name, without that name."""

    def __init__(self, header: Header, metadata: Config, architecture: str) -> None:
        self._header, self._metadata, self._prefix = header, metadata, f"{architecture}."

    def get(self, key: str) -> Any:
        return self._metadata.get(self._prefix + key)

    def integer(self, key: str, default: int | None = None) -> int:
        key = self._prefix + key
        return self._metadata.integer(key) if default is None else self._metadata.integer(key, default=default)

    def number(self, key: str, default: float | None = None) -> float:
        key = self._prefix + key
        return self._metadata.number(key) if default is None else self._metadata.number(key, default=default)

    def by_layer(self, key: str) -> list[Any]:
        """A key that holds one value for all the layers, or one for each."""
        if not isinstance(values := self.get(key), list):
            return [self.integer(key)] * self.layers()
        if len(values) != self.drafting_layers().stop or not all(isinstance(value, int) for value in values):
            raise self._metadata.invalid(self._prefix + key, "a list with an integer for each layer")
        return values[: self.layers()]

    def layers(self) -> int:
        return self.drafting_layers().start

    def blocks(self) -> int:
        if (layers := self.integer("block_count")) > _MOST_LAYERS:
            raise self._metadata.invalid(self._prefix + "block_count", f"at most {_MOST_LAYERS}")
        return layers

    def vocab_size(self) -> int:
        return self.rows("token_embd.weight")

    def drafting_layers(self) -> range:
        """The last ones, which predict further tokens and are no part of the model's own logits."""
        layers = self.blocks()
        drafting = self.integer("nextn_predict_layers") if self.get("nextn_predict_layers") else 0
        if drafting >= layers:
            raise self._metadata.invalid(self._prefix + "nextn_predict_layers", "less than the number of layers")
        return range(layers - drafting, layers)

    def layers_with(self, *names: str) -> list[int]:
        return [i for i in range(self.layers()) if any(self.has_tensor(f"blk.{i}.{name}") for name in names)]

    def inputs(self, module: str) -> int:
        """The width that a module reads, in the first layer that has it."""
        layer = min(self.layers_with(f"{module}.weight"), default=0)
        return self._shape(f"blk.{layer}.{module}.weight")[-1]

    def layer_types(self, recurrent: str) -> list[str]:
        """Converters differ in the keys that say which layers attend, so the tensors decide."""
        attending = set(self.layers_with("attn_output.weight"))
        return ["full_attention" if index in attending else recurrent for index in range(self.layers())]

    def window(self) -> int | None:
        return self.integer("attention.sliding_window") if self.get("attention.sliding_window") else None

    def has_tensor(self, name: str) -> bool:
        return name in self._header.tensors

    def rows(self, name: str) -> int:
        return self._shape(name)[0]

    def _shape(self, name: str) -> tuple[int, ...]:
        if not self.has_tensor(name):
            raise ModelError(f"{self._metadata.source} has no {name}; give a file with the whole model")
        return self._header.tensors[name].shape

    def unsupported(self, feature: str) -> ModelError:
        remedy = "use the model's safetensors checkpoint"
        return ModelError(f"{self._metadata.source}: {feature} is not supported in a GGUF file; {remedy}")

    def refuse_unless(self, key: str, *neutral: float) -> None:
        if self.get(key) not in (None, *neutral):
            raise self.unsupported(f"this {self._prefix}{key}")

    def experts(self, gating: int = _SOFTMAX, *, scaled: bool = False) -> Json:
        """The keys for a mixture. A file says how its experts are chosen only where its architecture has a choice."""
        for key, neutral in _NEUTRAL.items():
            self.refuse_unless(key, *neutral)
        self.refuse_unless("expert_gating_func", 0, gating)
        if not scaled:
            self.refuse_unless("expert_weights_scale", 0, 1)
        return {
            "num_experts": self.integer("expert_count"),
            "num_local_experts": self.integer("expert_count"),
            "num_experts_per_tok": self.integer("expert_used_count"),
            "moe_intermediate_size": self.inputs("ffn_down_exps"),
            "norm_topk_prob": self.get("norm_top_k_prob") is not False,  # Ollama's key
        }

    def sizes(self, model_type: str) -> Json:
        if any(key.startswith("prism.hadamard.") for key in self._header.metadata):
            raise self.unsupported("a Hadamard transform folded into the weights")
        return {
            "model_type": model_type,
            "vocab_size": self.vocab_size(),
            "hidden_size": self.integer("embedding_length"),
            "num_hidden_layers": self.layers(),
            "num_attention_heads": max(self.by_layer("attention.head_count")),
            "max_position_embeddings": self.integer("context_length"),
            "tie_word_embeddings": not self.has_tensor("output.weight"),
            "is_causal": self.get("attention.causal") is not False,
        }

    def decoder(
        self, model_type: str, *, theta: float = 1e4, partial_rope: bool = False, inner: int | None = None
    ) -> Json:
        """The config of a relative of Llama. `theta` is rope's default. Those that may have experts give `inner`."""
        if self.get("expert_count") and inner is None:
            raise self.unsupported("a mixture of experts in this architecture")
        config = self.sizes(model_type)
        heads = config["num_attention_heads"]
        head_dim = self.integer("attention.key_length", max(config["hidden_size"] // max(heads, 1), 1))
        rope = self._rope(self.number("rope.global.freq_base", theta))
        if (rotated := self.integer("rope.dimension_count", head_dim)) != head_dim:
            if not partial_rope:
                raise self.unsupported("rope on part of each head")
            rope["partial_rotary_factor"] = (rotated + 0.5) / head_dim  # it is multiplied out and rounded down
        grouped = self.get("attention.head_count_kv") is not None
        return config | {
            "intermediate_size": inner or self.by_layer("feed_forward_length")[0],
            "num_key_value_heads": max(self.by_layer("attention.head_count_kv")) if grouped else heads,
            "head_dim": head_dim,
            "rms_norm_eps": self.number("attention.layer_norm_rms_epsilon"),
            "attention_bias": bool(self.layers_with("attn_q.bias", "attn_qkv.bias")),
            "mlp_bias": self.has_tensor("blk.0.ffn_up.bias"),
            "rope_parameters": rope,
        }

    def _rope(self, theta: float) -> Json:
        rope = {key: value for key, own in _ROPE_KEYS.items() if (value := self.get(f"rope.scaling.{own}")) is not None}
        rope |= {"rope_theta": self.number("rope.freq_base", theta), "mscale": 1.0}
        if linear := self.get("rope.scale_linear"):  # the older key
            rope.setdefault("factor", linear)
        if factors := self._table("rope_factors_short.weight"):
            scale = self.get("rope.scaling.attn_factor")
            return rope | {"rope_type": "longrope", "short_factor": factors, "attention_factor": scale}
        if divisors := self._table("rope_freqs.weight"):
            return rope | {"rope_type": "divided", "divisors": divisors}
        kind = self.get("rope.scaling.type") or "linear"
        return rope | {"rope_type": kind if kind != "none" and rope.get("factor") else "default"}

    def _table(self, name: str) -> list[float]:
        if (tensor := self._header.tensors.get(name)) is None:
            return []
        if tensor.dtype != "f32" or len(tensor.shape) != 1 or tensor.shape[0] > _MOST_FREQUENCIES:
            raise damaged(self._metadata.source, f"is corrupt: {name} is not a short list of floats")
        with TensorReader(self._header, self._metadata.source) as reader:
            return list(read_floats(reader, tensor).tolist())

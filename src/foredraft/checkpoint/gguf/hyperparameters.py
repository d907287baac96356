"""The settings that GGUF's architectures share, under transformers' names."""

from __future__ import annotations

from typing import Any, TypeAlias

from foredraft.checkpoint.config import Config
from foredraft.checkpoint.gguf.files import TensorReader
from foredraft.checkpoint.gguf.header import Header, damaged
from foredraft.checkpoint.gguf.weights import read_floats
from foredraft.errors import ModelError

Json: TypeAlias = dict[str, Any]

_MOST_LAYERS = 4096
_MOST_FREQUENCIES = 4096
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
        if len(values) != self.layers() or not all(isinstance(value, int) for value in values):
            raise self._metadata.invalid(self._prefix + key, "a list with an integer for each layer")
        return values

    def layers(self) -> int:
        if (layers := self.integer("block_count")) > _MOST_LAYERS:
            raise self._metadata.invalid(self._prefix + "block_count", f"at most {_MOST_LAYERS}")
        return layers

    def window(self) -> int | None:
        return self.integer("attention.sliding_window") if self.get("attention.sliding_window") else None

    def has_tensor(self, name: str) -> bool:
        return name in self._header.tensors

    def rows(self, name: str) -> int:
        if not self.has_tensor(name):
            raise ModelError(f"{self._metadata.source} has no {name}; give a file with the whole model")
        return self._header.tensors[name].shape[0]

    def unsupported(self, feature: str) -> ModelError:
        remedy = "use the model's safetensors checkpoint"
        return ModelError(f"{self._metadata.source}: {feature} is not supported in a GGUF file; {remedy}")

    def sizes(self, model_type: str) -> Json:
        return {
            "model_type": model_type,
            "vocab_size": self.rows("token_embd.weight"),
            "hidden_size": self.integer("embedding_length"),
            "num_hidden_layers": self.layers(),
            "num_attention_heads": self.by_layer("attention.head_count")[0],
            "max_position_embeddings": self.integer("context_length"),
            "tie_word_embeddings": not self.has_tensor("output.weight"),
            "is_causal": self.get("attention.causal") is not False,
        }

    def decoder(self, model_type: str, *, theta: float = 1e4, partial_rope: bool = False) -> Json:
        """The config of a relative of Llama. `theta` is rope's default."""
        if self.get("expert_count"):
            raise self.unsupported("a mixture of experts")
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
            "intermediate_size": self.by_layer("feed_forward_length")[0],
            "num_key_value_heads": self.by_layer("attention.head_count_kv")[0] if grouped else heads,
            "head_dim": head_dim,
            "rms_norm_eps": self.number("attention.layer_norm_rms_epsilon"),
            "attention_bias": self.has_tensor("blk.0.attn_q.bias") or self.has_tensor("blk.0.attn_qkv.bias"),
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

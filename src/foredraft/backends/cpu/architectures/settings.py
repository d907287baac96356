"""Reading the config keys that the families share."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping

import numpy as np

from foredraft.backends.cpu._kernels import Activation
from foredraft.checkpoint import Config
from foredraft.errors import ModelError

MAX_COUNT = 4096
"""Of layers, of heads, and of dimensions in a head."""
MAX_WIDTH = 1 << 22
MAX_POSITIONS = 1 << 24
"""Where float32 stops counting exactly."""

_ACTIVATIONS: Mapping[str, Activation] = {
    "silu": Activation.silu,
    "swish": Activation.silu,
    "gelu": Activation.gelu_erf,
    "gelu_new": Activation.gelu_tanh,
    "gelu_fast": Activation.gelu_tanh,
    "gelu_pytorch_tanh": Activation.gelu_tanh,
    "relu": Activation.relu,
}


class Unsupported(ModelError):
    """A sound model with a feature that this backend lacks."""

    @property
    def cause(self) -> str:
        return str(self).rpartition("; ")[0]


def unsupported(config: Config, feature: str, choices: Iterable[str]) -> Unsupported:
    return Unsupported(f"{config.source}: {feature} is not supported; choose a model with {', '.join(choices)}")


def size(config: Config, *keys: str, default: int | None = None, limit: int = MAX_WIDTH) -> int:
    value = config.integer(*keys) if default is None else config.integer(*keys, default=default)
    if not 1 <= value <= limit:
        raise config.invalid(keys[0], f"from 1 to {limit}")
    return value


def positive(config: Config, key: str, default: float | None = None) -> float:
    value = config.number(key) if default is None else config.number(key, default=default)
    if not 1e-30 <= value <= 1e30:
        raise config.invalid(key, "a positive number")
    return value


def activation(config: Config, key: str, default: str) -> Activation:
    name = config.text(key, default=default)
    if name not in _ACTIVATIONS:
        raise unsupported(config, f"the {name!r} activation", _ACTIVATIONS)
    return _ACTIVATIONS[name]


def rope_frequencies(config: Config, head_dim: int) -> list[float]:
    """The angle per position of each pair of dimensions, in float32 as the models were trained."""
    rope = config.section("rope_scaling", "rope_parameters")
    if any(section.number("partial_rotary_factor", default=1.0) != 1 for section in (config, rope)) or head_dim % 2:
        raise unsupported(config, "rotating only part of each head", ["full rotary embeddings"])
    if nested := [key for key in ("full_attention", "sliding_attention") if rope.has(key)]:
        raise unsupported(config, f"a separate rope for {nested[0]} layers", ["one rope for all layers"])
    theta = positive(rope, "rope_theta", positive(config, "rope_theta", 10_000.0))
    frequencies = 1 / np.float32(theta) ** (np.arange(0, head_dim, 2, dtype=np.float32) / head_dim)

    kind = rope.text("rope_type", "type", default="default")
    if kind == "linear":
        frequencies = frequencies / positive(rope, "factor")
    elif kind == "llama3":
        low, high = positive(rope, "low_freq_factor"), positive(rope, "high_freq_factor")
        if high < low:
            raise rope.invalid("high_freq_factor", "at least low_freq_factor")
        # Pairs that turn often within the training context keep their speed, slow ones are stretched, others blend.
        turns = positive(rope, "original_max_position_embeddings") * frequencies / (2 * math.pi)
        kept = np.clip((turns - low) / max(high - low, 1e-9), 0, 1)
        frequencies = kept * frequencies + (1 - kept) * frequencies / positive(rope, "factor")
    elif kind != "default":
        raise unsupported(config, f"{kind!r} rope scaling", ["default, linear or llama3 rope"])
    return [float(frequency) for frequency in frequencies]

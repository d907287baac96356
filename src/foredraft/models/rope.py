"""The variants of rotary position embedding, each as a table of frequencies and a scale."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from foredraft.checkpoint import Config
from foredraft.models.graph import Rotation
from foredraft.models.settings import FULL, SLIDING, Unsupported, context_length, positive

Frequencies: TypeAlias = NDArray[Any]


def rope_settings(config: Config, theta: float) -> Config:
    """The one rope of all layers, with the keys that older configs keep at the top level. `theta` is the default."""
    rope = config.section("rope_scaling" if config.get("rope_scaling") else "rope_parameters")
    if nested := [kind for kind in (FULL, SLIDING) if rope.has(kind)]:
        raise Unsupported(config, f"a separate rope for {nested[0]} layers", ["one rope for all layers"])
    rope = _completed(rope, config, theta if rope.has("rope_theta") else positive(config, "rope_theta", theta))
    original = "original_max_position_embeddings"
    if config.get(original) is None or rope_type(rope) in ("default", "linear", "proportional"):
        return rope
    return rope.overridden({original: positive(config, original)})


def rope_settings_by_layer_type(config: Config, thetas: Mapping[str, float]) -> dict[str, Config]:
    """A rope for each of FULL and SLIDING. An older config's `rope_scaling` is for the full layers alone."""
    both = config.section("rope_parameters")
    if both.keys() and not (both.has(FULL) or both.has(SLIDING)):
        raise Unsupported(config, "one rope_parameters for all layers", [f"one each for {FULL} and {SLIDING}"])
    ropes = {kind: both.section(kind) for kind in thetas}
    if config.get("rope_scaling"):
        plain = both.get(FULL) if both.has(FULL) else {"rope_type": "default"}
        ropes[FULL] = config.section("rope_scaling").with_defaults(plain or {})
    truncate = {"truncate": both.get("truncate") if both.has("truncate") else True}  # transformers looks only here
    return {kind: _completed(rope, config, thetas[kind]).overridden(truncate) for kind, rope in ropes.items()}


def _completed(rope: Config, config: Config, theta: float) -> Config:
    context = context_length(config)
    defaults = {
        "rope_theta": theta,
        "partial_rotary_factor": config.get("partial_rotary_factor"),
        "original_max_position_embeddings": context,
    }
    return rope.with_defaults(defaults).overridden({"max_position_embeddings": context})


def rope_type(rope: Config) -> str:
    return rope.text("rope_type", "type", default="default")


def _rotated_share(rope: Config) -> float:
    if (share := positive(rope, "partial_rotary_factor", 1.0)) > 1:
        raise rope.invalid("partial_rotary_factor", "at most 1")
    return share


def rotation(rope: Config, head_dim: int) -> Rotation:
    kind = rope_type(rope)
    if kind not in _VARIANTS:
        raise Unsupported(rope, f"{kind!r} rope scaling", [f"{' or '.join(_VARIANTS)} rope"])
    rotated = head_dim if kind == "proportional" else int(head_dim * _rotated_share(rope))
    if rotated % 2 or not rotated:
        raise Unsupported(rope, f"rotating {rotated} dimensions of each head", ["an even number of them"])
    with np.errstate(all="ignore"):
        plain = 1 / np.float32(positive(rope, "rope_theta")) ** (np.arange(0, rotated, 2, dtype=np.float32) / rotated)
        frequencies, scale = _VARIANTS[kind](rope, plain)
    return Rotation(head_dim, tuple(map(float, frequencies)), scale)


def _llama3(rope: Config, plain: Frequencies) -> tuple[Frequencies, float]:
    """Pairs that turn often within the training context keep their speed, slow ones are stretched, others blend."""
    low, high = positive(rope, "low_freq_factor"), positive(rope, "high_freq_factor")
    if high < low:
        raise Unsupported(rope, "a high_freq_factor below low_freq_factor", ["the usual order"])
    turns = positive(rope, "original_max_position_embeddings") * plain / (2 * math.pi)
    kept = np.clip((turns - low) / max(high - low, 1e-9), 0, 1)
    return kept * plain + (1 - kept) * plain / positive(rope, "factor"), 1.0


def _yarn(rope: Config, plain: Frequencies) -> tuple[Frequencies, float]:
    """As llama3, but blended by the pair's index, and with sharper attention (Peng et al. 2023)."""
    factor, context = _stretch(rope)
    if (theta := positive(rope, "rope_theta")) <= 1:
        raise rope.invalid("rope_theta", "more than 1")

    def pair_that_turns(key: str, default: float) -> float:
        turns = positive(rope, key) if rope.get(key) else default
        return len(plain) * math.log(context / (2 * math.pi * turns)) / math.log(theta)

    first, last = pair_that_turns("beta_fast", 32), pair_that_turns("beta_slow", 1)
    if rope.flag("truncate", default=not rope.has("truncate")):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, 2 * len(plain) - 1)
    stretched = np.clip((np.arange(len(plain), dtype=np.float32) - first) / (last - first or 0.001), 0, 1)

    def sharpening(weight: float) -> float:
        return 1 + 0.1 * weight * math.log(max(factor, 1))

    scale = sharpening(1)
    if rope.get("mscale") and rope.get("mscale_all_dim"):
        scale = sharpening(positive(rope, "mscale")) / sharpening(positive(rope, "mscale_all_dim"))
    return stretched * plain / factor + (1 - stretched) * plain, positive(rope, "attention_factor", scale)


def _longrope(rope: Config, plain: Frequencies) -> tuple[Frequencies, float]:
    """The frequencies for short texts only. `Decoder.partial_rotation` ends the context where they would change."""
    factor, context = _stretch(rope)
    scale = math.sqrt(1 + math.log(max(factor, 1)) / math.log(max(context, 2)))
    return _divided(rope, "short_factor", plain), positive(rope, "attention_factor", scale)


def _divided(rope: Config, key: str, plain: Frequencies) -> Frequencies:
    divisors = rope.get(key)
    fits = isinstance(divisors, list) and len(divisors) == len(plain)
    if not (fits and all(type(divisor) in (int, float) and 1e-30 <= divisor <= 1e30 for divisor in divisors)):
        raise rope.invalid(key, f"a list of {len(plain)} positive numbers")
    return plain / np.array(divisors, np.float32)


def _proportional(rope: Config, plain: Frequencies) -> tuple[Frequencies, float]:
    """The whole head's frequencies, with the slowest pairs held still."""
    turning = np.arange(len(plain)) < int(_rotated_share(rope) * len(plain))
    return turning * plain / positive(rope, "factor", 1.0), 1.0


def _stretch(rope: Config) -> tuple[float, float]:
    """How many times longer the context is than in training, and how long it was there."""
    context = positive(rope, "original_max_position_embeddings")
    return positive(rope, "factor", positive(rope, "max_position_embeddings") / context), context


_VARIANTS: Mapping[str, Callable[[Config, Frequencies], tuple[Frequencies, float]]] = {
    "default": lambda rope, plain: (plain, 1.0),
    "linear": lambda rope, plain: (plain / positive(rope, "factor"), 1.0),
    "llama3": _llama3,
    "yarn": _yarn,
    "longrope": _longrope,
    "proportional": _proportional,
    "divided": lambda rope, plain: (_divided(rope, "divisors", plain), 1.0),  # how GGUF stores llama3
}

"""What a checkpoint says about how to sample from it and when to stop."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from foredraft.checkpoint.config import Config
from foredraft.errors import ModelError

_RANGES: dict[str, tuple[str, Callable[[float], bool]]] = {
    "temperature": ("at least 0", lambda value: value >= 0),
    "top_p": ("above 0 and at most 1", lambda value: 0 < value <= 1),
    "min_p": ("from 0 to 1", lambda value: 0 <= value <= 1),
    "repetition_penalty": ("above 0", lambda value: value > 0),
}

_IGNORED: dict[str, object] = {
    "bad_words_ids": [],
    "begin_suppress_tokens": [],
    "suppress_tokens": [],
    "sequence_bias": [],
    "stop_strings": [],
    "no_repeat_ngram_size": 0,
    "typical_p": 1,
    "epsilon_cutoff": 0,
    "eta_cutoff": 0,
    "num_beams": 1,
    "min_new_tokens": 0,
    "min_length": 0,
    "top_h": None,
    "penalty_alpha": 0,
    "guidance_scale": 1,
    "encoder_repetition_penalty": 1,
    "encoder_no_repeat_ngram_size": 0,
    "exponential_decay_length_penalty": None,
    "forced_bos_token_id": None,
    "watermarking_config": None,
}
"""Settings that Foredraft does not apply, each with the value at which it has no effect."""


@dataclass(frozen=True)
class GenerationSettings:
    sampling_defaults: Mapping[str, Any]
    eos_token_ids: frozenset[int]
    ignored: list[str]
    """The keys that would change what transformers generates, but that Foredraft does not apply."""
    stops: tuple[str, ...] = ()
    """Texts that end a reply. Those that spell a special token are applied."""


def read_generation_settings(config: Config, generation: Config | None) -> GenerationSettings:
    """Read generation_config.json or, as transformers does where there is none, the same keys in config.json."""
    text = config.section("text_config")
    stated = {key: value for key in config.keys() if (value := config.get(key)) is not None}  # noqa: SIM118 (no dict)
    settings = generation or text.overridden(stated)
    ignored = ["auto_map"] if config.get("auto_map") else []
    ignored += [key for key, neutral in _IGNORED.items() if settings.get(key) not in (None, neutral)]
    try:
        defaults = _sampling_defaults(settings)
    except ModelError:
        if generation:
            raise
        defaults, ignored = {}, [*ignored, "invalid sampling defaults in config.json"]
    return GenerationSettings(defaults, _eos_token_ids(generation or config, config, text), ignored)


def _sampling_defaults(generation: Config) -> dict[str, Any]:
    defaults: dict[str, Any] = {}
    greedy = not generation.flag("do_sample", default=True)
    for key, (expected, in_range) in _RANGES.items():
        if (value := generation.number(key, default=None)) is not None:
            if not in_range(value) and greedy and key != "repetition_penalty":
                continue  # greedy checkpoints hold placeholders, such as a top_p of 0
            if not in_range(value):
                raise generation.invalid(key, expected)
            defaults[key] = value
    if (top_k := generation.integer("top_k", default=None, minimum=-1)) is not None:
        defaults["top_k"] = max(top_k, 0)  # Checkpoints spell "no limit" as either 0 or -1.
    if greedy:
        defaults["temperature"] = 0.0
    return defaults


def _eos_token_ids(*configs: Config) -> frozenset[int]:
    """The end-of-sequence ids of the first config that lists any. Some spell "none" as -1."""
    for config in configs:
        value = config.get("eos_token_id")
        ids = value if isinstance(value, list) else [] if value is None else [value]
        if not all(type(token) is int for token in ids):
            raise config.invalid("eos_token_id", "a token id or a list of them")
        if tokens := frozenset(token for token in ids if token >= 0):
            return tokens
    return frozenset()

"""A request's sampling options, and their validation."""

from __future__ import annotations

import difflib
import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, fields
from typing import Any

import numpy as np

from foredraft.errors import RequestError

MAX_STOP_STRINGS = 64
MAX_STOP_LENGTH = 1024
MAX_STOP_TOKEN_IDS = 1024
MAX_LOGPROBS = 100
MAX_MAGNITUDE = 1e30
"""Bounds temperature, penalties and biases, so that no score can overflow."""

_MAX_COUNT = 2**63 - 1
_MAX_SHOWN = 40


@dataclass(frozen=True)
class SamplingParams:
    """A request's sampling options. The defaults are neutral: they sample the raw model until it stops."""

    max_tokens: int | None = None
    min_tokens: int = 0
    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    seed: int | None = None
    stop: tuple[str, ...] = ()
    stop_token_ids: tuple[int, ...] = ()
    ignore_eos: bool = False
    logprobs: int | None = None
    prompt_logprobs: int | None = None

    @classmethod
    def resolve(
        cls, options: Mapping[str, Any], defaults: Mapping[str, Any], vocab_size: int, others: Collection[str] = ()
    ) -> SamplingParams:
        """Check a request's options, and fill those that are missing or None from the checkpoint's `defaults`.

        `others` are the caller's own options, which an unknown name may be a misspelling of.
        """
        for name in options:
            if name not in SAMPLING_OPTIONS:
                raise _unknown(name, others)
        values = {name: _checked(name, value, vocab_size) for name, value in options.items() if value is not None}
        for name, value in defaults.items():
            if name not in values and value is not None:
                try:
                    values[name] = _checked(name, value, vocab_size)
                except RequestError as error:
                    raise RequestError(f"The checkpoint's default is not valid, so pass your own: {error}") from None
        params = cls(**values)
        if params.max_tokens is not None and params.min_tokens > params.max_tokens:
            raise RequestError(f"min_tokens ({params.min_tokens}) must not exceed max_tokens ({params.max_tokens}).")
        return params


SAMPLING_OPTIONS = frozenset(option.name for option in fields(SamplingParams))


def _checked(name: str, value: object, vocab_size: int) -> Any:
    value = _plain(value)
    match name:
        case "max_tokens" | "min_tokens":
            return _integer(name, value, 0, _MAX_COUNT, "an integer, 0 or more")
        case "temperature":
            return _number(name, value, 0, MAX_MAGNITUDE)
        case "top_k":
            return max(0, _integer(name, value, -1, _MAX_COUNT, "a positive integer, or 0 or -1 for no limit"))
        case "top_p":
            return _number(name, value, math.ulp(0), 1, "a number above 0 and at most 1")
        case "min_p":
            return _number(name, value, 0, 1)
        case "repetition_penalty":
            return _number(name, value, 1e-30, MAX_MAGNITUDE, "a number from 1e-30 to 1e+30 (1 is no penalty)")
        case "presence_penalty" | "frequency_penalty":
            return _number(name, value, -MAX_MAGNITUDE, MAX_MAGNITUDE)
        case "logit_bias":
            return _logit_bias(value, vocab_size)
        case "seed":
            return _integer(name, value, -(2**63), 2**64 - 1, "an integer that fits in 64 bits")
        case "stop":
            return _stop_strings(value)
        case "stop_token_ids":
            tokens = _items(name, value, MAX_STOP_TOKEN_IDS, "a list of token ids")
            return tuple(_token_id("Each of stop_token_ids", token, vocab_size) for token in tokens)
        case "ignore_eos":
            if not isinstance(value, bool):
                raise _invalid(name, "True or False", value)
            return value
        case "logprobs" | "prompt_logprobs":
            return _integer(name, value, 0, MAX_LOGPROBS, f"a number of alternatives from 0 to {MAX_LOGPROBS}")
    raise _unknown(name, ())


def _integer(name: str, value: object, low: int, high: int, expected: str) -> int:
    if isinstance(value, bool) or not isinstance(value, int) or not low <= value <= high:
        raise _invalid(name, expected, value)
    return value


def _number(name: str, value: object, low: float, high: float, expected: str | None = None) -> float:
    if isinstance(value, bool) or not isinstance(value, int | float) or not low <= value <= high:
        raise _invalid(name, expected or f"a number from {low:g} to {high:g}", value)
    return float(value)


def _token_id(name: str, value: object, vocab_size: int) -> int:
    return _integer(name, value, 0, vocab_size - 1, f"a token id from 0 to {vocab_size - 1}")


def _items(name: str, value: object, limit: int, expected: str) -> list[object]:
    if not isinstance(value, Collection) or isinstance(value, str | bytes | bytearray | Mapping):
        raise _invalid(name, expected, value)
    if len(value) > limit:
        raise RequestError(f"{name} has {len(value)} items; give at most {limit}.")
    return [_plain(item) for item in value]


def _stop_strings(value: object) -> tuple[str, ...]:
    items = [value] if isinstance(value, str) else _items("stop", value, MAX_STOP_STRINGS, "a string or a list of them")
    strings = []
    for item in items:
        if not isinstance(item, str) or not 0 < len(item) <= MAX_STOP_LENGTH:
            raise _invalid("Each stop", f"a string of 1 to {MAX_STOP_LENGTH} characters", item)
        strings.append(item)
    return tuple(strings)


def _logit_bias(value: object, vocab_size: int) -> dict[int, float]:
    if not isinstance(value, Mapping):
        raise _invalid("logit_bias", "a mapping from token ids to numbers", value)
    biases: dict[int, float] = {}
    for raw_key, raw_bias in value.items():
        key, bias = _plain(raw_key), _plain(raw_bias)
        if isinstance(key, str) and len(key) <= _MAX_SHOWN and key.isascii() and key.isdigit():
            key = int(key)  # the keys of a JSON object are strings
        token = _token_id("Each key of logit_bias", key, vocab_size)
        if token in biases:
            raise RequestError(f"logit_bias names token {token} twice; give it once.")
        if isinstance(bias, float) and bias == -math.inf:
            biases[token] = bias
        else:
            expected = "a number from -1e+30 to 1e+30, or -inf to ban the token"
            biases[token] = _number(f"logit_bias[{token}]", bias, -MAX_MAGNITUDE, MAX_MAGNITUDE, expected)
    return biases


def _plain(value: object) -> object:
    """The Python equivalent of a numpy scalar."""
    return value.item() if isinstance(value, np.generic | np.ndarray) and value.ndim == 0 else value


def _unknown(name: object, others: Collection[str]) -> RequestError:
    known = sorted([*SAMPLING_OPTIONS, *others])
    close = difflib.get_close_matches(name[:_MAX_SHOWN].lower(), known, n=1) if isinstance(name, str) else []
    listed = f"the sampling options are {', '.join(sorted(SAMPLING_OPTIONS))}; docs/usage.md has the rest."
    remedy = f"did you mean {close[0]}?" if close else listed
    return RequestError(f"Unknown option {_shown(name)}; {remedy}")


def _invalid(name: str, expected: str, value: object) -> RequestError:
    return RequestError(f"{name} must be {expected}, not {_shown(value)}.")


def _shown(value: object) -> str:
    """A short description on one line, however large the value is."""
    if isinstance(value, str):
        return repr(value) if len(value) <= _MAX_SHOWN else f"a string of {len(value)} characters"
    if isinstance(value, int) and abs(value) >= 10**_MAX_SHOWN:
        return f"an integer of {value.bit_length()} bits"
    if value is None or isinstance(value, int | float):
        return repr(value)
    return f"a value of type {type(value).__name__}"

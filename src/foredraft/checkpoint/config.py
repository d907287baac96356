"""Typed, validated access to a checkpoint's JSON settings."""

from __future__ import annotations

import reprlib
import sys
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from foredraft.errors import ModelError

Default = TypeVar("Default")
_REQUIRED: Any = object()


class Config:
    """A JSON object's settings. Each getter takes one or more spellings of a key, and the first that is not null wins.

    A value of the wrong type, or a missing one with no default, is a ModelError. Defaults are returned unchecked.
    """

    def __init__(self, values: Mapping[str, Any], source: str, file: str = "config.json", prefix: str = "") -> None:
        self.source = source
        self._values = values
        self.file = file
        self._prefix = prefix

    @property
    def model_type(self) -> str:
        return self.text("model_type")

    def keys(self) -> list[str]:
        return list(self._values)

    def has(self, key: str) -> bool:
        """Whether the key is present, even if null."""
        return key in self._values

    def get(self, key: str) -> Any:
        """The raw value, or None."""
        return self._values.get(key)

    def integer(self, *keys: str, default: Default = _REQUIRED, minimum: int = 1) -> int | Default:
        expected = f"an integer of at least {minimum}"
        value: int | None = self._find(keys, default, expected, lambda raw: type(raw) is int and raw >= minimum)
        return default if value is None else value

    def number(self, *keys: str, default: Default = _REQUIRED) -> float | Default:
        value = self._find(keys, default, "a finite number", _is_finite_number)
        return default if value is None else float(value)

    def flag(self, *keys: str, default: Default = _REQUIRED) -> bool | Default:
        value: bool | None = self._find(keys, default, "true or false", lambda raw: isinstance(raw, bool))
        return default if value is None else value

    def text(self, *keys: str, default: Default = _REQUIRED) -> str | Default:
        value: str | None = self._find(keys, default, "a string", lambda raw: isinstance(raw, str))
        return default if value is None else value

    def section(self, *keys: str) -> Config:
        """A nested object, which is empty if absent."""
        values = self._find(keys, None, "an object", lambda raw: isinstance(raw, dict))
        return Config(values or {}, self.source, self.file, f"{self._prefix}{self.spelling(*keys)}.")

    def with_defaults(self, defaults: Mapping[str, Any]) -> Config:
        """These values for the keys that are absent. A key that is null stays so."""
        return Config({**defaults, **self._values}, self.source, self.file, self._prefix)

    def overridden(self, values: Mapping[str, Any]) -> Config:
        return Config({**self._values, **values}, self.source, self.file, self._prefix)

    def invalid(self, key: str, expected: str) -> ModelError:
        """The error to raise when the value under `key` is not `expected`."""
        found = reprlib.repr(self.get(key))
        return ModelError(f"{self.source}: {self._prefix}{key} in {self.file} is {found}; it must be {expected}")

    def spelling(self, *keys: str) -> str:
        """The one of `keys` that a getter reads."""
        return next((key for key in keys if self.get(key) is not None), keys[0])

    def _find(self, keys: tuple[str, ...], default: object, expected: str, accepts: Callable[[Any], bool]) -> Any:
        key = self.spelling(*keys)
        value = self.get(key)
        if value is None and default is _REQUIRED:
            names = " or ".join(self._prefix + key for key in keys)
            raise ModelError(f"{self.source}: {self.file} has no {names}; set it to {expected}")
        if value is not None and not accepts(value):
            raise self.invalid(key, expected)
        return value


def _is_finite_number(value: Any) -> bool:
    # Unlike math.isfinite, a comparison does not overflow on a huge integer.
    return type(value) in (int, float) and abs(value) <= sys.float_info.max

"""The arguments of `LLM`, checked before anything is downloaded."""

from __future__ import annotations

import numbers
import os
import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, TypeAlias, runtime_checkable

from foredraft.backends.cpu import WEIGHT_FORMATS
from foredraft.drafters import UserDrafter
from foredraft.engine.options import checked_lookahead
from foredraft.errors import RequestError, shown
from foredraft.sampling import VERIFIERS

MAX_THREADS = 1024
MAX_DRAFTS = 8
MAX_RANKS = 1024

_CACHE_SHARE = 0.7
"""Of the memory that is available once the models are loaded."""
_UNKNOWN_MEMORY = 8_000_000_000

_DEVICE = re.compile(r"auto|cpu|mps|cuda(:(0|[1-9][0-9]?))?")
_HALF_DTYPES = ("bfloat16", "float16")


@runtime_checkable
class LoadedModel(Protocol):
    """A model that transformers has loaded, or a wrapper round one, such as PEFT's."""

    def named_parameters(self) -> Any: ...


ModelName: TypeAlias = "str | os.PathLike[str]"
ModelChoice: TypeAlias = "ModelName | LoadedModel"
DraftChoice: TypeAlias = "ModelChoice | UserDrafter"


@dataclass(frozen=True)
class Settings:
    """Every argument of `LLM` but the model. Making one checks them."""

    draft: DraftChoice | Sequence[DraftChoice] | None = "auto"
    lookahead: int | str = "auto"
    verifier: str = "auto"
    weights: str = "original"
    draft_weights: str = "auto"
    backend: str = "auto"
    threads: int | None = None
    revision: str | None = None
    max_context: int | None = None
    cache_bytes: int | None = None
    device: str | None = None
    dtype: str | None = None
    tokenizer: object | None = None
    compile_draft: bool = False
    tensor_parallel: int | None = None
    adapter: ModelName | None = None

    def __post_init__(self) -> None:
        checked_lookahead(self.lookahead)
        _check_choice("verifier", self.verifier, ["auto", *VERIFIERS])
        _check_choice("weights", self.weights, WEIGHT_FORMATS)
        _check_choice("draft_weights", self.draft_weights, ["auto", *WEIGHT_FORMATS])
        _check_choice("backend", self.backend, ["auto", "native", "triton", "transformers"])
        if self.device is not None and not (isinstance(self.device, str) and _DEVICE.fullmatch(self.device)):
            raise _invalid("device", self.device, "one of auto, cpu, cuda, cuda:N, mps")
        _check_choice("dtype", "auto" if self.dtype is None else self.dtype, ["auto", "float32", *_HALF_DTYPES])
        _check_count("threads", self.threads, 1, MAX_THREADS)
        _check_count("max_context", self.max_context, 2, 1 << 40)
        _check_count("cache_bytes", self.cache_bytes, 1, 1 << 60)
        _check_count("tensor_parallel", self.tensor_parallel, 1, MAX_RANKS)
        if not isinstance(self.compile_draft, bool):
            raise _invalid("compile_draft", self.compile_draft, "True or False")
        if self.revision is not None and not isinstance(self.revision, str):
            raise _invalid("revision", self.revision, "a branch, tag or commit name")
        if self.adapter is not None and (not isinstance(self.adapter, (str, os.PathLike)) or self.adapter == ""):
            raise _invalid("adapter", self.adapter, "the Hub id or folder of one PEFT LoRA")
        if len(self.drafts) > MAX_DRAFTS:
            raise RequestError(f"draft lists {len(self.drafts)} drafts; give at most {MAX_DRAFTS}")
        for draft in self.drafts:
            kinds = (str, os.PathLike, UserDrafter, LoadedModel)
            if not isinstance(draft, kinds) or isinstance(draft, type) or draft == "":
                raise _invalid(
                    "draft",
                    draft,
                    "auto, none, lookup, recycle, self, mtp, a model, or an object with a propose method",
                )
        if "none" in self.drafts and len(self.drafts) > 1:
            raise RequestError("draft lists none beside other drafts; give one or the other")
        if self.backend == "triton" and (asked := self.needs_native or self.needs_transformers):
            quantising = "; for fewer bits there, give a GGUF file" * (self.weights != "original")
            raise RequestError(f"{asked} does not go with backend 'triton'; drop one of them{quantising}")
        if self.needs_native and self.needs_transformers:
            raise RequestError(
                f"{self.needs_native} needs the native backend and {self.needs_transformers} needs transformers; "
                "drop one of them"
            )
        if self.compile_draft and self.draft_weights not in ("auto", "original"):
            raise RequestError("compile_draft is for transformers, and quantised draft_weights are native; drop one")

    def cache_budget(self, available: int | None) -> int:
        return self.cache_bytes or int(_CACHE_SHARE * (_UNKNOWN_MEMORY if available is None else available))

    @property
    def shards(self) -> int:
        return int(self.tensor_parallel or 1)

    @property
    def needs_native(self) -> str:
        """The arguments, if any, that only the native backend can apply to the target."""
        asked = {"backend 'native'": self.backend == "native", f"weights {self.weights!r}": self.weights != "original"}
        asked |= {
            "draft 'self'": "self" in self.drafts,
            "draft 'mtp'": "mtp" in self.drafts and self.backend != "triton",
        }
        return " with ".join(name for name, given in asked.items() if given)

    @property
    def needs_transformers(self) -> str:
        """The arguments, if any, that only the transformers backend can apply to the target."""
        asked = {
            "backend 'transformers'": self.backend == "transformers",
            f"device {self.device!r}": self.device not in (None, "auto", "cpu") and self.backend != "triton",
            f"dtype {self.dtype!r}": self.dtype in _HALF_DTYPES and self.backend != "triton",
            "tensor_parallel": self.shards > 1,
        }
        return " with ".join(name for name, given in asked.items() if given)

    @property
    def drafts(self) -> list[DraftChoice]:
        if self.draft is None:
            return ["none"]
        return list(self.draft) if isinstance(self.draft, (list, tuple)) else [self.draft]  # type: ignore[list-item]


def _check_choice(name: str, value: object, choices: Collection[str]) -> None:
    if not isinstance(value, str) or value not in choices:
        raise _invalid(name, value, f"one of {', '.join(choices)}")


def _check_count(name: str, value: object, lowest: int, highest: int) -> None:
    if value is None:
        return
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < lowest:
        raise _invalid(name, value, f"an integer of at least {lowest}")
    if int(value) > highest:
        raise _invalid(name, value, f"at most {highest}")


def _invalid(name: str, value: object, expected: str) -> RequestError:
    return RequestError(f"{name} is {shown(value)}; it must be {expected}")

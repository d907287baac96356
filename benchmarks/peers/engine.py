"""What the comparison asks of an engine, and what it gets back."""

import os
from dataclasses import dataclass
from pathlib import Path, PurePath
from typing import Any, Literal, Protocol, TypeAlias

from foredraft import ForedraftError

Mode: TypeAlias = Literal["speculative", "plain", "prefill"]
"""What a setting is chosen for. The setting that decodes fastest may not be the one that reads a prompt fastest."""

MODES: tuple[Mode, ...] = ("speculative", "plain", "prefill")

Setting: TypeAlias = dict[str, Any]
"""JSON values, under the engine's own names for them."""

WARM_UP = "The ferry leaves at nine, calls at both islands, and is back by noon. On Sundays the ferry leaves at"


class PeerError(ForedraftError):
    """A peer is not set up, or has failed."""


@dataclass(frozen=True)
class Request:
    prompt: list[int]
    seed: int
    max_tokens: int
    temperature: float
    top_p: float = 1.0
    stop: tuple[str, ...] = ()


@dataclass(frozen=True)
class Run:
    version: str
    token_ids: list[int]
    """Includes the token that stopped generation."""
    prompt_tokens: int
    first_token_seconds: float
    decode_seconds: float
    decode_tokens: int
    """The `decode_` fields cover what came after the first output."""


def decoding(run: Run) -> tuple[float, int]:
    return run.decode_seconds, run.decode_tokens


def prefill(run: Run) -> tuple[float, int]:
    return run.first_token_seconds, run.prompt_tokens


def end_to_end(run: Run) -> tuple[float, int]:
    return run.first_token_seconds + run.decode_seconds, len(run.token_ids)


class Engine(Protocol):
    name: str

    def run(self, weights: str, setting: Setting, request: Request, warm_up: Request) -> Run:
        """Time `request` with no prefix cached, on an engine that has answered `warm_up`. Use no CPU afterwards."""


class Peer(Engine, Protocol):
    def choices(self, weights: str, mode: Mode, workload: str, *, greedy: bool) -> list[list[Setting]]:
        """The decisions that make up a setting, each with its likeliest answer first. Empty if the peer sits out."""

    def close(self) -> None:
        """End its processes, to free their memory. A later run starts them again."""


@dataclass(frozen=True)
class Models:
    """The target and the draft, by Hub id or folder, and the folder that holds their converted copies."""

    target: str
    draft: str
    folder: Path

    def gguf(self, model: str, kind: str) -> Path:
        return self.folder / f"{PurePath(model).name}-{kind}.gguf"

    def openvino(self, model: str, kind: str) -> Path:
        return self.folder / f"{PurePath(model).name}-openvino-{kind}"


def peer_environment() -> dict[str, str]:
    """Foredraft asks for huge pages itself, and this has malloc ask for a peer's."""
    tunables = filter(None, ["glibc.malloc.hugetlb=1", os.environ.get("GLIBC_TUNABLES")])
    return os.environ | {"GLIBC_TUNABLES": ":".join(tunables)}


def require(*paths: Path) -> None:
    for path in paths:
        if not path.exists():
            raise PeerError(f"{path} is missing; docs/peers.md says how to set up each peer and convert its models")

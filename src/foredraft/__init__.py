"""Faster language model generation by exact speculative sampling. The names here are the whole public API."""

from typing import TYPE_CHECKING, Any

from foredraft.errors import ContextLengthError, ForedraftError, GenerationError, ModelError, RequestError
from foredraft.results import Delta, Result, Stats, TokenLogprob, ToolCall

if TYPE_CHECKING:
    from foredraft.llm import LLM

__version__ = "0.1.0"

__all__ = [
    "LLM",
    "ContextLengthError",
    "Delta",
    "ForedraftError",
    "GenerationError",
    "ModelError",
    "RequestError",
    "Result",
    "Stats",
    "TokenLogprob",
    "ToolCall",
]

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        # On first use, so that the command can print its help, or catch a Ctrl-C, before numpy has loaded.
        if name == "LLM":
            from foredraft.llm import LLM

            return LLM
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

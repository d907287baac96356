"""Implementations of the Model and Cache protocols."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from foredraft.core import TYPICAL_GROWTH, Accelerator, Growth, Model


@dataclass(frozen=True)
class Deployment:
    """A model as it was loaded: where it runs, and what an engine can ask of it there."""

    model: Model
    backend: str
    device: str
    label: str
    """What does the arithmetic: an instruction set, or a device and a dtype."""
    threads: int
    free_memory: Callable[[], int | None]
    """For its caches."""
    growth: Growth = TYPICAL_GROWTH
    scores_trees: bool = True
    """Whether a tree takes one pass. If not, it takes one for each branch."""
    chunk: int = 0
    """The rows of a prompt to read in a pass, if it is slow with fewer."""
    cannot_speculate: str = ""
    """Why not, if so."""
    accelerator: Accelerator | None = None
    warm_up: Callable[[], None] = lambda: None
    """Does whatever would make its first passes slow."""

"""Finding the fastest way to run a network that gives the network's own logits, by trying each on a few tokens."""

from __future__ import annotations

import logging
import math
import random
from collections.abc import Callable
from functools import cached_property

import torch
from torch import Tensor

from foredraft.backends.transformers import library
from foredraft.backends.transformers.library import Network
from foredraft.backends.transformers.model import TorchModel
from foredraft.backends.transformers.packed import PackedModel
from foredraft.backends.transformers.replay import ReplayModel, Resumes
from foredraft.core import ROOT, Feed
from foredraft.errors import ModelError, one_line

log = logging.getLogger("foredraft")

_LENGTH, _PROMPT = 8, 5
# Errors are relative to the spread of the logits.
_LEAST_TOLERANCE = 1e-4
_ROUNDING_STEPS = 4
_BROKEN = {2: 0.25, 4: 0.01, 8: 0.01}
"""By the bytes in a number: an error that rounding cannot explain."""


def best_model(network: Network, agree: Callable[[bool], bool] = bool) -> TorchModel:
    """`agree` lets the ranks of a sharded model come to one verdict."""
    with torch.no_grad(), library.explained(network.name):
        trial = _Trial(network, agree)
        if network.takes_masks and trial.passes(packed := PackedModel(network)):
            return packed
        if not trial.is_causal():
            raise ModelError(f"{network.name} looks at later tokens; choose a causal language model")
        if not agree(trial.stepping_error < _BROKEN[network.dtype.itemsize]):
            return ReplayModel(network, Resumes.NEVER)
        sizes = trial.state_sizes()
        free = ReplayModel(network, Resumes.FREELY, *sizes)
        return free if trial.passes(free) else ReplayModel(network, Resumes.BY_SINGLE_TOKENS, *sizes)


class _Trial:
    def __init__(self, network: Network, agree: Callable[[bool], bool]) -> None:
        self._network = network
        self._agree = agree
        if network.max_context < _LENGTH:
            raise ModelError(f"{network.name} takes only {network.max_context} tokens; check its config")
        *self._text, self._stray = random.Random(0).choices(range(network.vocab_size), k=_LENGTH + 1)
        try:
            self._expected = network.read(self._text, range(_LENGTH))[0]
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            raise ModelError(
                f"{network.name} fails on a few tokens of text ({one_line(error)}); check that transformers runs it"
            ) from error
        if not self._expected.isfinite().any(-1).all():
            raise ModelError(f"{network.name} gives NaN or infinite logits; check its weights, or try another dtype")
        network.vocab_size = self._expected.shape[-1]

    def passes(self, model: TorchModel) -> bool:
        error = self._error(lambda: self._speculate(model))
        rounding = max(_LEAST_TOLERANCE, _ROUNDING_STEPS * torch.finfo(self._network.dtype).eps)
        if self._agree(error <= rounding):
            return True
        # Some models round worse than others. `generate`'s own way of stepping shows by how much.
        return self._agree(error <= _ROUNDING_STEPS * self.stepping_error < _BROKEN[self._network.dtype.itemsize])

    def is_causal(self) -> bool:
        changed = [*self._text[:_PROMPT], *[self._stray] * (_LENGTH - _PROMPT)]
        rows = self._network.read(changed, range(_PROMPT))[0]
        error = self._error(lambda: torch.cat([rows, self._expected[_PROMPT:]]))
        return self._agree(error < _BROKEN[self._network.dtype.itemsize])

    @cached_property
    def stepping_error(self) -> float:
        return self._error(lambda: self._step(ReplayModel(self._network, Resumes.BY_SINGLE_TOKENS)))

    def state_sizes(self) -> tuple[int, int]:
        """The bytes in a state of no tokens, and what each token adds."""
        short, long = (library.size_of(self._network.read(self._text[:n], (), keep=True)[1]) for n in (1, 2))
        return max(2 * short - long, 0), max(long - short, 0)

    def _step(self, model: TorchModel) -> Tensor:
        """Read the text in two parts. Another comes between them, in case the model keeps a state inside itself."""
        cache = model.new_cache()
        first = model.logits([Feed(cache, self._text[:_PROMPT], want=range(_PROMPT))])
        model.logits([Feed(model.new_cache(), [self._stray] * 2, want=[1])])
        return torch.cat([first, model.logits([Feed(cache, self._text[_PROMPT:], want=range(_LENGTH - _PROMPT))])])

    def _speculate(self, model: TorchModel) -> Tensor:
        """Read the text by way of a batch, a tree and a rejection."""
        text, stray, cache, other = self._text, self._stray, model.new_cache(), model.new_cache()
        prompt = model.logits([Feed(cache, text[:2], want=range(2)), Feed(other, [stray] * 2)])
        tree = Feed(cache, text[2:3], [stray, text[3], text[4], stray], [ROOT, ROOT, 1, 2], [0, 2, 3, 4])
        accepted = model.logits([Feed(other, [stray]), tree])[:3]
        cache.commit([1, 2])
        return torch.cat([prompt, accepted, model.logits([Feed(cache, text[5:], want=range(_LENGTH - 5))])])

    def _error(self, logits: Callable[[], Tensor]) -> float:
        try:
            found = logits()
        except torch.OutOfMemoryError:
            raise
        except Exception:  # a model that is called in a way that it does not expect can raise anything
            log.debug("%s failed a trial.", self._network.name, exc_info=True)
            return math.inf
        possible = self._expected > torch.finfo(torch.float16).min  # some models rule tokens out
        expected = self._expected[possible]
        error = float((found[possible] - expected).square().mean().sqrt() / expected.std().clamp(min=1e-20))
        return math.inf if math.isnan(error) else error

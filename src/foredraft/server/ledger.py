"""Sharing one device's memory between models. A cache counts at its whole budget, however little of it is in use."""

from __future__ import annotations

import ctypes
import gc
import sys
from collections.abc import Sequence

from foredraft import machine
from foredraft.engine.session import Session
from foredraft.errors import ForedraftError, ModelError
from foredraft.server.offers import Footprint, Offer

_WEIGHTS_WITH_DRAFTS = 1.3
"""A guess at a model's memory with its drafts, over that of its weights. An int4 copy adds about this."""


class Ledger:
    def __init__(self, offers: Sequence[Offer]) -> None:
        """The `offers` are all on one device."""
        self._offers = offers
        self._working_bytes = machine.working_bytes(offers[0].device)
        self._loaded: dict[Offer, tuple[Session, Footprint]] = {}
        self._empty = self._free()
        """The free memory when no model was last loaded."""

    def capacity(self) -> int:
        """The memory that the models have between them. It shrinks when other programs take more."""
        if not self._loaded:
            self._empty = self._free()
        held = 0
        for session, footprint in self._loaded.values():
            caches = session.occupancy()
            held += footprint.fixed + caches.cache_bytes + caches.prefix_bytes
        # Caches count what they share more than once, so `held` alone could promise too much.
        return min(self._empty, self._free() + held)

    def share(self) -> int:
        """Each model's cache budget if all of them are to be loaded together."""
        taken = sum(_WEIGHTS_WITH_DRAFTS * offer.listing.weight_bytes + self._working_bytes for offer in self._offers)
        return self._offers[0].settings.cache_budget(max(int(self.capacity() - taken), 0) // len(self._offers))

    def check_could_fit(self, offer: Offer) -> None:
        """So that no model is unloaded for one that would not fit even alone."""
        needed = offer.listing.weight_bytes + self._working_bytes
        most = max(self.capacity(), self._free() + sum(other.listing.weight_bytes for other in self._loaded))
        if needed > most:
            raise ModelError(
                f"it needs {machine.format_bytes(needed)} of memory, and {machine.format_bytes(most)} is available "
                "with no other model loaded; free some, or serve a smaller model or quantisation"
            )

    def has_room(self, offer: Offer) -> bool:
        """For a model that is loaded, by its footprint. For one that is not, by the least that this can be."""
        claimed = sum(footprint.fixed + footprint.cache for _, footprint in self._loaded.values())
        if offer not in self._loaded:
            claimed += offer.listing.weight_bytes + self._working_bytes + self.share()
        return claimed <= self.capacity()

    def enter(self, offer: Offer, session: Session, footprint: Footprint) -> None:
        self._loaded[offer] = session, footprint

    def strike(self, offer: Offer) -> None:
        del self._loaded[offer]

    def _free(self) -> int:
        if (free := self._offers[0].free_memory()) is None:
            raise ForedraftError("cannot tell how much memory is free here, so models cannot share it; serve just one")
        return free


def give_memory_back() -> None:
    """Return to the system what closed models and failed loads have left behind."""
    gc.collect()
    if (torch := sys.modules.get("torch")) and torch.cuda.is_initialized():
        torch.cuda.empty_cache()
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):  # glibc keeps small blocks, such as a tokenizer's
        trim(0)

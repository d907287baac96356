"""A host of several models, which loads each when it is first asked for and unloads others to make room."""

from __future__ import annotations

import asyncio
import logging
import threading
import time
from collections.abc import AsyncIterator, Callable, Sequence
from concurrent.futures import Future
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any, TypeVar

from foredraft.engine.session import Session
from foredraft.errors import ModelError
from foredraft.server.errors import ApiError, api_error
from foredraft.server.hosting import Host, Listing
from foredraft.server.ledger import Ledger, give_memory_back
from foredraft.server.offers import Offer
from foredraft.server.settings import Settings

logger = logging.getLogger(__name__)

T = TypeVar("T")


@dataclass(eq=False)
class _Stay:
    """One model's time in memory, from the request that asks for it until it is unloaded."""

    offer: Offer
    loading: asyncio.Task[ApiError | None] = field(init=False)
    session: Session | None = None
    users: int = 0
    """The requests that are using it or waiting for it."""
    last_used: float = 0.0
    vacated: asyncio.Event = field(default_factory=asyncio.Event)

    @property
    def name(self) -> str:
        return self.offer.listing.names[0]


class SwappingHost(Host):
    """Models load one at a time, in the order asked for.

    A model that must make room takes no more requests: later ones begin a new stay, and so wait their turn. That way
    a model that is never idle cannot keep another out.
    """

    def __init__(self, offers: Sequence[Offer], settings: Settings) -> None:
        super().__init__([offer.listing for offer in offers], settings)
        self._offers = {offer.listing: offer for offer in offers}
        devices = {offer.device for offer in offers}
        self._ledgers = {name: Ledger([offer for offer in offers if offer.device == name]) for name in devices}
        self._stays: dict[Offer, _Stay] = {}
        """Those that take new requests."""
        self._one_at_a_time = asyncio.Lock()
        self._errand: Future[Any] | None = None
        for offer in offers:
            self.metrics.unloaded(offer.listing.names[0])
            try:
                self._ledgers[offer.device].check_could_fit(offer)
            except ModelError as error:
                logger.warning("%s will not load as things stand: %s", offer.listing.names[0], error)

    @property
    def loading(self) -> bool:
        return self._errand is not None and not self._errand.done()

    @asynccontextmanager
    async def _holding(self, listing: Listing) -> AsyncIterator[Session]:
        offer = self._offers[listing]
        if (stay := self._stays.get(offer)) is None:
            stay = self._stays[offer] = _Stay(offer)
            stay.loading = asyncio.create_task(self._begin(stay))
        stay.users += 1
        try:
            if not stay.loading.done():
                await self.worker.wait_for(stay.loading)
            if failure := stay.loading.result():
                raise failure.again()
            assert stay.session
            yield stay.session
        finally:
            stay.users, stay.last_used = stay.users - 1, time.monotonic()
            if not stay.users:
                stay.vacated.set()

    async def _begin(self, stay: _Stay) -> ApiError | None:
        """Load a model, unless its requests have all left. The result is the error for them, if it fails."""
        async with self._one_at_a_time:
            try:
                self._ledgers[stay.offer.device].check_could_fit(stay.offer)
                await self._make_room(stay)
                if stay.users:
                    await self._load(stay)
                else:
                    del self._stays[stay.offer]
                return None
            except Exception as error:
                cause = "there is not enough memory; free some" if isinstance(error, MemoryError) else api_error(error)
                failure = ApiError(f"cannot load {stay.name}: {cause}", 500, code="load_failed", param="model")
                del cause  # it may be the error itself, whose traceback holds what was loaded
            logger.warning("%s", failure)
            self.metrics.failed_to_load(stay.name)
            await self._end(stay)
            return failure

    async def _load(self, stay: _Stay) -> None:
        offer, ledger, start = stay.offer, self._ledgers[stay.offer.device], time.monotonic()
        logger.info("Loading %s.", stay.name)
        stay.session, footprint = await self._in_thread(partial(offer.load, ledger.capacity(), ledger.share()))
        logger.info("Loaded %s in %.1f s.", stay.name, time.monotonic() - start)
        ledger.enter(offer, stay.session, footprint)
        self._welcome(offer.listing, stay.session)
        await self._make_room(stay)  # only now are its drafts and its cache budget known
        offer.listing.mark_loaded(stay.session)

    async def _make_room(self, stay: _Stay) -> None:
        """Unload the least recently used idle models, or failing those the least busy, until this one fits."""
        device = stay.offer.device
        while (stay.users or stay.session) and not self._ledgers[device].has_room(stay.offer):
            others = [other for other in self._stays.values() if other.session and other.offer.device == device]
            if not (others := [other for other in others if other is not stay]):
                return
            leaving = min(others, key=lambda other: (other.users, other.last_used))
            when = " once its requests have finished" if leaving.users else ""
            logger.info("Unloading %s%s, to make room for %s.", leaving.name, when, stay.name)
            await self._end(leaving)

    async def _end(self, stay: _Stay) -> None:
        del self._stays[stay.offer]
        stay.offer.listing.loaded = False
        if stay.session:
            while stay.users and stay.loading.done():
                stay.vacated.clear()
                await stay.vacated.wait()
            await self.worker.release(stay.session)
            await self._in_thread(stay.session.close)
            self._ledgers[stay.offer.device].strike(stay.offer)
            stay.session = None
            self.metrics.unloaded(stay.name)
        await self._in_thread(give_memory_back)

    async def _in_thread(self, work: Callable[[], T]) -> T:
        """Unlike an executor's, this thread does not keep the server from stopping."""
        self._errand = future = Future[T]()

        def run() -> None:
            try:
                future.set_result(work())
            except BaseException as error:  # a panic in a Rust extension is not an Exception
                future.set_exception(error if isinstance(error, Exception) else api_error(error))

        future.set_running_or_notify_cancel()
        threading.Thread(target=run, name="foredraft-loader", daemon=True).start()
        return await asyncio.wrap_future(future)

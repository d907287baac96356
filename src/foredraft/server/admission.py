"""The way in for every request that needs a model: read it, find the model, check for room, prepare it and answer."""

from __future__ import annotations

import asyncio
import json
import logging
from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack
from functools import partial
from typing import TypeAlias, TypeVar

from fastapi import Request, Response
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Receive, Scope, Send

from foredraft.server.bodies import Json, json_response
from foredraft.server.exchange import Exchange
from foredraft.server.fields import RequestFields, parse
from foredraft.server.hosting import Host, Hosted
from foredraft.server.intake import Intake
from foredraft.server.replies import Reply, client_leaves
from foredraft.server.settings import Settings

logger = logging.getLogger(__name__)

F = TypeVar("F", bound=RequestFields)
T = TypeVar("T")

Prepare: TypeAlias = Callable[[F, Hosted], Exchange | Json]
"""Makes an exchange of a request's fields, or else its whole answer if there is nothing to generate."""


class Admission:
    def __init__(self, host: Host, settings: Settings) -> None:
        self.host = host
        self._settings = settings
        self._intake = Intake()

    def endpoint(self, kind: type[F], prepare: Prepare[F]) -> Callable[[Request], Awaitable[Response]]:
        """The handler of a route whose body has the fields `kind`. `prepare` runs in a thread."""

        async def handler(request: Request) -> Response:
            return _Deferred(partial(self._serve, kind, prepare))

        return handler

    async def read(self, request: Request, kind: type[F]) -> F:
        """The fields of a request that loads no model."""
        async with self._intake.turn(request) as turn:
            return await turn.in_thread(partial(parse, kind, turn.body))

    async def _serve(self, kind: type[F], prepare: Prepare[F], scope: Scope, receive: Receive, send: Send) -> None:
        async with AsyncExitStack() as held:
            await (await self._admit(Request(scope, receive), kind, prepare, held))(scope, receive, send)

    async def _admit(self, request: Request, kind: type[F], prepare: Prepare[F], held: AsyncExitStack) -> ASGIApp:
        """The answer to send. Its model stays loaded until `held` closes."""
        async with self._intake.turn(request) as turn:
            fields = await turn.in_thread(partial(parse, kind, turn.body))
            loaded, using = self.host.listing(fields.model).loaded, self.host.use(fields.model)
            self.host.worker.check_room(fields.choice_count)
            if loaded:
                model = await held.enter_async_context(using)
            else:
                async with turn.set_aside():
                    model = await _while_connected(held.enter_async_context(using), request)
            fields.model = model.name
            return await turn.in_thread(partial(self._prepared, fields, model, prepare))

    def _prepared(self, fields: F, model: Hosted, prepare: Prepare[F]) -> ASGIApp:
        prepared = prepare(fields, model)
        if not isinstance(prepared, Exchange):
            return json_response(prepared)
        if self._settings.log_prompts:
            given = fields.model_dump(include=fields.prompt_fields, exclude_defaults=True)
            logger.info("%s: %s", prepared.id, json.dumps(given, ensure_ascii=False))
        return Reply(prepared, model, self._settings.keep_alive_seconds)


class _Deferred(Response):
    """A response that does its route's work as it is sent, so that one block can hold the model throughout."""

    def __init__(self, app: ASGIApp) -> None:
        super().__init__()
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self._app(scope, receive, send)


async def _while_connected(work: Awaitable[T], request: Request) -> T:
    """The result of `work`, which is cancelled if the client leaves first."""
    working, leaving = asyncio.ensure_future(work), asyncio.ensure_future(client_leaves(request.receive))
    try:
        await asyncio.wait([working, leaving], return_when=asyncio.FIRST_COMPLETED)
    finally:
        working.cancel()
        leaving.cancel()
        await asyncio.wait([working, leaving])
    if working.cancelled():
        raise ClientDisconnect
    return working.result()

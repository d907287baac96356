"""The FastAPI application and its routes."""

from __future__ import annotations

import json
import logging
import time
from collections.abc import Callable
from functools import partial
from typing import NoReturn, TypeVar

from fastapi import FastAPI, Request, Response
from fastapi.middleware.cors import CORSMiddleware
from starlette.exceptions import HTTPException

from foredraft.engine.session import Session
from foredraft.server import playground
from foredraft.server.bodies import encode_json
from foredraft.server.chat import chat_exchange
from foredraft.server.completions import completion_exchange
from foredraft.server.errors import ApiError
from foredraft.server.exchange import Exchange, Json
from foredraft.server.gate import Gate
from foredraft.server.hosting import Host
from foredraft.server.intake import Intake
from foredraft.server.metrics import CONTENT_TYPE, Metrics
from foredraft.server.replies import Reply
from foredraft.server.schemas import ChatFields, CompletionFields, GenerationFields, parse
from foredraft.server.settings import Settings
from foredraft.server.tools import detect_format

logger = logging.getLogger(__name__)

F = TypeVar("F", bound=GenerationFields)


def create_app(host: Host, metrics: Metrics, settings: Settings) -> FastAPI:
    # FastAPI's own documentation pages load their scripts from other sites.
    app = FastAPI(openapi_url=None, exception_handlers={HTTPException: _no_route})
    app.add_middleware(Gate, settings=settings, metrics=metrics)
    if settings.cors_origins:
        app.add_middleware(
            CORSMiddleware, allow_origins=settings.cors_origins, allow_methods=["GET", "POST"], allow_headers=["*"]
        )
    started, intake = int(time.time()), Intake()
    call_format = detect_format

    def prepare_chat(fields: ChatFields, session: Session) -> Exchange:
        return chat_exchange(fields, session, call_format=call_format(session.tokenizer))

    def card(name: str) -> Json:
        facts = {"id": host.resolve(name), "object": "model", "created": started, "owned_by": "foredraft"}
        return facts | {"max_model_len": host.listing(name).max_context}

    async def generate(request: Request, kind: type[F], prepare: Callable[[F, Session], Exchange]) -> Reply:
        async with intake.turn(request) as body:
            fields = await intake.in_thread(partial(parse, kind, body))
        hosted = await request.scope["fastapi_middleware_astack"].enter_async_context(host.use(fields.model))
        fields.model = hosted.name
        hosted.worker.check_room(fields.choice_count)
        exchange = await intake.in_thread(partial(prepare, fields, hosted.session))
        if settings.log_prompts:
            given = fields.model_dump(include={"messages", "prompts"}, exclude_defaults=True)
            logger.info("%s: %s", exchange.id, json.dumps(given, ensure_ascii=False))
        return Reply(exchange, hosted, settings.keep_alive_seconds)

    @app.post("/v1/chat/completions")
    async def chat(request: Request) -> Response:
        return await generate(request, ChatFields, prepare_chat)

    @app.post("/v1/completions")
    async def complete(request: Request) -> Response:
        return await generate(request, CompletionFields, completion_exchange)

    @app.get("/v1/models")
    async def models() -> Response:
        return _json({"object": "list", "data": [card(name) for name in host.names]})

    @app.get("/v1/models/{name:path}")
    async def one_model(name: str) -> Response:
        return _json(card(name))

    @app.api_route("/health", methods=["GET", "HEAD"])
    async def health() -> Response:
        host.check_health()
        return _json({"status": "ok"})

    @app.get("/metrics")
    async def exposition() -> Response:
        return Response(metrics.exposition(), media_type=CONTENT_TYPE)

    app.include_router(playground.router)
    return app


def _json(value: Json) -> Response:
    return Response(encode_json(value), media_type="application/json")


async def _no_route(request: Request, error: HTTPException) -> NoReturn:
    routes = "POST /v1/chat/completions, POST /v1/completions or GET /v1/models"
    raise ApiError(f"there is no {request.method} {request.scope['path'][:80]}; use {routes}", error.status_code)

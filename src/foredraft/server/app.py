"""The FastAPI application: the protocols' routes and the server's own, behind the gate."""

from __future__ import annotations

from typing import NoReturn

from fastapi import FastAPI, Request, Response
from fastapi.middleware.cors import CORSMiddleware
from starlette.exceptions import HTTPException

from foredraft.server import playground, protocols
from foredraft.server.admission import Admission
from foredraft.server.bodies import json_response
from foredraft.server.errors import ApiError
from foredraft.server.gate import Gate
from foredraft.server.hosting import Host
from foredraft.server.metrics import CONTENT_TYPE, Metrics
from foredraft.server.settings import Settings


def create_app(host: Host, metrics: Metrics, settings: Settings) -> FastAPI:
    # FastAPI's own documentation pages load their scripts from other sites.
    app = FastAPI(openapi_url=None, exception_handlers={HTTPException: _no_route})
    app.add_middleware(Gate, settings=settings, metrics=metrics)
    if settings.cors_origins:
        methods = ["GET", "POST", "DELETE"]
        app.add_middleware(
            CORSMiddleware, allow_origins=settings.cors_origins, allow_methods=methods, allow_headers=["*"]
        )
    for router in (*protocols.routers(Admission(host, settings)), playground.router):
        app.include_router(router)

    @app.api_route("/health", methods=["GET", "HEAD"])
    async def health() -> Response:
        host.check_health()
        return json_response({"status": "ok"})

    @app.get("/metrics")
    async def exposition() -> Response:
        return Response(metrics.exposition(), media_type=CONTENT_TYPE)

    return app


async def _no_route(request: Request, error: HTTPException) -> NoReturn:
    routes = protocols.dialect_of(request.scope).routes
    raise ApiError(f"there is no {request.method} {request.scope['path'][:80]}; use {routes}", error.status_code)

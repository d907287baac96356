"""The APIs that the server speaks, a file each. A file translates JSON to the library's terms and back, and no more."""

from __future__ import annotations

from fastapi import APIRouter
from starlette.types import Scope

from foredraft.server.admission import Admission
from foredraft.server.errors import Dialect
from foredraft.server.protocols import (
    anthropic,
    chat,
    completions,
    llama_server,
    models,
    ollama,
    ollama_models,
    openai,
    responses,
)


def routers(admission: Admission) -> list[APIRouter]:
    files = (chat, completions, responses, anthropic, models, ollama, ollama_models, llama_server)
    return [each.routes(admission) for each in files]


def dialect_of(scope: Scope) -> Dialect:
    """The dialect that a request's client expects, even where the route does not exist."""
    if anthropic.is_client(scope):
        return anthropic.DIALECT
    if scope["path"].startswith("/api/"):
        return ollama.DIALECT
    return llama_server.DIALECT if scope["path"] in llama_server.PATHS else openai.DIALECT

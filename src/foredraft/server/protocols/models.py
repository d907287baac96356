"""`/v1/models`, which OpenAI and Anthropic each write in their own way."""

from __future__ import annotations

from datetime import datetime, timezone

from fastapi import APIRouter, Request, Response

from foredraft.server.admission import Admission
from foredraft.server.bodies import Json, json_response
from foredraft.server.protocols import anthropic


def routes(admission: Admission) -> APIRouter:
    router, host, started = APIRouter(), admission.host, datetime.now(timezone.utc).replace(microsecond=0)

    def card(asked: str, request: Request) -> Json:
        name, listing = host.resolve(asked), host.listing(asked)
        if anthropic.is_client(request.scope):
            facts = {"created_at": started.isoformat(), "lifecycle": "active", "max_input_tokens": listing.max_context}
            return {"id": name, "type": "model", "display_name": name, **facts}
        return {"id": name, "object": "model", "created": int(started.timestamp()), "owned_by": "foredraft"} | {
            "max_model_len": listing.max_context,
            "chat_template": listing.has_chat_template,
            "speculative": listing.has_draft,
        }

    @router.get("/v1/models")
    async def models(request: Request) -> Response:
        page = {"has_more": False, "first_id": host.names[0], "last_id": host.names[-1]}
        head = page if anthropic.is_client(request.scope) else {"object": "list"}
        return json_response({**head, "data": [card(name, request) for name in host.names]})

    @router.get("/v1/models/{name:path}")
    async def one_model(name: str, request: Request) -> Response:
        return json_response(card(name, request))

    return router

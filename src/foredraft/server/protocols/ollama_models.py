"""The routes by which Ollama's front ends find a server's models. None of them loads one."""

from __future__ import annotations

import asyncio
import hashlib
from datetime import datetime, timezone

from fastapi import APIRouter, Request, Response
from pydantic import AliasChoices, Field

from foredraft import __version__
from foredraft.server.admission import Admission
from foredraft.server.bodies import Json, json_response
from foredraft.server.fields import RequestFields
from foredraft.server.hosting import Listing

OLLAMA_VERSION = "0.13.4"
"""Clients choose their features by Ollama's version, and some refuse an old one."""

_NEVER = "2100-01-01T00:00:00Z"


class ShowFields(RequestFields):
    model: str = Field("", validation_alias=AliasChoices("model", "name"))


def routes(admission: Admission) -> APIRouter:
    router, host, started = APIRouter(), admission.host, datetime.now(timezone.utc).isoformat()

    def entry(name: str) -> Json:
        listing = host.listing(name)
        digest = hashlib.sha256(listing.names[0].encode()).hexdigest()
        return {"name": name, "model": name, "digest": digest, "size": listing.weight_bytes} | _details(listing)

    @router.api_route("/api/version", methods=["GET", "HEAD"])
    async def version() -> Response:
        return json_response({"version": OLLAMA_VERSION, "foredraft": __version__})

    @router.api_route("/api/tags", methods=["GET", "HEAD"])
    async def tags() -> Response:
        return json_response({"models": [entry(name) | {"modified_at": started} for name in host.names]})

    @router.get("/api/ps")
    async def loaded() -> Response:
        models = [
            entry(name) | {"expires_at": _NEVER, "size_vram": 0, "context_length": listing.max_context}
            for name in host.names
            if (listing := host.listing(name)).loaded and name == listing.names[0]
        ]
        return json_response({"models": models})

    @router.post("/api/show")
    async def show(request: Request) -> Response:
        name = host.resolve((await admission.read(request, ShowFields)).model)
        listing = host.listing(name)
        able = {"completion": True, "tools": listing.has_chat_template is not False}
        if listing.loaded:
            async with host.use(name) as model:
                thinks = await asyncio.to_thread(lambda: model.session.thinks)  # the first time, it runs the template
                able |= {"insert": model.session.fills_in, "thinking": thinks}
        facts = {
            "general.architecture": listing.details.family,
            "general.basename": name,
            "general.parameter_count": listing.parameters,
            f"{listing.details.family}.context_length": listing.max_context,
        }
        return json_response(
            dict.fromkeys(("modelfile", "parameters", "template"), "")
            | _details(listing)
            | {"model_info": facts, "capabilities": [each for each in able if able[each]], "modified_at": started}
        )

    return router


def _details(listing: Listing) -> Json:
    millions = listing.parameters / 1e6
    size = f"{millions / 1000:.1f}B" if millions >= 1000 else f"{millions:.2f}M"
    details = listing.details
    return {
        "details": {
            "parent_model": "",
            "format": details.file_format,
            "family": details.family,
            "families": [details.family],
            "parameter_size": size,
            "quantization_level": details.precision,
        }
    }

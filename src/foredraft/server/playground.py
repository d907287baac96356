"""The playground, a web page that is served at `/`."""

from __future__ import annotations

import base64
import hashlib
import re
from importlib.resources import files

from fastapi import APIRouter, Response

PAGE = files("foredraft.server").joinpath("playground.html").read_text(encoding="utf-8")


def _source(tag: str) -> str:
    (code,) = re.findall(rf"<{tag}>(.*?)</{tag}>", PAGE, re.DOTALL)
    return f"'sha256-{base64.b64encode(hashlib.sha256(code.encode()).digest()).decode()}'"


HEADERS = {
    # The page may run its own script and talk to this server, and nothing else.
    "Content-Security-Policy": f"default-src 'none'; script-src {_source('script')}; style-src {_source('style')}; "
    "connect-src 'self'; img-src data:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
}

PATHS = ("/",)
"""The page's files, which hold no secret and need no key."""

router = APIRouter()


@router.get("/")
async def _page() -> Response:
    return Response(PAGE, headers=HEADERS, media_type="text/html")

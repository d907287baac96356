"""The playground: a web page at `/`, with its style and scripts under `/playground/`."""

from __future__ import annotations

from importlib.resources import files
from pathlib import PurePath

from fastapi import APIRouter, Request, Response

_MEDIA_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript"}
_FILES = {
    "/" if file.name == "index.html" else f"/playground/{file.name}": (file.read_bytes(), media_type)
    for file in files(__name__).iterdir()
    if (media_type := _MEDIA_TYPES.get(PurePath(file.name).suffix))
}
_HEADERS = {
    # The page may load its own files and talk to this server. The browser refuses to turn any string into HTML.
    "Content-Security-Policy": "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; "
    "img-src data:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
    "require-trusted-types-for 'script'; trusted-types 'none'",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-cache",  # or an upgrade could mix old scripts with new
}

PATHS = tuple(_FILES)
"""The page's files, which hold no secret and need no key."""


async def _send_file(request: Request) -> Response:
    content, media_type = _FILES[request.scope["route"].path]
    return Response(content, headers=_HEADERS, media_type=media_type)


router = APIRouter()
for path in PATHS:
    router.add_api_route(path, _send_file, methods=["GET", "HEAD"])

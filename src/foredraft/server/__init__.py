"""An HTTP server that speaks OpenAI's API. It needs the `serve` extra."""

from foredraft.server.hosting import SingleHost
from foredraft.server.process import Server, bind, is_loopback
from foredraft.server.settings import Settings

__all__ = ["Server", "Settings", "SingleHost", "bind", "is_loopback"]

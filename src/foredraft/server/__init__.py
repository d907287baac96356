"""An HTTP server that speaks OpenAI's API. It needs the `serve` extra."""

from foredraft.server.hosting import SingleHost
from foredraft.server.offers import offer
from foredraft.server.process import Server, bind, is_loopback
from foredraft.server.settings import Settings
from foredraft.server.swapping import SwappingHost

__all__ = ["Server", "Settings", "SingleHost", "SwappingHost", "bind", "is_loopback", "offer"]

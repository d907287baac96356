"""An HTTP server that speaks OpenAI's, Anthropic's, Ollama's and llama-server's APIs. It needs the `serve` extra."""

from foredraft.server.hosting import SingleHost
from foredraft.server.offers import load_now, offer
from foredraft.server.process import Server, bind, is_loopback
from foredraft.server.settings import Settings
from foredraft.server.swapping import SwappingHost

__all__ = ["Server", "Settings", "SingleHost", "SwappingHost", "bind", "is_loopback", "load_now", "offer"]

"""Loading: takes the arguments of `LLM`, and gives a session."""

from foredraft.loading.assembly import assemble, load
from foredraft.loading.settings import Settings

__all__ = ["Settings", "assemble", "load"]

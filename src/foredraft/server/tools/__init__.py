"""Tool calls: how a model writes them, making it write one, and reading them out of its text."""

from foredraft.server.tools.formats import CallFormat, detect_format, template_messages
from foredraft.server.tools.grammar import call_grammar, strict_arguments_grammar
from foredraft.server.tools.offer import Offer, offer_in
from foredraft.server.tools.parser import CallParser, CallPart

__all__ = [
    "CallFormat",
    "CallParser",
    "CallPart",
    "Offer",
    "call_grammar",
    "detect_format",
    "offer_in",
    "strict_arguments_grammar",
    "template_messages",
]

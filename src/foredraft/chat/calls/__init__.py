"""Tool calls in a model's own format: learning the format, reading calls from a reply, and enforcing them."""

from foredraft.chat.calls.formats import CallFormat, TemplateTraits
from foredraft.chat.calls.learning import Render, learn_format
from foredraft.chat.calls.parser import CallParser
from foredraft.chat.calls.rules import call_rules
from foredraft.chat.calls.shaping import shape_chat

__all__ = ["CallFormat", "CallParser", "Render", "TemplateTraits", "call_rules", "learn_format", "shape_chat"]

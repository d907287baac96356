"""Ids for calls, of a form that the model's template accepts back."""

from __future__ import annotations

import hashlib
import re
import secrets

from foredraft.chat.calls.formats import CallFormat


def new_id(call_format: CallFormat) -> str:
    return acceptable_id(f"call_{secrets.token_hex(12)}", call_format)


def acceptable_id(given: str, call_format: CallFormat) -> str:
    """The id itself, or a stand-in that is always the same for it, as a chat may have begun with another model."""
    if not call_format.template.writes_ids or re.fullmatch("[A-Za-z0-9]{9}", given):
        return given
    return hashlib.sha256(given.encode(errors="replace")).hexdigest()[:9]

"""Draft heads: small graphs that guess from the target's hidden rows. Each is a function from configs to a Head."""

from collections.abc import Container

from foredraft.checkpoint import Config
from foredraft.checkpoint.heads import ASSISTANT, DFLASH, EAGLE3, MTP
from foredraft.errors import ModelError
from foredraft.models.heads.assistant import assistant
from foredraft.models.heads.dflash import dflash
from foredraft.models.heads.eagle3 import eagle3
from foredraft.models.heads.head import Head, Target
from foredraft.models.heads.mtp import has_mtp, mtp

__all__ = ["Head", "Target", "has_mtp", "head_for"]

_HEADS = {MTP: mtp, EAGLE3: eagle3, ASSISTANT: assistant, DFLASH: dflash}


def head_for(kind: str, config: Config, target: Target, tensors: Container[str] = ()) -> Head:
    """The head's `tensors` say which tables it brings. Without them, it can be checked before it downloads."""
    if kind not in _HEADS:
        raise ModelError(f"{config.source} is a {kind} head, which is not supported; use {', '.join(_HEADS)}")
    return _HEADS[kind](config, target, tensors)

"""Which drafts `auto` tries for a target, in order. Nothing here loads one."""

from __future__ import annotations

import logging
from collections.abc import Iterator
from dataclasses import dataclass

from foredraft import machine
from foredraft.backends import Deployment
from foredraft.backends.cpu import CpuBackend
from foredraft.checkpoint import Checkpoint
from foredraft.errors import ModelError
from foredraft.loading.heads import published_head
from foredraft.loading.placement import Backends, Placement
from foredraft.loading.siblings import sibling_of, stranger_for
from foredraft.models.heads import has_mtp
from foredraft.text import Tokenizer

log = logging.getLogger("foredraft")

_SMALLEST_SELF_DRAFTED = 600_000_000
"""In bytes. A smaller target's step is too much overhead for an int4 copy to be several times faster."""
_LARGEST_SELF_SHARE = 0.4


def copy_pays(target: Checkpoint, target_bytes: int, native: CpuBackend) -> bool:
    """Whether an int4 copy is a good draft for a target that reads `target_bytes` in a pass."""
    if target.quantised:
        return False
    needed, available = native.memory_needed(target, "int4", copy=True), machine.available_memory()
    fits = available is None or 2 * needed <= available  # as much again stays free for caches
    return fits and target_bytes >= _SMALLEST_SELF_DRAFTED and needed <= _LARGEST_SELF_SHARE * target_bytes


@dataclass(frozen=True)
class Candidates:
    """Each is named as `draft=` would name it. `has_copy` says that the user has asked for the int4 copy as well."""

    backends: Backends
    placement: Placement
    running: Deployment
    tokenizer: Tokenizer
    has_copy: bool

    def heads(self) -> Iterator[str]:
        """The checkpoint's own MTP layers, then a published head."""
        origin = self.placement.origin
        if self.running.backend == "transformers" or self.has_copy or not isinstance(origin, Checkpoint):
            return
        if has_mtp(origin):
            yield "mtp"
        if published := published_head(origin, chat=self.tokenizer.has_chat_template):
            yield published

    def models(self) -> Iterator[str]:
        """A sibling, then the int4 copy, then a small model of another family."""
        origin, weight_bytes = self.placement.origin, self.running.model.weight_bytes
        if sibling := self.sibling():
            yield sibling
        if self.has_copy or self.running.device != "cpu":  # on a GPU, a deep model's step is slow however small it is
            return
        is_native = self.running.backend == "native"
        if is_native and isinstance(origin, Checkpoint) and copy_pays(origin, weight_bytes, self.backends.native):
            yield "self"
        if (stranger := stranger_for(weight_bytes, chat=self.tokenizer.has_chat_template)) and stranger != sibling:
            yield stranger

    def sibling(self) -> str | None:
        return sibling_of(self.placement.origin, self.running.model.parameters, chat=self.tokenizer.has_chat_template)

    def nearby(self, hub_id: str) -> tuple[Placement, Tokenizer] | None:
        """For a GGUF target, the best usable copy of a published model that needs no download."""
        target = self.placement.origin
        if not isinstance(target, Checkpoint) or target.gguf_file is None:
            return None
        from foredraft.loading.nearby import copies_of  # it imports the gguf package

        for copy in copies_of(hub_id, target.gguf_file):
            try:
                checkpoint = copy.open()
                tokenizer = checkpoint.tokenizer()
                if hub_id != self.sibling() or tokenizer.shares_ids_with(self.tokenizer):
                    return self.backends.place_draft(checkpoint, self.placement), tokenizer
            except ModelError as error:
                log.warning("Passing over a draft: %s", error)
        return None

"""How each model on this machine would run with the default arguments, judged without loading it."""

from __future__ import annotations

import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass

from foredraft import machine
from foredraft.backends.cpu import CpuBackend
from foredraft.checkpoint import Checkpoint, layout
from foredraft.checkpoint.folder import Folder
from foredraft.checkpoint.heads import head_kind
from foredraft.checkpoint.installed import Installed, installed
from foredraft.errors import ForedraftError, one_line
from foredraft.loading.automatic import copy_pays
from foredraft.loading.heads import published_head
from foredraft.loading.nearby import copies_of
from foredraft.loading.placement import has_transformers
from foredraft.loading.siblings import sibling_of, stranger_for
from foredraft.models import Unsupported, graph_for
from foredraft.models.heads import has_mtp

_GENERATES = re.compile(r"For(CausalLM|ConditionalGeneration)|LMHeadModel")


@dataclass(frozen=True)
class Preview:
    name: str
    size: int
    """Of the weights' files, in bytes."""
    backend: str | None = None
    draft: str | None = None
    """As `draft=` would name it."""
    problem: str | None = None
    """Why it would not run."""


def previews() -> Iterator[Preview]:
    native = CpuBackend(threads=1)
    for model in installed():
        try:
            if preview := _preview(model, native):
                yield preview
        except (ForedraftError, OSError) as error:
            problem = str(error) if isinstance(error, ForedraftError) else one_line(error)
            yield Preview(model.name, model.size, problem=problem.removeprefix(model.name).lstrip(": "))


def _preview(model: Installed, native: CpuBackend) -> Preview | None:
    """None for what else the Hub's cache holds, such as encoders."""
    if model.kind == "safetensors" and not _generates_text(model):
        return None
    checkpoint, size = model.open(), model.size
    if kind := head_kind(checkpoint.config):
        return Preview(model.name, size, problem=f"a draft head ({kind}); give it as a draft")
    try:
        graph = graph_for(checkpoint.config)
        stored = sum(matrix.outputs * matrix.inputs * (matrix.experts or 1) for matrix in graph.multiplied)
        parameters, pass_bytes, backend = graph.parameters, size * graph.parameters // stored, "native"
    except Unsupported:
        if checkpoint.gguf_file or not has_transformers():
            raise
        parameters, pass_bytes, backend = size // 2, size, "transformers"
    draft = sibling_of(checkpoint, parameters, chat=checkpoint.has_chat_template)
    if not checkpoint.gguf_file and machine.has_gpu_driver() and has_transformers():
        return Preview(model.name, size, "transformers, if it fits the GPU", draft or "lookup")
    if backend == "native" and (
        head := "mtp" if has_mtp(checkpoint) else published_head(checkpoint, chat=checkpoint.has_chat_template)
    ):
        return Preview(model.name, size, backend, head)
    if draft is None and backend == "native" and copy_pays(checkpoint, pass_bytes, native):
        return Preview(model.name, size, backend, "self")
    draft = draft or stranger_for(pass_bytes, chat=checkpoint.has_chat_template)
    return Preview(model.name, size, backend, _nearest(draft, checkpoint) if draft else "recycle")


def _generates_text(model: Installed) -> bool:
    path = model.files[0].parent
    config = Folder(model.name, path, frozenset([layout.CONFIG])).read_config(layout.CONFIG)
    classes = config.get("architectures")
    generates = not classes or bool(_GENERATES.search(str(classes)) or head_kind(config))
    return generates and not config.get("is_encoder_decoder")


def _nearest(hub_id: str, target: Checkpoint) -> str:
    for copy in copies_of(hub_id, target.gguf_file) if target.gguf_file else ():
        with suppress(ForedraftError):
            return copy.open().name
    return hub_id

"""Telling the GGUF models of a folder or a repository apart by their file names, and choosing one by a tag."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from foredraft.checkpoint.gguf.files import part_names
from foredraft.checkpoint.layout import is_gguf
from foredraft.errors import ModelError

DEFAULT_TAG = "Q4_K_M"

_ENDING = re.compile(r"(-\d{5}-of-\d{5})?\.gguf$", re.IGNORECASE)
_BLOCKS, _FLOATS = (
    re.compile(rf"(?<![a-z\d])(?:UD-)?(?:{kinds})(?:_(?:\d|[KSMLP]|XL|XX?S|NL|MOE))*(?![a-z\d])", re.IGNORECASE)
    for kinds in (r"[IT]?Q\d|MXFP4|NVFP4", r"BF16|FP?16|FP?32")
)
_COMPANION = re.compile(r"mmproj|^(\.|(mtp|eagle3|dflash|dspark)-)", re.IGNORECASE)
"""Projectors, draft heads and hidden files."""
_MOST_LISTED = 40


@dataclass(frozen=True)
class Quantisation:
    """One model among the files."""

    parts: tuple[str, ...]
    kind: str
    """Such as Q4_K_M, or empty if its name does not say."""
    tag: str
    """The kind or, where that would not single it out, the file."""

    @property
    def title(self) -> str:
        """The file's name up to the kind."""
        stem = _stem(self.parts[0])
        return stem[: stem.upper().rfind(self.kind)] if self.kind in stem.upper() else stem

    def answers_to(self, tag: str) -> bool:
        names = [self.kind, _stem(self.parts[0]), *self.parts, *(PurePosixPath(part).name for part in self.parts)]
        return tag.lower() in map(str.lower, names)


def gguf_files_in(folder: Path) -> list[str]:
    """Those in the folder and in its subfolders, where repositories keep the parts of a split file."""
    paths = [*folder.glob("*"), *folder.glob("*/*")]
    return [path.relative_to(folder).as_posix() for path in paths if is_gguf(path.name) and path.is_file()]


def quantisations_among(files: Iterable[str]) -> list[Quantisation]:
    models = sorted({tuple(part_names(file)) for file in files if _is_model(file)})
    kinds = [_kind(_stem(parts[0])) or _kind(str(PurePosixPath(parts[0]).parent)) for parts in models]
    counts = Counter(kinds)
    return [
        Quantisation(parts, kind, kind if kind and counts[kind] == 1 else parts[0])
        for parts, kind in zip(models, kinds, strict=True)
    ]


def choose(source: str, choices: Sequence[Quantisation], tag: str | None) -> Quantisation:
    if not choices:
        raise ModelError(f"{source} holds no language model in GGUF; give a repository or a folder that does")
    wanted = tag or DEFAULT_TAG
    exact = [choice for choice in choices if choice.tag == wanted]
    found = exact or [choice for choice in choices if choice.answers_to(wanted)]
    if len(found) == 1:
        return found[0]
    tags = [choice.tag for choice in found or choices]
    listed = ", ".join(tags[:_MOST_LISTED]) + (f" and {len(tags) - _MOST_LISTED} more" * (len(tags) > _MOST_LISTED))
    problem = f"several GGUF files for {wanted:.80}" if found else f"no GGUF file for {wanted:.80}"
    raise ModelError(f"{source} has {problem}; end the name with a colon and one of {listed}")


def _is_model(file: str) -> bool:
    name = PurePosixPath(file).name
    is_matrix = "imatrix" in name.lower() and not _BLOCKS.search(name)  # models made with one often say so
    return is_gguf(name) and file.isprintable() and not _COMPANION.search(name) and not is_matrix


def _stem(file: str) -> str:
    return _ENDING.sub("", PurePosixPath(file).name)


def _kind(name: str) -> str:
    """A float type beside a block type is that of the source, or of the embeddings."""
    return str((_BLOCKS.findall(name) or _FLOATS.findall(name) or [""])[-1]).upper()

"""Copies of a small published model that are already on this machine."""

from __future__ import annotations

import re
from pathlib import Path

from foredraft.checkpoint.installed import Installed, installed
from foredraft.checkpoint.layout import OLLAMA_PREFIX

_IN_OLLAMA = {
    "HuggingFaceTB/SmolLM2-135M-Instruct": "smollm2:135m",
    "meta-llama/Llama-3.2-1B-Instruct": "llama3.2:1b",
    "Qwen/Qwen2.5-0.5B-Instruct": "qwen2.5:0.5b",
    "Qwen/Qwen3-0.6B": "qwen3:0.6b",
    "ibm-granite/granite-4.0-350m": "granite4:350m",
    "google/gemma-3-270m-it": "gemma3:270m",
    "google/gemma-4-E2B-it": "gemma4:e2b",
    "mistralai/Ministral-3-3B-Instruct-2512-BF16": "ministral-3:3b",
}
_OLLAMA_VARIANT = r"(-(instruct|it|qat|2512|i?q\d\w*|[bf][fp]16))*"
_PACKAGING = re.compile(r"(gguf|qat|i1|bf16|q\d[0k][sml]?)+$")
_BEST_FIRST = (r"Q8_0", r"(UD-)?I?Q[4-6].*|", r"B?FP?\d+|safetensors", r".*")
"""A float file takes time to quantise, and one of under four bits guesses badly."""


def copies_of(hub_id: str, beside: Path) -> list[Installed]:
    """Those whose names say that they are this model, the best draft first."""
    title = _plain(hub_id.rpartition("/")[2])

    def is_copy(name: str) -> bool:
        if name.startswith(OLLAMA_PREFIX) and "/" not in name:
            known = _IN_OLLAMA.get(hub_id)
            return bool(known and re.fullmatch(re.escape(OLLAMA_PREFIX + known) + _OLLAMA_VARIANT, name.lower()))
        return _plain(name.removeprefix(OLLAMA_PREFIX).partition(":")[0]).endswith(title)

    def rank(copy: Installed) -> int:
        return next(index for index, kinds in enumerate(_BEST_FIRST) if re.fullmatch(kinds, copy.kind))

    return sorted(installed(is_copy, beside), key=rank)


def _plain(name: str) -> str:
    """Publishers differ in case and punctuation, and in what they add to a name."""
    return _PACKAGING.sub("", re.sub(r"[^a-z\d]", "", name.lower()))

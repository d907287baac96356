"""Which of transformers' tensors each of a GGUF file's is."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

from foredraft.checkpoint.dtypes import SUPPORTED
from foredraft.checkpoint.gguf.header import Header, Tensor, damaged, unknown_type
from foredraft.checkpoint.gguf.weights import View
from foredraft.errors import ModelError

LLAMA_NAMES = {
    "token_embd": "model.embed_tokens",
    "output_norm": "model.norm",
    "output": "lm_head",
    "blk.attn_norm": "input_layernorm",
    "blk.attn_q": "self_attn.q_proj",
    "blk.attn_k": "self_attn.k_proj",
    "blk.attn_v": "self_attn.v_proj",
    "blk.attn_output": "self_attn.o_proj",
    "blk.ffn_norm": "post_attention_layernorm",
    "blk.ffn_gate": "mlp.gate_proj",
    "blk.ffn_up": "mlp.up_proj",
    "blk.ffn_down": "mlp.down_proj",
}

_NAME = re.compile(r"(?:blk\.(\d{1,6})\.)?(\w+)\.(weight|bias)", re.ASCII)
_NOT_WEIGHTS = re.compile(r"rope_(freqs|factors_long|factors_short)\.weight|(v|a|mm)\..*", re.DOTALL)
"""Rope's tables, which go into the config, and the parts for images and sound that Ollama keeps in the same file."""


@dataclass(frozen=True)
class Naming:
    """One architecture's module names, by GGUF's without the layer number. A name with a dollar has no `.weight`."""

    modules: Mapping[str, str] = field(default_factory=lambda: LLAMA_NAMES)
    layer: str = "model.layers"
    interleaves: bool = False
    """Whether the converter reorders the rows of queries and keys."""
    norms_plus: float = 0.0
    """What undoes the constant that it folds into the norms."""


def views_of(header: Header, naming: Naming, head_dim: int, model_name: str) -> dict[str, View]:
    """A tensor that has no place may well change the logits, so it is an error."""
    views = {}
    for name, tensor in header.tensors.items():
        if _NOT_WEIGHTS.fullmatch(name):
            continue
        if tensor.dtype not in SUPPORTED:
            raise unknown_type(model_name, name, tensor.dtype.upper())
        match = _NAME.fullmatch(name)
        layer, module, part = match.groups() if match else (None, "", "")
        for piece, outputs in _pieces(header, naming, layer, module, tensor):
            if (known := naming.modules.get(f"blk.{piece}" if layer else piece)) is None:
                raise ModelError(f"{model_name} has a tensor that is not supported, {name!r:.80}; use another file")
            interleaved = head_dim if naming.interleaves and piece in ("attn_q", "attn_k") else 0
            if interleaved and (len(outputs) % interleaved or interleaved % 2):
                raise damaged(model_name, f"is corrupt: {name} is not made of whole heads")
            full = f"{naming.layer}.{layer}.{known}" if layer else known
            plus = naming.norms_plus if piece.endswith("norm") else 0.0
            views[full[:-1] if full.endswith("$") else f"{full}.{part}"] = View(tensor, outputs, interleaved, plus)
    return views


def _pieces(
    header: Header, naming: Naming, layer: str | None, module: str, tensor: Tensor
) -> Iterator[tuple[str, range]]:
    """The converter can fuse queries, keys and values that transformers keeps apart."""
    rows, output = tensor.shape[0], header.tensors.get(f"blk.{layer}.attn_output.weight")
    if module != "attn_qkv" or "blk.attn_qkv" in naming.modules or not output or output.shape[-1] >= rows - 1:
        yield module, range(rows)
        return
    queries = output.shape[-1]
    middle = (queries + rows) // 2
    yield from (("attn_q", range(queries)), ("attn_k", range(queries, middle)), ("attn_v", range(middle, rows)))

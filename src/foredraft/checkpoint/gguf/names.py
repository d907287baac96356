"""Which of transformers' tensors each of a GGUF file's is."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace

from foredraft.checkpoint.dtypes import SUPPORTED
from foredraft.checkpoint.gguf.header import Header, Tensor, damaged, unknown_type
from foredraft.checkpoint.gguf.weights import View
from foredraft.checkpoint.heads import TOKEN_MAP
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
QK_NORMS = {"blk.attn_q_norm": "self_attn.q_norm", "blk.attn_k_norm": "self_attn.k_norm"}

_MTP_NAMES = {
    "nextn.eh_proj": "fc",
    "nextn.enorm": "pre_fc_norm_embedding",
    "nextn.hnorm": "pre_fc_norm_hidden",
    "nextn.shared_head_norm": "norm",
}
_LAYER = re.compile(r"blk\.(\d{1,6})\.", re.ASCII)
_NAME = re.compile(r"(?:blk\.(\d{1,6})\.)?([\w.]+?)(\.\w+|)", re.ASCII)
_VECTORS = ("ssm_a", "ssm_d", "ssm_norm")
"""Mamba's are stored as matrices."""
_NOT_WEIGHTS = re.compile(r"rope_(freqs|factors_long|factors_short)\.weight|(v|a|mm)\..*", re.DOTALL)
"""Rope's tables, which go into the config, and the parts for images and sound that Ollama keeps in the same file."""


@dataclass(frozen=True)
class Naming:
    """One architecture's names, by GGUF's without the layer number."""

    modules: Mapping[str, str] = field(default_factory=lambda: LLAMA_NAMES)
    """Each has a `.weight`, and perhaps a `.bias`."""
    tensors: Mapping[str, str] = field(default_factory=dict)
    """The others, by their whole names."""
    layer: str = "model.layers"
    interleaves: bool = False
    """Whether the converter reorders the rows of queries and keys."""
    norms_plus: float = 0.0
    """What undoes the constant that it folds into the norms, other than a recurrent layer's own."""
    gated_queries: bool = False
    """Whether each query comes with a gate of the same size."""
    has_mtp: bool = False
    """Whether the first layer after the model's own can draft."""

    def find_mtp(self, module: str, suffix: str) -> str | None:
        if module in _MTP_NAMES:
            return f"mtp.{_MTP_NAMES[module]}{suffix}"
        name = self.find("0", module, suffix)
        return name and name.replace(self.layer, "mtp.layers")

    def find(self, layer: str | None, module: str, suffix: str) -> str | None:
        key = f"blk.{module}" if layer else module
        name = self.tensors.get(key + suffix)
        if name is None and key in self.modules and suffix in (".weight", ".bias"):
            name = self.modules[key] + suffix
        return f"{self.layer}.{layer}.{name}" if name and layer else name


def mlp_names(module: str, ending: str = "") -> dict[str, str]:
    return {f"blk.ffn_{part}{ending}": f"{module}.{part}_proj" for part in ("gate", "up", "down")}


def with_experts(naming: Naming, experts: str, router: str) -> Naming:
    return replace(
        naming,
        modules={**naming.modules, **mlp_names(experts, "_exps"), "blk.ffn_gate_inp": router},
        tensors={**naming.tensors, "blk.ffn_gate_up_exps.weight": f"{experts}.gate_up_proj"},
    )


def views_of(header: Header, naming: Naming, head_dim: int, drafting: range, model_name: str) -> dict[str, View]:
    """A tensor that has no place may well change the logits, so it is an error, unless it is only for `drafting`."""
    views = {}
    for name, stored in header.tensors.items():
        number = int(within[1]) if (within := _LAYER.match(name)) else -1
        is_mtp = naming.has_mtp and number in drafting[:1] and stored.dtype in SUPPORTED
        if _NOT_WEIGHTS.fullmatch(name) or (number in drafting and not is_mtp):
            continue
        if name == TOKEN_MAP and name in naming.tensors and stored.dtype == "i64" and len(stored.shape) == 1:
            views[name] = View(stored, range(stored.shape[0]))
            continue
        if stored.dtype not in SUPPORTED:
            raise unknown_type(model_name, name, stored.dtype.upper())
        match = _NAME.fullmatch(name)
        layer, module, suffix = match.groups() if match else (None, "", "")
        tensor = _reshaped(module, stored)
        for piece, outputs in _pieces(header, naming, layer, module, tensor.shape[0]):
            known = naming.find_mtp(piece, suffix) if is_mtp else naming.find(layer, piece, suffix)
            if known is None and is_mtp:
                continue
            if known is None:
                raise ModelError(f"{model_name} has a tensor that is not supported, {name!r:.80}; use another file")
            interleaved = head_dim if naming.interleaves and piece in ("attn_q", "attn_k") else 0
            if interleaved and (len(outputs) % interleaved or interleaved % 2):
                raise damaged(model_name, f"is corrupt: {name} is not made of whole heads")
            plus = naming.norms_plus if piece.endswith("norm") and piece != "ssm_norm" else 0.0
            views[known] = View(tensor, outputs, interleaved, plus, is_rate=piece == "ssm_a")
    return views


def _reshaped(module: str, tensor: Tensor) -> Tensor:
    if module in _VECTORS:
        return replace(tensor, shape=(math.prod(tensor.shape),), row_bytes=tensor.end - tensor.offset)
    if module == "ffn_gate_inp_shexp" and len(tensor.shape) == 1:
        return replace(tensor, shape=(1, *tensor.shape))
    return tensor


def _pieces(header: Header, naming: Naming, layer: str | None, module: str, rows: int) -> Iterator[tuple[str, range]]:
    """The converter can fuse projections that transformers keeps apart. `ssm_qkv` is a recurrent layer's `attn_qkv`."""
    attention, recurrent = (header.tensors.get(f"blk.{layer}.{name}.weight") for name in ("attn_output", "ssm_out"))
    queries = attention.shape[-1] * (2 if naming.gated_queries else 1) if attention else rows
    ends = {module: rows}
    if module == "attn_qkv" and recurrent:
        ends = {"ssm_qkv": rows}
    elif module == "attn_qkv" and "blk.attn_qkv" not in naming.modules and queries < rows - 1:
        ends = {"attn_q": queries, "attn_k": (queries + rows) // 2, "attn_v": rows}
    elif module == "attn_qkv_gate" and recurrent and recurrent.shape[-1] < rows:
        ends = {"ssm_qkv": rows - recurrent.shape[-1], "attn_gate": rows}
    elif module == "ssm_beta_alpha":
        ends = {"ssm_beta": rows // 2, "ssm_alpha": rows}
    return zip(ends, map(range, [0, *ends.values()], ends.values()), strict=True)

"""Ollama's converter leaves out or renames some keys. This gives its files the form that llama.cpp's writes."""

from __future__ import annotations

import re
from typing import Any, TypeAlias

from foredraft.checkpoint.gguf.header import Header

Metadata: TypeAlias = dict[str, Any]

_PRE_TOKENIZER, _TOKENS = "tokenizer.ggml.pre", "tokenizer.ggml.tokens"
_LLAMA3_END_OF_TURN = 128_009
_GEMMA3_EPSILON = "gemma3.attention.layer_norm_rms_epsilon"
_GEMMA3_SIGNS = (
    "gemma3.mm.tokens_per_image",
    "gemma3.rope.global.freq_base",
    "gemma3.rope.local.freq_base",
    "tokenizer.ggml.add_padding_token",
    "tokenizer.ggml.add_unknown_token",
)
_GEMMA3_LONG_CONTEXT = 131_072
# Gemma has no system role: that message goes at the top of the first turn.
_GEMMA3_TEMPLATE = (
    "{{ bos_token }}{% set has_system = messages[0].role == 'system' %}"
    "{% for message in (messages[1:] if has_system else messages) %}"
    "{{ '<start_of_turn>' + ('model' if message.role == 'assistant' else 'user') + '\\n' }}"
    "{% if has_system and loop.first %}{{ messages[0].content + '\\n\\n' }}{% endif %}"
    "{{ message.content | trim + '<end_of_turn>\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ '<start_of_turn>model\\n' }}{% endif %}"
)
_MISTRAL3_KEYS = {
    "mistral3.rope.scaling.beta_fast": "mistral3.rope.scaling.yarn_beta_fast",
    "mistral3.rope.scaling.beta_slow": "mistral3.rope.scaling.yarn_beta_slow",
    "mistral3.rope.scaling.mscale_all_dim": "mistral3.rope.scaling.yarn_log_multiplier",
    "mistral3.rope.scaling_beta": "mistral3.attention.temperature_scale",
}
_TENSOR_ENDINGS = {
    "gemma4": {".ffn_gate_inp.per_expert_scale": ".ffn_down_exps.scale"},
    "gptoss": {
        ".attn_out.weight": ".attn_output.weight",
        ".attn_out.bias": ".attn_output.bias",
        ".attn_sinks": ".attn_sinks.weight",
        ".ffn_norm.weight": ".post_attention_norm.weight",
    },
    **{name: {"output_norm.weight": "token_embd_norm.weight"} for name in ("lfm2", "lfm2moe")},
    **{name: {".ssm_dt": ".ssm_dt.bias"} for name in ("qwen35", "qwen35moe", "qwen3next")},
}
_LAYER = re.compile(r"(blk\.\d+|)(.*)", re.DOTALL)


def in_usual_form(header: Header) -> Header:
    """Any other file stays as it is."""
    metadata, architecture = header.metadata, str(header.metadata.get("general.architecture"))
    match architecture:
        case "gemma3" if _has_vision(header) or _GEMMA3_EPSILON not in metadata or metadata.keys() & _GEMMA3_SIGNS:
            metadata = _gemma3(header)
        case "gemma4" if metadata.get("tokenizer.ggml.model") == "llama" and "tokenizer.ggml.merges" in metadata:
            metadata = metadata | {"tokenizer.ggml.model": "gemma4"}
        case "llama" if _tokens(metadata)[_LLAMA3_END_OF_TURN : _LLAMA3_END_OF_TURN + 1] == ["<|eot_id|>"]:
            metadata = _with_pre_tokenizer(metadata, "llama-bpe")
        case "mistral3" if _has_vision(header) or metadata.keys() & _MISTRAL3_KEYS:
            renamed = {usual: metadata[own] for own, usual in _MISTRAL3_KEYS.items() if own in metadata}
            metadata = _with_pre_tokenizer(renamed | metadata, "tekken")
        case "olmo3":
            metadata = _renamed(metadata, "olmo3", "olmo2")
        case "gptoss":
            metadata = {"gpt-oss.rope.scaling.type": "yarn"} | _renamed(metadata, "gptoss", "gpt-oss")
            metadata[_PRE_TOKENIZER] = "gpt-4o"
        case "lfm2" | "lfm2moe" if "output_norm.weight" in header.tensors:
            metadata = _with_pre_tokenizer(metadata, "lfm2")
        case "qwen35" | "qwen35moe" if _drafts_outside_its_layers(header, architecture):
            metadata = metadata | {f"{architecture}.nextn_predict_layers": 0}
    endings = _TENSOR_ENDINGS.get(architecture, {})
    tensors = {
        _LAYER.sub(lambda match: match[1] + endings.get(match[2], match[2]), name): tensor
        for name, tensor in header.tensors.items()
        if not name.startswith(("model.vision_tower.", "mtp."))
    }
    return Header(metadata, tensors)


def _renamed(metadata: Metadata, own: str, usual: str) -> Metadata:
    keys = {key.replace(f"{own}.", f"{usual}.", 1): value for key, value in metadata.items()}
    return keys | {"general.architecture": usual}


def _drafts_outside_its_layers(header: Header, architecture: str) -> bool:
    """Whether the layers that predict further tokens are under `mtp.`, and are not counted with the others."""
    count = header.metadata.get(f"{architecture}.block_count")
    has_last = isinstance(count, int) and f"blk.{count - 1}.attn_norm.weight" in header.tensors
    return has_last and any(name.startswith("mtp.") for name in header.tensors)


def _gemma3(header: Header) -> Metadata:
    metadata = {_GEMMA3_EPSILON: 1e-6, "tokenizer.chat_template": _GEMMA3_TEMPLATE} | header.metadata
    context = metadata.get("gemma3.context_length")
    if isinstance(context, int) and context >= _GEMMA3_LONG_CONTEXT:  # every size from 4B up
        metadata = {"gemma3.rope.scaling.type": "linear", "gemma3.rope.scaling.factor": 8.0} | metadata
    if embedding := header.tensors.get("token_embd.weight"):  # the token for images may have no row
        metadata[_TOKENS] = _tokens(metadata)[: embedding.shape[0]]
    return metadata


def _has_vision(header: Header) -> bool:
    return any(name.startswith(("v.", "mm.")) for name in header.tensors)


def _tokens(metadata: Metadata) -> list[Any]:
    return tokens if isinstance(tokens := metadata.get(_TOKENS), list) else []


def _with_pre_tokenizer(metadata: Metadata, name: str) -> Metadata:
    return metadata | {_PRE_TOKENIZER: name} if metadata.get(_PRE_TOKENIZER) in (None, "", "default") else metadata

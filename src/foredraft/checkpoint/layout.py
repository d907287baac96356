"""The files that a checkpoint is made of, and the formats that are refused before any weights are downloaded."""

from __future__ import annotations

import re
import reprlib
from collections.abc import Collection, Mapping

from foredraft.checkpoint.config import Config
from foredraft.checkpoint.folder import Folder
from foredraft.checkpoint.heads import head_kind
from foredraft.errors import ModelError

CONFIG = "config.json"
GENERATION_CONFIG = "generation_config.json"
TOKENIZER = "tokenizer.json"
WEIGHTS = "model.safetensors"
INDEX = "model.safetensors.index.json"
TOKENIZER_CONFIG = "tokenizer_config.json"
ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS = "adapter_model.safetensors"
OLLAMA_PREFIX = "ollama:"

_TOKENIZER_FILE = re.compile(
    r"(tokenizer|tokenizer_config|special_tokens_map|added_tokens|chat_template)\.json"
    r"|(chat_template|additional_chat_templates/[\w.-]+)\.jinja"
)
_SHARD_NAME = re.compile(r"[^/\\:\x00-\x1f]{1,200}\.safetensors")
_PICKLE_NAME = re.compile(r"pytorch_model.*\.bin|.*\.(pt|pth|ckpt)")
_QUANTISER_FILES = {"quantize_config.json": "GPTQ", "quant_config.json": "AWQ"}
_USE_ORIGINAL = "use a GGUF file, or the original bf16, f16 or f32 model, which can be loaded as int8 or int4 weights"
_LOAD_YOURSELF = "pass LLM a model that you loaded with transformers"


class OnlyGguf(ModelError):
    """The files hold GGUF weights, and no safetensors."""


def is_gguf(file: str) -> bool:
    return file.lower().endswith(".gguf")


def has_safetensors(files: Collection[str]) -> bool:
    return WEIGHTS in files or INDEX in files


def has_chat_template(folder: Folder) -> bool:
    has_file = any("chat_template" in file for file in tokenizer_files(folder.files))
    return has_file or bool(folder.read_config(TOKENIZER_CONFIG).get("chat_template"))


def tokenizer_files(files: Collection[str]) -> list[str]:
    return sorted(filter(_TOKENIZER_FILE.fullmatch, files))


def small_files(files: Collection[str]) -> list[str]:
    """Those of `files` that are read before the weights."""
    return [file for file in (CONFIG, ADAPTER_CONFIG, GENERATION_CONFIG, INDEX) if file in files] + tokenizer_files(
        files
    )


def is_adapter(files: Collection[str]) -> bool:
    return ADAPTER_CONFIG in files and not has_safetensors(files)


def check_adapter_files(source: str, files: Collection[str]) -> None:
    """Refuse an adapter that the names of its files show to be unusable."""
    if ADAPTER_CONFIG not in files:
        raise ModelError(f"{source} has no {ADAPTER_CONFIG}; give a LoRA adapter that was saved by peft")
    if ADAPTER_WEIGHTS not in files:
        found = "only a pickled adapter_model.bin" if "adapter_model.bin" in files else f"no {ADAPTER_WEIGHTS}"
        raise ModelError(f"{source} has {found}; save the adapter again as safetensors")


def check_files(source: str, files: Collection[str]) -> None:
    """Refuse a model, or an adapter given as the model, that the names of its files show to be unusable."""
    if is_adapter(files):
        check_adapter_files(source, files)
        return
    if not has_safetensors(files):
        if any(map(is_gguf, files)):
            raise OnlyGguf(f"{source} has only GGUF weights; give one of those files")
        if any(_PICKLE_NAME.fullmatch(file) for file in files):
            raise ModelError(
                f"{source} has only pickled weights (.bin or .pt), which can run code; convert them to safetensors"
            )
    if CONFIG not in files:
        raise ModelError(f"{source} has no {CONFIG}; give a model in the Hugging Face transformers layout")
    for file, method in _QUANTISER_FILES.items():
        if file in files:
            raise _quantised(source, method)


def check_tokenizer(folder: Folder) -> None:
    """A draft head uses its target's, as an adapter may."""
    if TOKENIZER not in folder.files and not is_adapter(folder.files) and not head_kind(folder.read_config(CONFIG)):
        raise ModelError(f"{folder.name} has no {TOKENIZER}; save its tokenizer again with transformers to make one")


def check_config(config: Config) -> None:
    """Refuse a model that its config shows to be quantised, or to be stored in other files than the usual."""
    for key in ("transformers_weights", "configuration_files"):
        if config.get(key) not in (None, WEIGHTS, INDEX):
            raise ModelError(f"{config.source} sets {key}, which is not supported; {_LOAD_YOURSELF}")
    for settings in (config, config.section("text_config")):
        if (quantisation := settings.section("quantization_config")).keys() and not has_mxfp4_experts(config):
            method = quantisation.text("quant_method", default="")
            raise _quantised(config.source, method.upper() if re.fullmatch(r"[\w-]{1,40}", method) else "unknown")
    if config.get("quantization"):
        raise _quantised(config.source, "MLX")


def has_mxfp4_experts(config: Config) -> bool:
    """Whether this is gpt-oss as it is published, the one quantised form of safetensors that we read."""
    method = config.section("quantization_config").text("quant_method", default="")
    return method == "mxfp4" and config.model_type == "gpt_oss"


def _quantised(source: str, method: str) -> ModelError:
    return ModelError(f"{source} is already quantised ({method} format); {_USE_ORIGINAL}, or {_LOAD_YOURSELF}")


def shards_of(folder: Folder) -> Mapping[str, set[str] | None]:
    """The files that hold the weights, each with its tensors' names if an index lists them."""
    return read_index(folder) if INDEX in folder.files and WEIGHTS not in folder.files else {WEIGHTS: None}


def read_index(folder: Folder) -> dict[str, set[str]]:
    """The names of each shard's tensors, by the shard's file name."""
    weight_map = folder.read_json(INDEX).get("weight_map")
    if not weight_map or not isinstance(weight_map, dict):
        raise folder.damaged(INDEX, "has no weight_map")
    shards: dict[str, set[str]] = {}
    for tensor, file in weight_map.items():
        if not isinstance(file, str) or not _SHARD_NAME.fullmatch(file):
            raise folder.damaged(INDEX, f"names {reprlib.repr(file)}, which is not a .safetensors file beside it")
        shards.setdefault(file, set()).add(tensor)
    return dict(sorted(shards.items()))

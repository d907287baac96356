"""Reads the tokenizer files of a checkpoint, with the precedence that transformers gives them."""

from __future__ import annotations

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import tokenizers

from foredraft.errors import ModelError, one_line

_ADDED_TOKEN_FIELDS = ("content", "single_word", "lstrip", "rstrip", "normalized", "special")


@dataclass(frozen=True)
class TokenizerFiles:
    backend: tokenizers.Tokenizer
    special_tokens: dict[str, str]
    """The special tokens' text, by their names in a chat template, such as `bos_token`."""
    templates: dict[str, str]
    """Chat template sources by name. The usual one is `default`."""


def read_tokenizer_files(folder: Path, name: str) -> TokenizerFiles:
    source = _read_text(folder / "tokenizer.json", name)
    if source is None:
        raise ModelError(f"{name} has no tokenizer.json; load its tokenizer with transformers and save it again")
    try:
        backend = tokenizers.Tokenizer.from_str(source)
    except Exception as error:  # the library raises nothing narrower
        raise _corrupt(name, "tokenizer.json", error) from error
    backend.no_truncation()
    backend.no_padding()

    config = _read_object(folder / "tokenizer_config.json", name)
    if "added_tokens_decoder" not in config:  # the older layout, in which the map has the last word
        config |= _read_object(folder / "special_tokens_map.json", name)
    try:
        special_tokens = _named_tokens(config)
        _add_configured_tokens(backend, config, special_tokens)
        _follow_llama_spacing(backend, config)
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise _corrupt(name, "tokenizer_config.json", "its special tokens are malformed") from error
    return TokenizerFiles(backend, special_tokens, _read_templates(folder, name, config))


def _named_tokens(config: dict[str, Any]) -> dict[str, str]:
    named = {key: value for key, value in config.items() if key.endswith("_token")}
    if isinstance(extra := config.get("extra_special_tokens"), dict):
        named |= extra
    return {key: _added_token(value).content for key, value in named.items() if isinstance(value, str | dict)}


def _added_token(entry: str | dict[str, Any]) -> tokenizers.AddedToken:
    if isinstance(entry, str):
        return tokenizers.AddedToken(entry, special=True)
    return tokenizers.AddedToken(**{field: entry[field] for field in _ADDED_TOKEN_FIELDS if field in entry})


def _add_configured_tokens(backend: tokenizers.Tokenizer, config: dict[str, Any], named: dict[str, str]) -> None:
    """Add the tokens that only the configuration lists. Fine-tunes often leave tokenizer.json as it was."""
    known = {token.content for token in backend.get_added_tokens_decoder().values()}
    by_id = sorted(config.get("added_tokens_decoder", {}).items(), key=lambda item: int(item[0]))
    unnamed = config.get("extra_special_tokens") or config.get("additional_special_tokens")
    entries = [*(entry for _, entry in by_id), *named.values(), *(unnamed if isinstance(unnamed, list) else [])]
    missing: dict[str, tokenizers.AddedToken] = {}
    for token in map(_added_token, entries):
        if token.content not in known:
            missing.setdefault(token.content, token)
    if missing:
        backend.add_tokens(list(missing.values()))


def _follow_llama_spacing(backend: tokenizers.Tokenizer, config: dict[str, Any]) -> None:
    """Honour `legacy`, as transformers does. Older Llama files put a space after every special token regardless."""
    if config.get("tokenizer_class") not in ("LlamaTokenizer", "LlamaTokenizerFast"):
        return
    if not getattr(backend.model, "byte_fallback", False):
        return
    scheme = "never" if config.get("add_prefix_space") is False else "always" if config.get("legacy") else "first"
    backend.normalizer = None
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace(prepend_scheme=scheme, split=False)


def _read_templates(folder: Path, name: str, config: dict[str, Any]) -> dict[str, str]:
    paths = {path.stem: path for path in folder.glob("additional_chat_templates/*.jinja")}
    paths["default"] = folder / "chat_template.jinja"
    if templates := {key: source for key, path in paths.items() if (source := _read_text(path, name))}:
        return templates

    file, entry = "tokenizer_config.json", config.get("chat_template")
    if not entry:  # transformers reads this file only for processors, so it comes last
        file = "chat_template.json"
        entry = _read_object(folder / file, name).get("chat_template")
    if not entry:
        return {}
    if isinstance(entry, str):
        return {"default": entry}
    if isinstance(entry, list) and all(isinstance(item, dict) for item in entry):
        entry = {str(item.get("name")): item.get("template") for item in entry}
    if isinstance(entry, dict) and all(isinstance(source, str) for source in entry.values()):
        return entry
    raise _corrupt(name, file, "chat_template is neither text nor a list of named templates")


def _read_text(path: Path, name: str) -> str | None:
    try:
        return path.read_text(encoding="utf-8-sig")
    except FileNotFoundError:
        return None
    except (OSError, UnicodeDecodeError) as error:
        raise _corrupt(name, path.name, error) from error


def _read_object(path: Path, name: str) -> dict[str, Any]:
    source = _read_text(path, name)
    try:
        value = {} if source is None else json.loads(source)
    except (ValueError, RecursionError) as error:
        raise _corrupt(name, path.name, error) from error
    if not isinstance(value, dict):
        raise _corrupt(name, path.name, "not a JSON object")
    return value


def _corrupt(name: str, file: str, cause: object) -> ModelError:
    return ModelError(f"cannot read {file} of {name} ({one_line(cause)}); download the model again")

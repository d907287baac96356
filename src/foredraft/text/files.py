"""Reads the tokenizer files of a checkpoint, with the precedence that transformers gives them."""

from __future__ import annotations

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tokenizers import AddedToken, Regex, Tokenizer, decoders, normalizers, pre_tokenizers

from foredraft.errors import ModelError, one_line

_ADDED_TOKEN_FIELDS = ("content", "single_word", "lstrip", "rstrip", "normalized", "special")
_STANDARD_NAMES = ("bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token")
_QWEN_TOKENS = dict.fromkeys(["eos_token", "unk_token", "pad_token"], "<|endoftext|>")
_DEFAULT_TOKENS = {
    "LlamaTokenizer": {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"},
    "GemmaTokenizer": {f"{role}_token": f"<{role}>" for role in ("bos", "eos", "unk", "pad", "mask")},
    "GPT2Tokenizer": dict.fromkeys(["bos_token", "eos_token", "unk_token"], "<|endoftext|>"),
    "Qwen2Tokenizer": _QWEN_TOKENS,
    "Qwen3_5Tokenizer": _QWEN_TOKENS,
}
"""The special tokens that each of transformers' classes assumes where the files name none."""
_USUAL_CLASS = {"gpt2": "GPT2Tokenizer", "qwen3_5_text": "Qwen3_5Tokenizer"}
_USUAL_CLASS |= dict.fromkeys(["qwen3", "qwen3_moe", "qwen3_next"], "Qwen2Tokenizer")
_USUAL_CLASS |= dict.fromkeys(["gemma", "gemma2", "gemma3", "gemma3_text"], "GemmaTokenizer")
_FORCED_CLASS = {"qwen2": "Qwen2Tokenizer"}
_FORCED_CLASS |= dict.fromkeys(["qwen3_5", "qwen3_5_moe", "qwen3_5_moe_text"], "Qwen3_5Tokenizer")
_QWEN3_5_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+|\p{N}| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_FILE_AS_IT_IS = ("mistral", "ministral", "mixtral", "phi3", "phimoe", "granite", "olmo2", "olmo3", "jamba", "ernie4_5")
"""How the model types begin for which transformers overrules the class that the checkpoint names."""


@dataclass(frozen=True)
class TokenizerFiles:
    backend: Tokenizer
    special_tokens: dict[str, str]
    """The special tokens' text, by their names in a chat template, such as `bos_token`."""
    templates: dict[str, str]
    """Chat template sources by name. The usual one is `default`."""
    response_template: object = None
    """How the checkpoint says that its replies are parsed, in transformers' form."""
    infill_ids: dict[str, int] = field(default_factory=dict)
    """A GGUF file's tokens for filling in the middle, by role."""


def read_tokenizer_files(folder: Path, name: str) -> TokenizerFiles:
    source = _read_text(folder / "tokenizer.json", name)
    if source is None:
        raise ModelError(f"{name} has no tokenizer.json; load its tokenizer with transformers and save it again")
    try:
        backend = Tokenizer.from_str(source)
    except Exception as error:  # the library raises nothing narrower
        raise _corrupt(name, "tokenizer.json", error) from error
    backend.no_truncation()
    backend.no_padding()

    config = _read_object(folder / "tokenizer_config.json", name)
    older_map, older_added = (
        {} if "added_tokens_decoder" in config else _read_object(folder / file, name)
        for file in ("special_tokens_map.json", "added_tokens.json")
    )
    kind = _tokenizer_class(_read_object(folder / "config.json", name), config)
    if kind == "LlamaTokenizer" and not getattr(backend.model, "byte_fallback", False):
        kind = ""  # a byte-level tokenizer that borrows the name
    defaults = {
        key: text for key, text in _DEFAULT_TOKENS.get(kind, {}).items() if backend.token_to_id(text) is not None
    }
    try:
        _follow_spacing(backend, config, kind)
        named, unnamed = _special_tokens(defaults | config, older_map)
        listed = _listed_tokens(backend, config, older_added, {token.content for token in (*named.values(), *unnamed)})
        backend = _add_tokens(backend, listed, list(named.values()), unnamed, kind)
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise _corrupt(name, "tokenizer_config.json", "its special tokens are malformed") from error
    special_tokens = {key: token.content for key, token in named.items()}
    return TokenizerFiles(
        backend, special_tokens, _read_templates(folder, name, config), config.get("response_template")
    )


def _tokenizer_class(model: dict[str, Any], config: dict[str, Any]) -> str:
    """The class that AutoTokenizer would choose, as far as it matters here."""
    model_type = str(model.get("model_type"))
    if model_type.startswith(_FILE_AS_IT_IS):
        return ""
    declared = _FORCED_CLASS.get(model_type) or config.get("tokenizer_class") or model.get("tokenizer_class")
    return str(declared or _USUAL_CLASS.get(model_type)).removesuffix("Fast")


def _special_tokens(config: dict[str, Any], older: dict[str, Any]) -> tuple[dict[str, AddedToken], list[AddedToken]]:
    """The named special tokens and the unnamed, in the order in which transformers gives ids to those that lack one."""
    extra, older_extra = config.get("extra_special_tokens"), older.get("extra_special_tokens")
    named = dict.fromkeys(_STANDARD_NAMES) | {k: v for k, v in (config | older).items() if k.endswith("_token")}
    for tokens in extra, older_extra:
        named |= tokens if isinstance(tokens, dict) else {}
    lists = extra or None, config.get("additional_special_tokens"), older.get("additional_special_tokens")
    unnamed = next((tokens for tokens in lists if isinstance(tokens, list)), [])
    return (
        {key: _added_token(entry, special=True) for key, entry in named.items() if isinstance(entry, str | dict)},
        [
            _added_token(entry, special=True)
            for entry in unnamed + (older_extra if isinstance(older_extra, list) else [])
        ],
    )


def _added_token(entry: str | dict[str, Any], **overrides: bool) -> AddedToken:
    fields = {"content": entry} if isinstance(entry, str) else {f: entry[f] for f in _ADDED_TOKEN_FIELDS if f in entry}
    return AddedToken(**fields | overrides)


def _listed_tokens(
    backend: Tokenizer, config: dict[str, Any], older: dict[str, Any], special: set[str]
) -> dict[int, AddedToken]:
    """The added tokens by id. tokenizer_config.json's list counts for more than tokenizer.json's."""
    if "added_tokens_decoder" in config:
        return {int(index): _added_token(entry) for index, entry in config["added_tokens_decoder"].items()}
    listed = {int(index): _added_token(text, special=text in special) for text, index in older.items()}
    return listed | dict(backend.get_added_tokens_decoder())


def _add_tokens(
    backend: Tokenizer, listed: dict[int, AddedToken], named: list[AddedToken], unnamed: list[AddedToken], kind: str
) -> Tokenizer:
    """Add or change the tokens that the other files list. Fine-tunes often leave tokenizer.json as it was."""
    tokens = [token for _, token in sorted(listed.items())]
    own = [token for _, token in sorted(backend.get_added_tokens_decoder().items())]
    # A class of transformers' own starts from the vocabulary, without tokenizer.json's added tokens.
    if kind in _DEFAULT_TOKENS and repr(own) != repr(tokens):
        backend, own = Tokenizer.from_str(json.dumps(json.loads(backend.to_str()) | {"added_tokens": []})), []
    special = {token.content for token in named + own if token.special}  # the library never takes that flag back
    for token in tokens:
        token.special |= token.content in special
    known = {token.content for token in own + tokens}
    tokens += [token for token in named + unnamed if token.content not in known]
    if kind in ("Qwen2Tokenizer", "Qwen3_5Tokenizer"):
        tokens += [AddedToken(token.content, special=True) for token in named + unnamed]
    backend.add_tokens(tokens)
    return backend


def _follow_spacing(backend: Tokenizer, config: dict[str, Any], kind: str) -> None:
    """Honour `add_prefix_space` and `legacy`. Older Llama files put a space after every special token regardless."""
    prefix_space = config.get("add_prefix_space")
    if kind == "GPT2Tokenizer" and isinstance(backend.pre_tokenizer, pre_tokenizers.ByteLevel):
        backend.pre_tokenizer.add_prefix_space = bool(prefix_space)
    if kind == "Qwen3_5Tokenizer":  # a copy that was saved as a Qwen2Tokenizer would split words at combining marks
        words = pre_tokenizers.Split(Regex(_QWEN3_5_WORDS), "isolated")
        as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=bool(prefix_space), use_regex=False)
        backend.normalizer, backend.pre_tokenizer = normalizers.NFC(), pre_tokenizers.Sequence([words, as_bytes])
    if kind == "LlamaTokenizer":
        scheme = "never" if prefix_space is False else "always" if config.get("legacy") else "first"
        backend.normalizer = None
        backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=scheme, split=False)
        steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
        backend.decoder = decoders.Sequence(steps if scheme == "never" else [*steps, decoders.Strip(" ", left=1)])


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
    try:
        value = json.loads(path.read_bytes()) if path.exists() else {}
    except (OSError, ValueError, RecursionError) as error:
        raise _corrupt(name, path.name, error) from error
    if not isinstance(value, dict):
        raise _corrupt(name, path.name, "not a JSON object")
    return value


def _corrupt(name: str, file: str, cause: object) -> ModelError:
    return ModelError(f"cannot read {file} of {name} ({one_line(cause)}); download the model again")

"""A tokenizer, its chat templates and its end tokens, from a GGUF file's metadata."""

from __future__ import annotations

import logging
import re
from functools import cached_property
from typing import Any

import tokenizers
from gguf import TokenType
from tokenizers import AddedToken, Regex, decoders, models, normalizers, pre_tokenizers, processors

from foredraft.checkpoint.config import Config
from foredraft.checkpoint.gguf.splitting import SPLITTINGS, Splitting
from foredraft.errors import ModelError
from foredraft.text.files import TokenizerFiles

log = logging.getLogger("foredraft")

_KEY = "tokenizer.ggml."
_ROLES = {"bos": "bos", "eos": "eos", "unk": "unknown", "sep": "seperator", "pad": "padding", "mask": "mask"}
_SENTENCEPIECE_IDS = {"unknown": 0, "bos": 1, "eos": 2}
_INFILL_ROLES = ("pre", "suf", "mid", "pad", "rep", "sep")
_OLDER_INFILL_KEYS = {"pre": "prefix", "suf": "suffix", "mid": "middle"}
_SPECIAL = (TokenType.UNKNOWN, TokenType.CONTROL, TokenType.UNUSED)
_PADDING = re.compile(r"\[PAD\d+\]")
_LONGEST_MERGED = 256
# A file names one end token where the checkpoint listed several. These end a reply in every model that has them.
_END_TOKENS = frozenset(
    [
        "<|endoftext|>",
        "<|end_of_text|>",
        "<|im_end|>",
        "<|end|>",
        "<|eot|>",
        "<|eot_id|>",
        "<|eom_id|>",
        "<end_of_turn>",
        "<eos>",
        "<turn|>",
        "<|tool_response>",
        "<|return|>",
        "<|call|>",
    ]
)


class Vocabulary:
    def __init__(self, metadata: Config) -> None:
        self._metadata = metadata
        self._model = metadata.text(_KEY + "model")
        if self._model not in ("gpt2", "llama", "gemma4"):
            raise self._unknown("tokenizer", self._model)
        self._tokens = self._list("tokens", str)
        self._types = self._list("token_type", int, default=TokenType.NORMAL)
        self._splitting = self._read_splitting() if self._model == "gpt2" else None

    def end_tokens(self) -> frozenset[int]:
        ids = {self._id(role) for role in ("eos", "eot", "eom")}
        if isinstance(listed := self._metadata.get(_KEY + "eos_token_ids"), list):  # Ollama's key
            ids.update(token for token in listed if type(token) is int and 0 <= token < len(self._tokens))
        by_text = {text: token for token, text, _ in self._added if text in _END_TOKENS}
        if "<|return|>" in by_text:  # gpt-oss closes each message with <|end|>, and its reply has several
            by_text.pop("<|end|>", None)
        return frozenset(token for token in (*ids, *by_text.values()) if token is not None)

    def files(self) -> TokenizerFiles:
        vocab = dict(zip(self._tokens, range(len(self._tokens)), strict=True))
        for text in (
            "",
            *(text for _, text, kind in self._added if kind != TokenType.CONTROL and _PADDING.fullmatch(text)),
        ):
            vocab.pop(text, None)
        named = {
            f"{role}_token": self._tokens[token]
            for role, own in _ROLES.items()
            if (token := self._id(own)) is not None and self._tokens[token] in vocab
        }
        backend = self._byte_level(vocab, self._splitting) if self._splitting else self._sentencepiece(vocab, named)
        backend.add_tokens([self._added_token(text, kind) for _, text, kind in self._added if text in vocab])
        adds_bos = (
            self._flag("add_bos_token", not self._splitting or self._splitting.adds_bos) or self._model == "gemma4"
        )
        if adds_bos and (bos := named.get("bos_token")):
            backend.post_processor = processors.TemplateProcessing("BOS $A", special_tokens=[("BOS", vocab[bos])])
        return TokenizerFiles(backend, named, self._templates(), infill_ids=self._infill_ids())

    def _infill_ids(self) -> dict[str, int]:
        keys = [*_OLDER_INFILL_KEYS.items(), *((role, f"fim_{role}") for role in _INFILL_ROLES)]
        return {role: token for role, key in keys if (token := self._id(key)) is not None}

    def _byte_level(self, vocab: dict[str, int], splitting: Splitting) -> tokenizers.Tokenizer:
        backend = tokenizers.Tokenizer(_bpe(vocab, self._merges(vocab), ignore_merges=splitting.whole_words))
        if self._flag("normalizer.nfc", splitting.composes):
            backend.normalizer = normalizers.NFC()
        splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in splitting.patterns]
        as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        backend.pre_tokenizer = pre_tokenizers.Sequence([*splits, as_bytes])
        backend.decoder = decoders.ByteLevel()
        return backend

    def _sentencepiece(self, vocab: dict[str, int], named: dict[str, str]) -> tokenizers.Tokenizer:
        merges = self._merges(vocab) if self._model == "gemma4" else self._merges_by_score(vocab)
        model = _bpe(vocab, merges, unk_token=named.get("unk_token"), fuse_unk=True, byte_fallback=True)
        backend, spaces = tokenizers.Tokenizer(model), normalizers.Replace(" ", "▁")
        steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
        scheme = self._metadata.text(_KEY + "metaspace.prepend_scheme", default="always")
        if scheme == "never" or not self._flag("add_space_prefix", self._model == "llama"):
            backend.normalizer, backend.decoder = spaces, decoders.Sequence(steps)
            return backend
        if scheme == "first":
            backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
        else:
            backend.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), spaces])
        backend.decoder = decoders.Sequence([*steps, decoders.Strip(" ", left=1)])
        return backend

    def _merges(self, vocab: dict[str, int]) -> list[tuple[str, str]]:
        pairs = (merge.partition(" ") for merge in self._list("merges", str))
        return [(left, right) for left, _, right in pairs if left + right in vocab]

    def _merges_by_score(self, vocab: dict[str, int]) -> list[tuple[str, str]]:
        """SentencePiece joins the neighbours that make the best-scoring piece, so each way to make one is a merge."""
        scores, normal = self._list("scores", int | float, default=0), TokenType.NORMAL.value
        pieces = [
            text for text, token in vocab.items() if self._types[token] == normal and len(text) <= _LONGEST_MERGED
        ]
        pieces.sort(key=lambda text: -scores[vocab[text]])
        return [
            (text[:cut], text[cut:])
            for text in pieces
            for cut in range(len(text) - 1, 0, -1)
            if text[:cut] in vocab and text[cut:] in vocab
        ]

    @cached_property
    def _added(self) -> list[tuple[int, str, int]]:
        """The tokens that are found in a text before it is split into words."""
        kinds = {*map(int, _SPECIAL), TokenType.USER_DEFINED.value}
        return [(token, self._tokens[token], kind) for token, kind in enumerate(self._types) if kind in kinds]

    def _added_token(self, text: str, kind: int) -> AddedToken:
        # The file does not say that Phi-3's markers swallow the white space after them.
        is_phi3 = self._model == "llama" and self._metadata.get("general.architecture") == "phi3"
        swallows = is_phi3 and text not in ("<unk>", "<s>", "<|endoftext|>")
        # The converter marks some special tokens as plain ones, so that llama.cpp prints them.
        special = kind in _SPECIAL or text in _END_TOKENS or self._model == "gemma4"
        return AddedToken(text, special=special, normalized=False, rstrip=swallows)

    def _templates(self) -> dict[str, str]:
        prefix = "tokenizer.chat_template"
        keys = [key for key in self._metadata.keys() if key == prefix or key.startswith(f"{prefix}.")]  # noqa: SIM118
        return {key[len(prefix) + 1 :] or "default": text for key in keys if (text := self._metadata.text(key))}

    def _read_splitting(self) -> Splitting:
        if not (name := self._metadata.text(_KEY + "pre", default="")):
            log.warning("%s is too old to name its pre-tokenizer, so its replies may be poor.", self._metadata.source)
        if (splitting := SPLITTINGS.get(name or "default")) is None:
            raise self._unknown("pre-tokenizer", name)
        return splitting

    def _id(self, role: str) -> int | None:
        usual = _SENTENCEPIECE_IDS.get(role) if self._model == "llama" else None
        token = self._metadata.integer(f"{_KEY}{role}_token_id", default=usual, minimum=-1)
        return token if token is not None and 0 <= token < len(self._tokens) else None

    def _flag(self, key: str, default: bool) -> bool:
        return self._metadata.flag(_KEY + key, default=default)

    def _list(self, key: str, kind: Any, default: int | None = None) -> list[Any]:
        """With a `default`, the list has an entry for each token. An array's entries all have one type."""
        values = self._metadata.get(_KEY + key)
        if values is None and default is not None:
            return [int(default)] * len(self._tokens)
        if not (isinstance(values, list) and values and isinstance(values[0], kind)):
            raise self._metadata.invalid(_KEY + key, "a list")
        if default is not None and len(values) < len(self._tokens):
            raise self._metadata.invalid(_KEY + key, "as long as the list of tokens")
        return values if default is None else values[: len(self._tokens)]

    def _unknown(self, what: str, name: str) -> ModelError:
        remedy = "use the model's safetensors checkpoint"
        return ModelError(f"{self._metadata.source}: the {name!r:.40} {what} is not supported; {remedy}")


def _bpe(vocab: dict[str, int], merges: list[tuple[str, str]], **options: Any) -> models.BPE:
    """Each merge's result must be in `vocab`. Its halves nearly always are, and checking them first is slow."""
    try:
        return models.BPE(vocab, merges, **options)
    except Exception:  # the library raises nothing narrower
        return models.BPE(vocab, [pair for pair in merges if pair[0] in vocab and pair[1] in vocab], **options)

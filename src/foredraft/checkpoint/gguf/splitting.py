"""How each byte-level vocabulary splits text into words before it merges. A GGUF file gives only a name for that."""

from __future__ import annotations

from dataclasses import dataclass, replace

_SUFFIX = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_CJK_AND_HANGUL = r"[\x{4e00}-\x{9fa5}\x{800}-\x{4e00}\x{ac00}-\x{d7ff}]+"
_DEEPSEEK_LETTERS = (
    r"[\p{Lu}\p{Ll}\p{Lt}&&[^\x{560}-\x{588}\x{10c7}-\x{10ff}\x{1c80}-\x{1c8f}\x{2d00}-\x{2d2f}\x{a790}-\x{ab6f}"
    r"\x{10570}-\x{105bf}\x{16e40}-\x{16e7f}\x{1d400}-\x{1d7ff}]]"
)
_DEEPSEEK_SIGNS = r"[!-/:-~\x{ff01}-\x{ff0f}\x{ff1a}-\x{ff5e}\x{2018}-\x{201f}\x{3000}-\x{3002}]"


@dataclass(frozen=True)
class Splitting:
    patterns: tuple[str, ...]
    """Applied in turn. Each match becomes a word, and so does the text between matches."""
    whole_words: bool = False
    """Whether a word that is in the vocabulary is one token, even if no merges lead to it."""
    adds_bos: bool = False
    """Unless the file says."""
    composes: bool = False
    """Whether text is first normalised to NFC, unless the file says."""


def _words(digits: str, letters: str = r"\p{L}") -> tuple[str]:
    return (rf"{_SUFFIX}|{_LEAD}[{letters}]+|\p{{N}}{digits}| ?[^\s{letters}\p{{N}}]+[\r\n]*|{_SPACES}",)


def _cased_words(digits: str, suffix: str = "") -> tuple[str]:
    words = f"{_LEAD}{_UPPER}*{_LOWER}+{suffix}|{_LEAD}{_UPPER}+{_LOWER}*{suffix}"
    return (rf"{words}|\p{{N}}{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACES}",)


_CL100K = Splitting(_words("{1,3}"))
_FAMILIES = {
    "gpt-2 phi-2 mpt olmo jais trillion granite-docling gigachat a.x-4.0 mellum exaone4": Splitting((_GPT2,)),
    "smollm starcoder refact command-r codeshell exaone minerva-7b mellum2": Splitting((r"\p{N}", _GPT2)),
    "dbrx chatglm-bpe": _CL100K,
    "smaug-bpe glm4 glm5": replace(_CL100K, whole_words=True),
    "llama3 llama-v3 llama-bpe falcon3 falcon-h1 midm-2.0 lfm2": replace(_CL100K, whole_words=True, adds_bos=True),
    "qwen2 deepseek-r1-qwen": Splitting(_words(""), composes=True),
    "kormo megrez stablelm2 hunyuan solar-open grok-2": Splitting(_words("")),
    "qwen35": Splitting(_words("", r"\p{L}\p{M}"), composes=True),
    "tekken pixtral": Splitting(_cased_words(""), whole_words=True, adds_bos=True),
    "gpt-4o llama4 kanana2 minimax-m2": Splitting(_cased_words("{1,3}", f"{_SUFFIX}?"), whole_words=True),
    "minicpm5": Splitting((r"\p{N}{1,3}", *_words("+")), whole_words=True),
    "seed-coder": Splitting((rf"{_SUFFIX}|{_LEAD}\p{{L}}+|\p{{N}}| ?[^\s\p{{L}}\p{{N}}]+|{_SPACES}",)),
    "falcon": Splitting((r"[\p{P}$+<=>^~|`]+", _GPT2, "[0-9]{3}")),
    "deepseek-coder": Splitting((r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", _CJK_AND_HANGUL, r"\p{N}")),
    "deepseek-llm": Splitting(
        (r"[\r\n]", rf"\s?{_DEEPSEEK_LETTERS}+", rf"\s?{_DEEPSEEK_SIGNS}+", r"\s+$", _CJK_AND_HANGUL, r"\p{N}+")
    ),
    "deepseek-v3 hunyuan-dense": Splitting(
        (
            r"\p{N}{1,3}",
            r"[\x{4e00}-\x{9fa5}\x{3040}-\x{30ff}]+",
            rf"[!-/:-@\[-`{{-~][A-Za-z]+|[^\r\n\p{{L}}\p{{P}}\p{{S}}]?[\p{{L}}\p{{M}}]+"
            rf"| ?[\p{{P}}\p{{S}}]+[\r\n]*|{_SPACES}",
        )
    ),
    "default": Splitting((r"[\p{P}$+<=>^~|]+", _GPT2, r"\p{N}+", "[0-9]{3}")),
}
SPLITTINGS = {name: splitting for names, splitting in _FAMILIES.items() for name in names.split()}

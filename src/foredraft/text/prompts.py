"""Turning a prompt (a string, token ids or chat messages) into checked token ids. Every prompt goes through here."""

from __future__ import annotations

import numbers
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, TypeAlias

import numpy as np

from foredraft.errors import RequestError, shown
from foredraft.text.dialect import Dialect, PromptOptions
from foredraft.text.encoder import WINDOW_CHARS, TurnCache, too_long
from foredraft.text.infill import InfillTokens
from foredraft.text.tokenizer import Tokenizer

Prompt: TypeAlias = str | Sequence[int] | Sequence[Mapping[str, Any]]

MAX_PREDICTION_CHARS = 256_000


def prompt_ids(
    prompt: object,
    options: PromptOptions,
    dialect: Dialect,
    vocab_size: int,
    max_context: int,
    cache: TurnCache | None = None,
) -> list[int]:
    if isinstance(prompt, np.ndarray) and prompt.ndim == 1:
        if len(prompt) >= max_context:
            raise too_long(f"{len(prompt)} tokens", max_context)
        prompt = prompt.tolist()
    if not isinstance(prompt, Sequence) or isinstance(prompt, (bytes, bytearray)):
        raise RequestError(f"the prompt is {shown(prompt)}; pass a string, a list of token ids or chat messages")
    is_chat = bool(prompt) and isinstance(prompt[0], Mapping)
    if (options.offer.tools or options.variables.get("tools")) and not is_chat:
        raise RequestError("tools reach the model through its chat template; pass the prompt as chat messages")
    if options.continuing and not is_chat:
        raise RequestError("continue_final_message needs chat messages; any other prompt is continued anyway")
    if options.suffix is not None:
        ids: Sequence[Any] = _around_the_gap(prompt, options.suffix, dialect.tokenizer, max_context)
    elif isinstance(prompt, str):
        ids = dialect.tokenizer.encode(prompt, context=max_context) if prompt else []
    elif is_chat:
        ids = dialect.encode(prompt, options, max_context, cache)
    else:
        ids = prompt

    if not ids:
        raise RequestError("the prompt is empty; give at least one token")
    if len(ids) >= max_context:
        raise too_long(f"{len(ids)} tokens", max_context)
    return _in_vocabulary(ids, vocab_size, "the prompt")


def checked_ids(ids: object, vocab_size: int) -> list[int]:
    if isinstance(ids, np.ndarray) and ids.ndim == 1:
        ids = ids.tolist()
    if not isinstance(ids, Sequence) or isinstance(ids, str | bytes | bytearray):
        raise RequestError(f"ids is {shown(ids)}; pass a list of token ids")
    return _in_vocabulary(ids, vocab_size, "ids")


def _in_vocabulary(ids: Sequence[Any], vocab_size: int, name: str) -> list[int]:
    if set(map(type, ids)) == {int} and min(ids) >= 0 and max(ids) < vocab_size:  # far quicker than the loop
        return list(ids)
    for index, token in enumerate(ids):
        if isinstance(token, bool) or not isinstance(token, numbers.Integral):
            remedy = (
                "for several prompts use generate_batch"
                if isinstance(token, Sequence) and name != "ids"
                else "use integers"
            )
            raise RequestError(f"item {index} of {name} is {shown(token)}, not a token id; {remedy}")
        if not 0 <= int(token) < vocab_size:
            found = shown(int(token))
            raise RequestError(f"token {index} of {name} has id {found}; this model's run from 0 to {vocab_size - 1}")
    return [int(token) for token in ids]


def infill_tokens(tokenizer: Tokenizer) -> InfillTokens:
    if tokenizer.infill is None:
        cause = "suffix needs tokens for filling in the middle, which this model lacks"
        raise RequestError(f"{cause}; use a code model, or leave it out", option="suffix")
    return tokenizer.infill


def _around_the_gap(prefix: object, suffix: str, tokenizer: Tokenizer, context: int) -> list[int]:
    """The prompt that asks for the text between a prefix and a suffix, neither of which can write a marker."""
    if not isinstance(prefix, str):
        raise RequestError("suffix needs the text before the gap; pass the prompt as a string", option="suffix")
    plain = partial(tokenizer.encode_plain, context=context)
    # Code Llama and Codestral were trained with SentencePiece's space before the prefix, but not before the suffix.
    before = tokenizer.encode_inside(" " * (tokenizer.adds_space and bool(prefix)) + prefix, plain)
    start = [token for token in tokenizer.encode("")[:1] if token != tokenizer.eos_token_id]
    return start + infill_tokens(tokenizer).prompt(before, tokenizer.encode_inside(suffix, plain))


def prediction_ids(prediction: object, tokenizer: Tokenizer, vocab_size: int) -> list[int]:
    if prediction is None:
        return []
    if not isinstance(prediction, str):
        raise RequestError(f"prediction is {shown(prediction)}; it must be a string")
    if len(prediction) > MAX_PREDICTION_CHARS:
        raise RequestError(f"prediction has {len(prediction)} characters; give at most {MAX_PREDICTION_CHARS}")
    # In windows, to bound memory. A cut may cost a drafted token, but cannot change the reply.
    windows = (prediction[start : start + WINDOW_CHARS] for start in range(0, len(prediction), WINDOW_CHARS))
    return [token for text in windows for token in tokenizer.encode(text, False) if token < vocab_size]

"""Turning a prompt (a string, token ids or chat messages) into checked token ids. Every prompt goes through here."""

from __future__ import annotations

import numbers
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from foredraft.errors import RequestError, shown
from foredraft.text.encoder import WINDOW_CHARS, TurnCache, too_long
from foredraft.text.tokenizer import Tokenizer

Prompt: TypeAlias = str | Sequence[int] | Sequence[Mapping[str, Any]]

MAX_PREDICTION_CHARS = 256_000


def prompt_ids(
    prompt: object,
    template_kwargs: Mapping[str, Any] | None,
    tokenizer: Tokenizer,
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
    if template_kwargs and template_kwargs.get("tools") and not is_chat:
        raise RequestError("tools reach the model through its chat template; pass the prompt as chat messages")
    if isinstance(prompt, str):
        ids: Sequence[Any] = tokenizer.encode(prompt, context=max_context) if prompt else []
    elif is_chat:
        ids = tokenizer.encode_chat(prompt, template_kwargs, max_context, cache)
    else:
        ids = prompt

    if not ids:
        raise RequestError("the prompt is empty; give at least one token")
    if len(ids) >= max_context:
        raise too_long(f"{len(ids)} tokens", max_context)
    if set(map(type, ids)) == {int} and min(ids) >= 0 and max(ids) < vocab_size:  # far quicker than the loop
        return list(ids)
    for index, token in enumerate(ids):
        if isinstance(token, bool) or not isinstance(token, numbers.Integral):
            remedy = "for several prompts use generate_batch" if isinstance(token, Sequence) else "use integers"
            raise RequestError(f"item {index} of the prompt is {shown(token)}, not a token id; {remedy}")
        if not 0 <= int(token) < vocab_size:
            found = shown(int(token))
            raise RequestError(
                f"token {index} of the prompt has id {found}; this model's run from 0 to {vocab_size - 1}"
            )
    return [int(token) for token in ids]


def template_variables(template_kwargs: object, tools: object) -> Mapping[str, Any] | None:
    """The variables that a chat template is given besides the messages, checked."""
    if template_kwargs is not None and not isinstance(template_kwargs, Mapping):
        raise RequestError(f"chat_template_kwargs is {shown(template_kwargs)}; it must be a dictionary")
    if tools is None:
        return template_kwargs
    if not (isinstance(tools, list | tuple) and all(isinstance(tool, Mapping) for tool in tools)):
        raise RequestError(f'tools is {shown(tools)}; pass a list of {{"type": "function", "function": {{...}}}}')
    if template_kwargs and "tools" in template_kwargs:
        raise RequestError("tools is also in chat_template_kwargs; give it once")
    # Some templates announce tools even when the list is empty.
    return {**(template_kwargs or {}), "tools": tools} if tools else template_kwargs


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

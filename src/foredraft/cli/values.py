"""Parsers for the flags whose values are more than a number or a word."""

import json
import re
from decimal import Decimal
from typing import Any

import typer

_SIZE = re.compile(r"(\d{1,20}(?:\.\d{1,9})?) *(?:([kmgt])(i?))?b?", re.IGNORECASE | re.ASCII)


def size(text: str) -> int:
    """Parse a size in bytes. GB and G are powers of 1000; GiB is a power of 1024."""
    match = _SIZE.fullmatch(text.strip())
    if match is None:
        raise typer.BadParameter(f"{text!r} is not a size such as 2GB or 512MiB")
    number, prefix, binary = match.groups()
    power = "kmgt".index(prefix.lower()) + 1 if prefix else 0
    return int(Decimal(number) * (1024 if binary else 1000) ** power)


def lookahead(text: str) -> str | int:
    try:
        return text if text == "auto" else int(text)
    except ValueError:
        raise typer.BadParameter(f"{text!r} is neither auto nor a whole number", param_hint="'--lookahead'") from None


def logit_bias(pairs: list[str]) -> dict[int, float]:
    biases = {}
    for pair in pairs:
        token, _, bias = pair.partition("=")
        try:
            biases[int(token)] = float(bias)
        except ValueError:
            raise typer.BadParameter(f"{pair!r} is not ID=X, such as 198=-5", param_hint="'--logit-bias'") from None
    return biases


def template_kwargs(text: str) -> dict[str, Any]:
    try:
        variables = json.loads(text)
    except (ValueError, RecursionError):
        variables = None
    if not isinstance(variables, dict):
        raise typer.BadParameter('give a JSON object, such as {"name": "value"}', param_hint="'--chat-template-kwargs'")
    return variables

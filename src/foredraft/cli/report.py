"""Formatting a result: as a line of JSON, or as a one-line summary of its speed."""

import dataclasses
import json
from typing import Any

from foredraft.results import Result

# JSON has no minus infinity. This is the stand-in that clients of OpenAI's API know.
LOWEST_LOGPROB = -9999.0


def json_line(result: Result) -> str:
    return json.dumps(_finite(dataclasses.asdict(result)), allow_nan=False) + "\n"


def _finite(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_finite(item) for item in value]
    return LOWEST_LOGPROB if value == float("-inf") else value


def summary(result: Result, first_round: int) -> str:
    """A reply's figures. `first_round` counts the tokens that came with the prefill, outside the decoding time."""
    stats = result.stats
    decoded = stats.new_tokens - first_round
    tokens, seconds = (decoded, stats.decode_seconds) if decoded > 0 else (stats.new_tokens, stats.prefill_seconds)
    return ", ".join(
        [
            f"{stats.new_tokens} token{'' if stats.new_tokens == 1 else 's'}"
            + (" (limit reached)" if result.finish_reason == "length" else ""),
            f"{tokens / seconds if seconds else 0:.1f} tokens/s",
            f"{stats.accepted / stats.drafted:.0%} of drafted tokens accepted" if stats.drafted else "no drafts",
            f"{stats.new_tokens / max(stats.target_calls, 1):.2f} tokens per target call",
            f"first token in {stats.prefill_seconds:.2f} s",
        ]
    )

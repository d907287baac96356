"""Whether a draft model suits the target, as far as that shows without running them."""

from __future__ import annotations

import numpy as np

from foredraft.check.findings import Finding
from foredraft.check.subject import DraftModel, Subject
from foredraft.drafters import TranslatedVocabulary
from foredraft.machine import format_bytes

_LARGEST_USEFUL_SHARE = 0.5


def compare(subject: Subject, draft: DraftModel) -> list[Finding]:
    return [_tokenizer(subject, draft), _context(subject, draft), _size(subject, draft)]


def _tokenizer(subject: Subject, draft: DraftModel) -> Finding:
    own, targets = draft.model.vocab_size, subject.target.vocab_size
    if isinstance(draft.vocabulary, TranslatedVocabulary):
        reach = float(np.isfinite(draft.vocabulary.to_target(np.zeros(own, np.float32))).mean())
        detail = f"not the target's, so guesses are translated; it can guess {reach:.0%} of the target's tokens"
        return Finding("tokenizer", draft.name, "warn", detail, {"reach": reach})
    if draft.head and own < targets:
        return Finding("tokenizer", draft.name, "pass", f"the target's; it guesses among {own:,} of {targets:,} tokens")
    padding = "" if own == targets else f"; embeddings are padded to {own:,} and {targets:,} rows, which does no harm"
    return Finding("tokenizer", draft.name, "pass", f"the same as the target's{padding}")


def _context(subject: Subject, draft: DraftModel) -> Finding:
    own, targets = draft.model.max_context, subject.max_context
    figures: dict[str, float] = {"draft": own, "target": targets}
    if own < targets:
        detail = f"{own:,} tokens against the target's {targets:,}; a longer text carries on without it"
        return Finding("context", draft.name, "warn", detail, figures)
    return Finding("context", draft.name, "pass", f"covers the target's {targets:,} tokens", figures)


def _size(subject: Subject, draft: DraftModel) -> Finding:
    share = draft.model.weight_bytes / subject.target.weight_bytes
    detail = f"a step reads {format_bytes(draft.model.weight_bytes)}, {share:.0%} of what the target's does"
    if share > _LARGEST_USEFUL_SHARE:
        return Finding("size", draft.name, "warn", f"{detail}; choose a smaller draft to gain speed", {"share": share})
    return Finding("size", draft.name, "pass", detail, {"share": share})

"""The audit, which runs every check in order."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

import numpy as np

from foredraft.check.compatibility import compare
from foredraft.check.equality import Replies
from foredraft.check.findings import Finding, Progress
from foredraft.check.fit import CASES, Fit
from foredraft.check.subject import Subject
from foredraft.errors import RequestError
from foredraft.sampling import Verifier

FALSE_ALARMS = 0.001
"""The highest probability that an audit of exact verifiers fails by chance, over all its tests together."""

_LEAST_CONTEXT = 32


def audit(
    subject: Subject, verifiers: Mapping[str, Verifier], *, samples: int, seed: int, progress: Progress
) -> Iterator[Finding]:
    """Yield each finding as soon as it is made. `samples` is the size of each test of fit."""
    if subject.max_context < _LEAST_CONTEXT:
        raise RequestError(f"the context holds {subject.max_context} tokens; the audit needs at least {_LEAST_CONTEXT}")
    replies = Replies(subject, seed, progress)
    for draft in subject.drafts:
        yield from compare(subject, draft)
        yield replies.acceptance(draft)
    if subject.has_lookup:
        yield replies.acceptance(None)

    rng, fits = np.random.default_rng(seed), []
    for done, case in enumerate(CASES):
        progress("Working out the target's probabilities", done, len(CASES))
        fits.append(Fit(subject, case, samples, rng))
    for name, verifier in verifiers.items():
        yield from replies.equality(name, verifier)
        for fit in fits:
            yield fit.judge(name, verifier, FALSE_ALARMS / (len(fits) * len(verifiers)), progress)

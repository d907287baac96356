"""Foredraft's figures, through the same loader, session and engine as `LLM`'s."""

from collections import Counter
from contextlib import closing
from dataclasses import replace
from functools import cache, partial
from importlib.metadata import version
from math import prod
from typing import Any

import torch

from benchmarks.gpu.models import Models
from benchmarks.gpu.sizes import Size
from benchmarks.gpu.timing import Deliver, decoding_rate, median_seconds, reply_rate
from benchmarks.passes import score
from foredraft.core import Feed
from foredraft.drafters import TargetState
from foredraft.engine.session import Session, Stream
from foredraft.loading import Settings
from foredraft.loading.assembly import start
from foredraft.loading.drafts import DraftLoader
from foredraft.loading.placement import Backends

ROWS = (1, 16, 32, 64)
_PROBING_LOOKAHEAD = 6


class Loaded:
    """One copy of the target, and sessions that share it. `LLM` itself takes only checkpoints that have files."""

    def __init__(self, size: Size, backend: str = "triton") -> None:
        self.models = Models(size)
        settings = Settings(backend=backend, draft="none", draft_weights="original")
        backends = Backends(settings)
        placement = backends.place_target(self.models.target)
        running, tokenizer = backends.load(placement), self.models.target.tokenizer()
        running.warm_up()
        self.target = running.model
        self._loader = DraftLoader(settings, backends, placement, running, tokenizer, TargetState(self.target), {})
        self.session = cache(self._session)

    def stream(self, draft: str, prompt: list[int], **options: Any) -> Stream:
        session = self.session(draft)
        request = session.request(prompt, session.options({"temperature": 0, "use_cache": False} | options))
        return Stream(session, request, None)

    def _session(self, draft: str) -> Session:
        """`draft` is "none", "draft" or "head"."""
        loader = replace(self._loader, target=TargetState(self.target))
        if draft != "none":
            named = {draft: loader.backends.place_draft(getattr(self.models, draft), loader.placement)}
            loader = replace(loader, settings=replace(loader.settings, draft=draft), named=named)
        return start(loader)


loaded = cache(Loaded)


def machine(size: Size) -> dict[str, str]:
    device = torch.cuda.get_device_name() if size.device == "cuda" else "Triton's interpreter"
    return {
        "machine": ", ".join([device, *(f"{name} {version(name)}" for name in ("torch", "triton", "transformers"))])
    }


def bare_read(size: Size) -> dict[str, float]:
    """PyTorch's sum of as many random bytes as a pass reads, which is all but the embeddings."""
    weights = Models(size).target.weights()
    count = sum(prod(weights.shape(name)) for name in weights.names if "embed_tokens" not in name)
    values = torch.randn(count // 2, device=size.device)
    return {"bytes": values.nbytes} | median_seconds({"read": values.sum}, size.pass_repeats)


def passes(size: Size) -> dict[str, float]:
    """With the host's share of a pass, and logits for every row."""
    models, target = loaded(size).models, loaded(size).target
    with closing(target.new_cache()) as context:
        target.forward([Feed(context, models.text(0, size.context))])
        cases = {f"{n} rows": partial(score, target, context, models.text(size.context, n)) for n in ROWS}
        return median_seconds(cases, size.pass_repeats)


def prefill(size: Size) -> dict[str, float]:
    prompt = loaded(size).models.text(0, size.prefill)
    return median_seconds({"prefill": lambda: list(loaded(size).stream("none", prompt, max_tokens=1))}, size.repeats)


def decoding(size: Size, draft: str) -> dict[str, float]:
    rounds = []

    def generate(prompt: list[int], length: int, deliver: Deliver) -> None:
        for delta in loaded(size).stream(draft, prompt, max_tokens=length, lookahead=size.lookahead):
            deliver(delta.token_ids)
        rounds.append(delta.result.stats.target_calls)

    rate = decoding_rate(loaded(size).models, generate)
    return {draft: rate, f"{draft} round": size.reply * size.repeats / sum(rounds[1:])}


def agreement(size: Size, draft: str) -> dict[str, float]:
    return {f"{draft} agreement": accepted_share(loaded(size), draft)}


def accepted_share(ours: Loaded, draft: str) -> float:
    """Of the guesses that the target judged. They come in chains, so the planner has no say."""
    size, origins = ours.models.size, Counter()

    def generate(prompt: list[int], length: int, deliver: Deliver) -> None:
        for delta in ours.stream(draft, prompt, max_tokens=length, lookahead=_PROBING_LOOKAHEAD):
            deliver(delta.token_ids)
            origins.update(delta.origins)

    for run in range(1, 1 + size.repeats):
        reply_rate(ours.models, generate, run * size.reply)
    return origins["accepted"] / (origins["accepted"] + origins["corrected"])

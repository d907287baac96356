"""Prometheus metrics. Where vLLM or llama.cpp has the same one, it has the same name after the prefix."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import astuple
from typing import Literal

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector, generate_latest

from foredraft.engine.scheduler import Occupancy
from foredraft.results import Delta

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"

_PREFIX = "foredraft:"
_SECONDS = (0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 50, 100, 250, 500)

_FROM_STATS = {
    "prompt_tokens": ("prompt_tokens", "Prompt tokens of finished choices."),
    "cached_tokens": ("prefix_cache_hits", "Those prompt tokens that came from the prefix cache."),
    "draft_rounds": ("spec_decode_num_drafts", "Drafts verified."),
    "drafted": ("spec_decode_num_draft_tokens", "Tokens drafted. A tree counts as its longest branch."),
    "accepted": ("spec_decode_num_accepted_tokens", "Drafted tokens that were kept."),
}
_FROM_OCCUPANCY: dict[str, tuple[str, Callable[[Occupancy], float]]] = {
    "num_requests_running": ("Choices in the batch.", lambda now: now.running),
    "num_requests_waiting": ("Choices waiting for a place or for memory.", lambda now: now.waiting),
    "kv_cache_usage_perc": (
        "The running choices' share of the cache budget, from 0 to 1.",
        lambda now: now.cache_bytes / max(now.cache_budget, 1),
    ),
    "kv_cache_bytes": ("Cache memory of running choices.", lambda now: now.cache_bytes),
    "prefix_cache_bytes": ("Cache memory kept for later prompts.", lambda now: now.prefix_bytes),
    "kv_cache_budget_bytes": ("The most cache memory of both kinds.", lambda now: now.cache_budget),
}


class Metrics:
    """The server's counters, gauges and histograms. Any thread may use them."""

    def __init__(self, occupancy: Callable[[], Sequence[Occupancy]]) -> None:
        """`occupancy` has an entry for each model."""
        self._occupancy = occupancy
        self._registry = CollectorRegistry()
        ProcessCollector(registry=self._registry)
        self._gauges = {
            Gauge(_PREFIX + name, meaning, registry=self._registry): read
            for name, (meaning, read) in _FROM_OCCUPANCY.items()
        }
        self._from_stats = {field: self._counter(*described) for field, described in _FROM_STATS.items()}
        self._generated = self._counter("generation_tokens", "Tokens generated.")
        self._by_position = self._counter(
            "spec_decode_num_accepted_tokens_per_pos", "Kept tokens by their place in the draft.", "position"
        )
        self._ended = self._counter("request_success", "Choices that have ended, by why.", "finished_reason")
        self._responses = self._counter("http_responses", "HTTP responses by status.", "status")
        self._loaded = Gauge(_PREFIX + "model_loaded", "1 while a model is loaded.", ["model"], registry=self._registry)
        self._loads = self._counter("model_loads", "Attempts to load a model, by how they ended.", "model", "outcome")
        self._first_token = self._histogram("time_to_first_token_seconds", "From joining the queue to a first token.")
        self._latency = self._histogram("e2e_request_latency_seconds", "From joining the queue to the last token.")

    def progressed(self, deltas: Sequence[Delta], seconds: float) -> None:
        """Count the newest of a choice's deltas. The counts of drafts come with its last."""
        self._generated.inc(len(deltas[-1].token_ids))
        if len(deltas) == 1:
            self._first_token.observe(seconds)
        if result := deltas[-1].result:
            self._latency.observe(seconds)
            self._ended.labels(result.finish_reason).inc()
            for field, counter in self._from_stats.items():
                counter.inc(getattr(result.stats, field))
            kept = [delta.origins.count("accepted") for delta in deltas]
            for position in range(max(kept)):
                self._by_position.labels(position).inc(sum(count > position for count in kept))

    def unfinished(self, reason: Literal["abort", "error"]) -> None:
        self._ended.labels(reason).inc()

    def responded(self, status: int) -> None:
        self._responses.labels(status).inc()

    def loaded(self, model: str) -> None:
        self._loads.labels(model, "loaded").inc()
        self._loaded.labels(model).set(1)

    def failed_to_load(self, model: str) -> None:
        self._loads.labels(model, "failed").inc()

    def unloaded(self, model: str) -> None:
        self._loaded.labels(model).set(0)

    def exposition(self) -> bytes:
        occupancy = Occupancy(*map(sum, zip(*map(astuple, self._occupancy()), strict=True)))
        for gauge, read in self._gauges.items():
            gauge.set(read(occupancy))
        return generate_latest(self._registry)

    def _counter(self, name: str, meaning: str, *labels: str) -> Counter:
        return Counter(_PREFIX + name, meaning, labels, registry=self._registry)

    def _histogram(self, name: str, meaning: str) -> Histogram:
        return Histogram(_PREFIX + name, meaning, buckets=_SECONDS, registry=self._registry)

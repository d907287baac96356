"""Models that follow a rule instead of weights, on a clock that only their passes move, behind the real facade."""

import tempfile
import zlib
from dataclasses import dataclass, field
from functools import cache
from unittest import mock

import numpy as np

from foredraft import LLM
from foredraft.core import ROOT
from foredraft.drafters import (
    DraftSource,
    LookupSource,
    ModelSource,
    PredictionSource,
    SameVocabulary,
    SelfSource,
    TargetState,
    TranslatedVocabulary,
    UserSource,
)
from foredraft.loading import assemble
from foredraft.text import Tokenizer
from tests.support.checkpoints import TOKENIZER_SIZE, write_checkpoint

BOS, EOS, TURN = 0, 1, 2
FIRST_TEXT_ID = 4
STEP = 0.1
"""The seconds that a target of size 1 takes over one row."""


@cache
def tokenizer(kind="bytes"):
    with tempfile.TemporaryDirectory() as folder:
        return Tokenizer.load(write_checkpoint(folder, tokenizer=kind), kind)


def ids(text):
    return tokenizer().encode(text)


def random_text(length, seed=0):
    return np.random.default_rng(seed).integers(FIRST_TEXT_ID, TOKENIZER_SIZE, length).tolist()


def other_than(token):
    return FIRST_TEXT_ID + (token + 1 - FIRST_TEXT_ID) % (TOKENIZER_SIZE - FIRST_TEXT_ID)


# A rule maps a history, which is a tuple of token ids, to the next token's logits.


def favouring(*tokens, size=TOKENIZER_SIZE):
    """Logits that are all but sure of the first token, and rank the others next."""
    logits = np.zeros(size, np.float32)
    logits[list(tokens)] = 20 - 4 * np.arange(len(tokens))
    return logits


def babbling(seed=0, among=range(FIRST_TEXT_ID, TOKENIZER_SIZE), spread=2.5, size=TOKENIZER_SIZE):
    """Unrelated logits after every history."""
    among = list(among)

    def rule(history):
        rng = np.random.default_rng([seed, zlib.crc32(np.array(history).tobytes())])
        logits = np.full(size, -np.inf, np.float32)
        logits[among] = spread * rng.standard_normal(len(among))
        return logits

    return rule


def blurred(rule, spread=1.0):
    noise = babbling(99, range(TOKENIZER_SIZE), spread)
    return lambda history: rule(history) + noise(history)


def reciting(text, wrong_at=lambda position: False):
    """Sure of the text, prompt included, and then of EOS. It babbles after any other history, as from a stale cache."""
    text, lost = tuple(text), babbling()

    def rule(history):
        position = len(history)
        if history != text[:position]:
            return lost(history)
        token = text[position] if position < len(text) else EOS
        return favouring(other_than(token) if wrong_at(position) else token)

    return rule


def recalling(text, wrong_at=lambda position: False):
    """As `reciting`, but it finds its place from any excerpt, as a real model guesses from a short context."""
    text, recite, lost = tuple(text), reciting(text, wrong_at), babbling()
    characters = "".join(map(chr, text))

    def rule(history):
        start = characters.find("".join(map(chr, history)))
        return lost(history) if start < 0 else recite(text[:start] + history)

    return rule


@dataclass
class Meter:
    """The time and the memory of models that run together."""

    now: float = 0.0
    caches: set = field(default_factory=set)
    peak_bytes: int = 0

    def __call__(self):
        return self.now


class ScriptedCache:
    def __init__(self, model, tokens=()):
        self.model = model
        self.tokens = tuple(tokens)
        self.branches = []
        """For each tentative row, its parent and the tentative tokens down to it."""
        model.meter.caches.add(self)

    @property
    def length(self):
        return len(self.tokens)

    @property
    def bytes(self):
        return self.model.cache_bytes(self.length + len(self.branches))

    def histories(self, feed):
        """Take in a feed, and return the history that each of its wanted rows ends."""
        assert self in self.model.meter.caches, "the cache is closed"
        assert not (feed.known and self.branches), "known tokens cannot follow tentative ones"
        assert list(feed.want) == sorted(set(feed.want))
        start, first = self.length, len(self.branches) - len(feed.known)
        self.tokens += tuple(feed.known)
        for token, parent in zip(feed.tokens, feed.parents, strict=True):
            self.branches.append((parent, (*(() if parent == ROOT else self.branches[parent][1]), token)))
        return [
            self.tokens[: start + row + 1] if row < len(feed.known) else self.tokens + self.branches[first + row][1]
            for row in feed.want
        ]

    def commit(self, path):
        assert [self.branches[node][0] for node in path] == [ROOT, *path][:-1]
        self.tokens += self.branches[path[-1]][1] if path else ()
        self.branches = []

    spare_bytes = 0
    states = property(lambda self: {})

    def mark(self, length, turn=False):
        pass

    def resumable(self, length):
        return length

    def fork(self, length):
        assert self in self.model.meter.caches and length <= self.length
        return ScriptedCache(self.model, self.tokens[:length])

    def close(self):
        self.model.meter.caches.remove(self)


class ScriptedModel:
    """A pass takes `size` steps for up to about `free_rows` rows, and then time in proportion to its rows."""

    def __init__(self, rule, *, size=1.0, free_rows=8, vocab_size=TOKENIZER_SIZE, max_context=2048):
        self.rule, self.size, self.free_rows = rule, size, free_rows
        self.vocab_size, self.max_context = vocab_size, max_context
        self.parameters = self.weight_bytes = int(size * 1e9)
        self.meter = Meter()
        self.passes = []
        """The feeds of every pass."""
        self.before_pass = lambda: None

    def seconds(self, rows):
        return STEP * self.size * (1 + ((rows - 1) / self.free_rows) ** 2) ** 0.5

    def cache_bytes(self, tokens):
        return tokens * max(int(100 * self.size), 1)

    def new_cache(self):
        return ScriptedCache(self)

    def forward(self, feeds):
        self.before_pass()
        self.passes.append(feeds)
        all_logits = []
        for feed in feeds:
            assert all(0 <= token < self.vocab_size for token in [*feed.known, *feed.tokens])
            histories = feed.cache.histories(feed)
            assert max(map(len, [feed.cache.tokens, *histories])) <= self.max_context
            all_logits.append(np.array([self.rule(h) for h in histories], np.float32).reshape(-1, self.vocab_size))
        self.meter.now += self.seconds(sum(feed.rows for feed in feeds))
        self.meter.peak_bytes = max(self.meter.peak_bytes, sum(cache.bytes for cache in self.meter.caches))
        return all_logits

    @property
    def known_rows(self):
        return sum(len(feed.known) for feeds in self.passes for feed in feeds)

    @property
    def draft_lengths(self):
        return [len(feed.tokens) for feeds in self.passes for feed in feeds if feed.want]


class SelfCopy(ScriptedModel):
    """Drafts from the target's cache."""


class Foreign(ScriptedModel):
    """Reads and predicts the ids of the other tokenizer."""


def small(rule, **options):
    return ScriptedModel(rule, **{"size": 0.04, **options})


class Proposer:
    """A user's drafter made from a function."""

    def __init__(self, propose):
        self.propose = propose


class Rig:
    """An LLM and its session over scripted models. A draft is such a model, "lookup", a source or a user's drafter."""

    def __init__(self, target, *drafts, eos_ids=(EOS,), **arguments):
        self.target = target if isinstance(target, ScriptedModel) else ScriptedModel(target)
        self.meter = self.target.meter
        shared = TargetState(self.target, self.meter)
        self.sources = [self._source(draft, shared) for draft in drafts]

        def load(name, settings):
            return assemble(shared, [*self.sources, PredictionSource()], tokenizer(), settings, frozenset(eos_ids))

        with mock.patch("foredraft.llm.load", load):
            self.llm = LLM("scripted", **arguments)
        self.session = self.llm._session
        self.engine = self.session.engine

    def greedy(self, prompt, **options):
        return self.llm.generate(prompt, temperature=0, **options)

    def _source(self, draft, target):
        if isinstance(draft, DraftSource):
            return draft
        if not isinstance(draft, ScriptedModel):
            return LookupSource() if draft == "lookup" else UserSource(draft, target)
        draft.meter = self.meter
        if isinstance(draft, SelfCopy):
            return SelfSource(draft, target)
        vocabulary = _translation() if isinstance(draft, Foreign) else SameVocabulary(draft.vocab_size)
        return ModelSource(draft, vocabulary, target)


@cache
def _translation():
    return TranslatedVocabulary(tokenizer(), TOKENIZER_SIZE, tokenizer("other"), TOKENIZER_SIZE)


def output(result):
    """All of a result that drafting, batching and caching must leave alone."""
    return result.token_ids, result.text, result.finish_reason, result.logprobs, result.prompt_logprobs

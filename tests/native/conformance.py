"""A random walk over core's Model and Cache protocols, for any backend."""

from dataclasses import dataclass, field

from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from foredraft.core import ROOT, Cache, Draft, Feed

_MOST_SEQUENCES = 4


@dataclass
class _Sequence:
    """A cache, and what it should hold."""

    cache: Cache
    committed: list[int] = field(default_factory=list)
    tentative: Draft = field(default_factory=Draft)


class CacheWalk(RuleBasedStateMachine):
    """Feeds, commits, forks and closes at random. `assert_equal` compares each row with a fresh pass over its text.

    `reference(text)` is that pass, if not the model's own. Unless the model `rewinds`, a shorter fork may fall short.
    """

    def __init__(self, model, assert_equal, reference=None, rewinds=True):
        super().__init__()
        self.model, self.assert_equal, self.rewinds = model, assert_equal, rewinds
        self.reference = reference or self._from_scratch
        self.sequences = []

    @initialize(random=st.randoms(use_true_random=True))
    def start(self, random):
        self.random = random
        self.sequences.append(_Sequence(self.model.new_cache()))

    @rule(passes=st.integers(1, 3))
    def forward(self, passes):
        for _ in range(passes):
            chosen = self.random.sample(self.sequences, self.random.randint(1, len(self.sequences)))
            feeds, texts = zip(*map(self._random_feed, chosen), strict=True)
            for logits, wanted in zip(self.model.forward(feeds), texts, strict=True):
                assert logits.shape == (len(wanted), self.model.vocab_size)
                for row, text in zip(logits, wanted, strict=True):
                    self.assert_equal(row, self.reference(text))

    @rule()
    def commit(self):
        sequence = self.random.choice(self.sequences)
        node = self.random.randrange(ROOT, len(sequence.tentative))
        sequence.committed += sequence.tentative.branch(node)
        sequence.cache.commit(sequence.tentative.path_to(node))
        sequence.tentative = Draft()

    @precondition(lambda self: len(self.sequences) < _MOST_SEQUENCES)
    @rule()
    def fork(self):
        source = self.random.choice(self.sequences)
        length = self.random.choice([len(source.committed), self.random.randint(0, len(source.committed))])
        fork = source.cache.fork(length)
        assert fork.length == source.cache.resumable(length) <= length
        assert fork.length == length or (length < len(source.committed) and not self.rewinds)
        self.sequences.append(_Sequence(fork, source.committed[: fork.length]))

    @precondition(lambda self: len(self.sequences) > 2)
    @rule()
    def close(self):
        self.sequences.pop(self.random.randrange(len(self.sequences))).cache.close()

    @invariant()
    def lengths_count_committed_rows(self):
        assert all(sequence.cache.length == len(sequence.committed) for sequence in self.sequences)

    def _random_feed(self, sequence):
        """A feed, which is recorded in `sequence`, and the text behind each row that it wants."""
        random, tree = self.random, sequence.tentative
        room = self.model.max_context - len(sequence.committed) - len(tree)
        known = self._tokens(0 if tree else min(random.choice([0, 1, 3, 14, 30]), room))
        tokens = self._tokens(min(random.randint(0, 8), room - len(known)))
        texts = [sequence.committed + known[: row + 1] for row in range(len(known))]
        sequence.committed += known
        first = len(tree)
        for token in tokens:
            node = tree.add(token, random.choice([len(tree) - 1, random.randrange(ROOT, len(tree))]))
            texts.append(sequence.committed + tree.branch(node))
        want = sorted(random.sample(range(len(texts)), random.randint(0, min(len(texts), 3))))
        return Feed(sequence.cache, known, tokens, tree.parents[first:], want), [texts[row] for row in want]

    def _tokens(self, count):
        return [self.random.randrange(self.model.vocab_size) for _ in range(count)]

    def _from_scratch(self, text):
        cache = self.model.new_cache()
        (logits,) = self.model.forward([Feed(cache, known=text, want=[len(text) - 1])])
        cache.close()
        return logits[0]

"""Tune drafting against recorded output, without running the large model.

Under the coupled verifier the target's text does not depend on the draft. `record` stores it once, for prompts that are
not the reported ones. `replay` runs the real engine and draft model against it, on a clock that follows a table of
pass times, and prints the speed-up that the table implies.
"""

import argparse
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from workloads import DRAFT, NAMES, TARGET, load_workload

from foredraft import LLM
from foredraft.backends.cpu import CpuBackend
from foredraft.checkpoint import open_checkpoint
from foredraft.core import ROOT, Feed, Model
from foredraft.drafters import LookupSource, ModelSource, SameVocabulary, Target
from foredraft.engine.loop import Engine
from foredraft.engine.request import Request, RequestOptions
from foredraft.loading import Settings, assemble
from foredraft.sampling import VERIFIERS, SamplingParams
from foredraft.text import Tokenizer

Text = tuple[int, ...]

ROWS = [1, 3, 5, 6, 8, 12, 20, 120]
TARGET_MS = [56, 58, 60, 62, 66, 72, 114, 700]
DRAFT_MS = [2.9, 3.6, 4.1, 4.3, 4.8, 6.0, 9, 50]
_KEPT_LOGITS = 512


class TextCache:
    def __init__(self, text: Text = ()) -> None:
        self.text = text
        self.tentative: list[Text] = []

    @property
    def length(self) -> int:
        return len(self.text)

    def commit(self, path: Sequence[int]) -> None:
        self.text, self.tentative = self.tentative[path[-1]] if path else self.text, []

    def fork(self, length: int) -> "TextCache":
        return TextCache(self.text[:length])

    def close(self) -> None:
        pass


class Stage:
    """The recording being replayed, and the clock."""

    text: Text = ()
    now = 0.0


class TimedModel:
    """Answers from the text of each row, and moves the clock by its table."""

    max_context = 8192

    def __init__(self, stage: Stage, vocab_size: int, milliseconds: Sequence[float], parameters: int) -> None:
        self.stage, self.vocab_size, self.milliseconds = stage, vocab_size, milliseconds
        self.parameters, self.weight_bytes = parameters, int(milliseconds[0] * 1e6)

    def cache_bytes(self, tokens: int) -> int:
        return tokens

    def new_cache(self) -> TextCache:
        return TextCache()

    def forward(self, feeds: Sequence[Any]) -> list[Any]:
        self.stage.now += float(np.interp(sum(feed.rows for feed in feeds), ROWS, self.milliseconds)) / 1e3
        (feed,) = feeds
        cache, start, first_new = feed.cache, feed.cache.length, len(feed.cache.tentative)
        cache.text += tuple(feed.known)
        for token, parent in zip(feed.tokens, feed.parents, strict=True):
            cache.tentative.append((*(cache.text if parent == ROOT else cache.tentative[parent]), token))
        logits = np.full((len(feed.want), self.vocab_size), -80, np.float32)
        for out, row in zip(logits, feed.want, strict=True):
            node = first_new + row - len(feed.known)
            self.answer(cache.text[: start + row + 1] if row < len(feed.known) else cache.tentative[node], out)
        return [logits]

    def answer(self, text: Text, logits: Any) -> None:
        """The target: certain of the recorded token. Rows that leave the recording are never looked at."""
        logits[self.stage.text[min(len(text), len(self.stage.text) - 1)]] = 0


class RememberedDraft(TimedModel):
    def __init__(self, stage: Stage, model: Model, milliseconds: Sequence[float]) -> None:
        super().__init__(stage, model.vocab_size, milliseconds, model.parameters)
        self.model = model
        self.answers: dict[int, Any] = {}
        self.recording, self.cache = (), model.new_cache()

    def answer(self, text: Text, logits: Any) -> None:
        if hash(text) not in self.answers:
            if self.recording != self.stage.text:
                self.recording, self.cache = self.stage.text, self.model.new_cache()
                self.model.forward([Feed(self.cache, self.recording)])
            shared = next((i for i, (a, b) in enumerate(zip(text, self.recording, strict=False)) if a != b), len(text))
            shared = min(shared, len(text) - 1, len(self.recording))
            row = self.model.forward([Feed(self.cache.fork(shared), text[shared:], want=[len(text) - shared - 1])])[0][
                0
            ]
            best = np.argpartition(row, -_KEPT_LOGITS)[-_KEPT_LOGITS:]
            self.answers[hash(text)] = best.astype(np.int32), row[best] - row.max()
        ids, values = self.answers[hash(text)]
        logits[ids] = values


class Replayer:
    def __init__(self, recordings: Path, draft: str = DRAFT) -> None:
        self.recordings = json.loads(recordings.read_text())["recordings"]
        checkpoint = open_checkpoint(draft)
        self.tokenizer = Tokenizer.load(checkpoint.folder, draft)
        self.stage = Stage()
        self.draft = RememberedDraft(self.stage, CpuBackend().load(checkpoint, "int8", draft=True), DRAFT_MS)
        self.target = TimedModel(self.stage, self.draft.vocab_size, TARGET_MS, 1_711_000_000)

    def engine(self) -> Engine:
        target = Target(self.target, lambda: self.stage.now)
        sources = [ModelSource(self.draft, SameVocabulary(self.draft.vocab_size), target), LookupSource()]
        return assemble(target, sources, Settings())[0]

    def speed_up(self, workload: str, lookahead: int | None) -> float:
        engine, tokens, seconds = self.engine(), 0, 0.0
        for recording in (recording for recording in self.recordings if recording["workload"] == workload):
            self.stage.text = (*recording["prompt"], *recording["output"])
            # The stop falls where it did, but the planner is not told when it is coming.
            params = SamplingParams.resolve(recording["options"], {}, self.draft.vocab_size)
            eos = frozenset([self.tokenizer.eos_token_id])
            options = RequestOptions(params, VERIFIERS["coupled"], eos, lookahead, [], use_cache=False)
            request = Request(recording["prompt"], options, self.tokenizer, self.draft.vocab_size, 8192)
            engine.scheduler.waiting.append(request)
            while not request.done:
                engine.step()
            deltas = [delta for delta in request.outbox if hasattr(delta, "token_ids")]
            assert deltas[-1].result.token_ids == recording["output"]
            tokens += sum(len(delta.token_ids) for delta in deltas[1:])
            seconds += deltas[-1].result.stats.decode_seconds
        return tokens * self.target.milliseconds[0] / 1e3 / seconds


def record(data: Path, path: Path) -> None:
    recordings = []
    with LLM(TARGET) as llm:
        for name in NAMES:
            workload = load_workload(name, data, tuning=True)
            for seed, prompt in enumerate(workload.prompts):
                options = {**workload.options, "seed": seed}
                output = llm.generate(prompt, **options).token_ids
                recordings.append(
                    {"workload": name, "prompt": llm.tokenize(prompt), "output": output, "options": options}
                )
    path.write_text(json.dumps({"version": 1, "recordings": recordings}))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("recordings", type=Path)
    parser.add_argument("--record", type=Path, metavar="DATA", help="record first, from the data sets in this folder")
    parser.add_argument("--lookaheads", type=int, nargs="*", default=[2, 3, 4, 5, 6, 8, 12, 16])
    parser.add_argument("--target-ms", type=float, nargs=len(ROWS), default=TARGET_MS, help=f"for {ROWS} rows")
    parser.add_argument("--draft-ms", type=float, nargs=len(ROWS), default=DRAFT_MS, help="the same for the draft")
    options = parser.parse_args()
    if options.record:
        record(options.record, options.recordings)
    replayer = Replayer(options.recordings)
    replayer.target.milliseconds, replayer.draft.milliseconds = options.target_ms, options.draft_ms
    for name in NAMES:
        figures = [f"{k or 'auto'}: {replayer.speed_up(name, k):.2f}" for k in [None, *options.lookaheads]]
        print(f"{name:13}", *figures, sep="  ", flush=True)


if __name__ == "__main__":
    main()

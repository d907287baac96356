"""The GPU benchmark's parts, at the tiny size. Its `--tiny` flag runs the whole, which takes minutes."""

import pkgutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch

from benchmarks.gpu import ours, theirs
from benchmarks.gpu.__main__ import plan, thread_counts
from benchmarks.gpu.models import Models
from benchmarks.gpu.runner import Measurement, Runner
from benchmarks.gpu.sizes import REAL, TINY
from benchmarks.gpu.tables import cpu_table, gpu_tables
from benchmarks.gpu.timing import WrongTextError, reply_rate


@pytest.fixture(scope="module")
def native():
    return ours.Loaded(replace(TINY, reply=96, repeats=2), "native")


def test_the_shapes_have_the_published_numbers_of_parameters():
    """The published 1B ties its two tables."""
    models = Models(REAL)
    target, draft = (
        sum(np.prod(each.weights().shape(name)) for name in each.weights().names)
        for each in (models.target, models.draft)
    )
    assert (target, draft - 128_256 * 2048) == (8_030_261_248, 1_235_814_400)


def test_in_transformers_the_target_never_repeats_and_the_draft_agrees_on_exactly_three_tokens_in_four():
    models = Models(TINY)
    text = torch.tensor(models.text(0, TINY.vocabulary))
    target, draft = (theirs.network_of(m, "cpu")(text[None]).logits[0].argmax(1) for m in (models.target, models.draft))
    assert len(text.unique()) == len(text) and target.equal(text.roll(-1))
    assert (draft == target).sum() == 0.75 * len(text)


@pytest.mark.parametrize("draft", ["draft", "head"])
def test_the_engine_accepts_three_guesses_in_four(native, draft):
    assert ours.accepted_share(native, draft) == pytest.approx(0.75, abs=0.03)


@pytest.mark.parametrize("model", ["target", "draft", "head"])
def test_no_weights_are_zeros_or_alike(native, model):
    weights = getattr(native.models, model).weights()
    for name in set(weights.names) - {"d2t"}:
        values = weights.read(name)
        assert np.mean(values == 0) < 0.001 and values.std() > 0.01, name


def test_a_wrong_reply_has_no_speed(native):
    with pytest.raises(WrongTextError):
        reply_rate(native.models, lambda prompt, length, deliver: deliver([0] * length), 0)


def test_the_measurements_fill_every_cell(native, monkeypatch):
    """On the native backend, and without compiling."""
    monkeypatch.setattr(ours, "loaded", lambda _: native)
    figures = {"compiled": 1.0}
    for each in (each for group in plan(TINY).values() for each in group):
        if (function := pkgutil.resolve_name(each.function)) not in (theirs.compiled, ours.machine):
            figures |= function(*each.arguments)
    text = gpu_tables(figures, REAL) + cpu_table(figures, TINY, thread_counts())
    assert " - " not in text and " -," not in text


def test_a_target_is_judged_only_by_a_figure_of_the_real_size():
    def verdicts(size):
        figures = {"none": 170.0, "draft": 272.0, "1 rows": 0.005, "16 rows": 0.006, "prefill": 0.05}
        rows = gpu_tables(figures, size).split("\n\n")[1].splitlines()[2:]
        return [[cell.strip() for cell in row.split("|")[2:5:2]] for row in rows]

    assert verdicts(REAL) == [["170.0 tokens/s", "yes"], ["1.20x", "NO"], ["1.60x", "NO"], ["-", "-"], ["-", "-"]]
    assert {met for _, met in verdicts(TINY)} == {"-"}


def test_an_error_a_crash_and_a_hang_each_lose_only_their_own_figures():
    runner = Runner(limit=3, total=60)
    first, last = (Measurement(name, "builtins:dict", ({name: 1},)) for name in ("first", "last"))
    failing = [("error", "builtins:int", ("x",)), ("crash", "os:_exit", (1,)), ("hang", "time:sleep", (600,))]
    runner.take([first, *map(Measurement._make, failing), last])
    assert runner.figures == {"first": 1, "last": 1}
    assert [reason.split()[0] for reason in runner.failures.values()] == ["ValueError:", "its", "stopped"]


def test_nothing_starts_after_the_total_time():
    runner = Runner(limit=3, total=0)
    runner.take([Measurement("late", "builtins:dict")])
    assert runner.failures == {"late": "no time was left; raise --total"}


@pytest.mark.parametrize("target", ["test-gpu", "bench-gpu"])
def test_without_a_gpu_the_target_fails(target):
    """The other conftests are left out only because they are slow to import."""
    command = [
        "make",
        target,
        f"PYTHON={sys.executable}",
        "ARGS=" + "--noconftest -p tests.conftest" * (target == "test-gpu"),
    ]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert done.returncode and "PyTorch finds no GPU" in done.stderr and "Traceback" not in done.stderr

"""The pick kernel against the host's logits pipeline, with the same noise."""

from contextlib import nullcontext
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from foredraft.backends.triton import queue
from foredraft.backends.triton.device import Device
from foredraft.core import NO_TOKEN, PickRule, revealed
from foredraft.sampling import LogitsPipeline, Noise, SamplingParams, perturbed, pick

OPTIONS = [
    {"temperature": 0},
    {"temperature": 1.0},
    {"temperature": 0.3, "top_k": 1},
    {"temperature": 3.0, "top_k": 7},
    {"temperature": 1.5, "top_p": 0.6},
    {"temperature": 1.5, "top_p": 1e-9},
    {"temperature": 2.0, "min_p": 0.4},
    {"temperature": 4.0, "top_k": 40, "top_p": 0.7, "min_p": 0.05},
]


@pytest.fixture
def picked(monkeypatch):
    monkeypatch.setattr(queue, "_BLOCK", 256)  # so that a row takes several turns
    device = Device.named("auto")
    accelerator = queue.DeviceQueue(device)

    def picked(rows, rules, count=1, ids=None):
        placed = torch.tensor(np.array(rows, np.float32), device=device.place).unbind()
        stand_ins = accelerator.pick(placed, rules, count, None if ids is None else accelerator.place(ids))
        drawn = accelerator.wait()
        return [revealed(each, drawn) for each in stand_ins]

    return picked


def rows_of(width):
    """Smooth rows, rows that are full of ties, and rows with few possible tokens."""
    rng = np.random.default_rng(0)
    smooth = rng.normal(0, 2, (3, width))
    few = np.where(rng.random((2, width)) < 0.01, smooth[:2], -np.inf)
    return np.concatenate([smooth, smooth.round(), np.zeros((1, width)), few]).astype(np.float32)


@pytest.mark.parametrize("options", OPTIONS, ids=str)
def test_the_kernel_picks_what_the_host_does(picked, options):
    rows = rows_of(601)
    pipeline, noise = LogitsPipeline(SamplingParams(**options), [], frozenset(), rows.shape[1]), Noise(2**64 - 5).at(9)
    expected = [[pick(pipeline.distribution(row), noise, depth)] for depth, row in enumerate(rows)]
    assert picked(rows, [(pipeline.rule, noise.coupling_key(depth)) for depth in range(len(rows))]) == expected


def test_runners_up_come_in_order_and_under_their_own_ids(picked):
    ids, scores = np.arange(0, 600, 3), np.full(600, -np.inf, np.float32)
    scores[ids] = rows_of(len(ids))[0]
    pipeline, noise = LogitsPipeline(SamplingParams(temperature=1.0, top_k=3), [], frozenset(), 600), Noise(1).at(0)
    expected, _ = perturbed(pipeline.distribution(scores), noise, 0, 4)
    assert picked([scores[ids]], [(pipeline.rule, noise.coupling_key(0))], 4, ids) == [[*expected, NO_TOKEN]]


def test_the_pick_among_a_heads_own_tokens_is_compiled_as_they_are_placed(monkeypatch):
    accelerator, compiled = queue.DeviceQueue(device := Device.named("auto")), []
    monkeypatch.setattr(device, "is_gpu", True)
    monkeypatch.setattr(device, "working", nullcontext)
    monkeypatch.setattr(accelerator, "warm_up", lambda width, ids: compiled.append((width, ids.tolist())))
    accelerator.place(np.array([4, 9]))
    assert compiled == [(2, [4, 9])]


@pytest.mark.parametrize("temperature", [0.0, 1.0])
def test_a_row_that_is_not_sound_gives_no_token(picked, temperature):
    rows = [[0, np.nan, 1], [0, np.inf, 1], [-np.inf] * 3, [-3e38, 3e38, 0]]
    assert picked(rows, [(PickRule(temperature, top_k=2, top_p=0.9), 7)] * 4) == [[NO_TOKEN]] * 3 + [[1]]


def test_times_on_a_gpu_are_read_only_once_their_work_is_known_to_be_done(monkeypatch):
    device, reported, clock = Device.named("auto"), [], iter([0, 5, 5, 7])
    accelerator = queue.DeviceQueue(device)

    def mark():
        milliseconds = next(clock)
        return SimpleNamespace(at=milliseconds, elapsed_time=lambda later: later.at - milliseconds)

    monkeypatch.setattr(device, "is_gpu", True)
    monkeypatch.setattr(accelerator, "_mark", mark)
    for expected in [], [0.005]:
        with accelerator.timed(reported.append):
            pass
        accelerator.wait()
        assert reported == expected
    accelerator.wait()
    assert reported == [0.005, 0.002]

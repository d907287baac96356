"""A recorded pass holds nothing of the batch that it was recorded on, and reads nothing that an earlier pass left."""

import gc
from contextlib import nullcontext
from types import SimpleNamespace

import pytest
import torch

from foredraft.backends.triton import device, executor, inputs
from foredraft.backends.triton.device import Device
from foredraft.core import ROOT, Feed
from tests.native.models import assert_same_bits
from tests.triton_backend.graphs import assert_near, both_executors, graph_of, joined, story, text_of
from tests.triton_backend.test_invariance import everything
from tests.triton_backend.test_ops import WIDTH, attention


@pytest.fixture
def counted(monkeypatch):
    """How many recordings are made, and how many replays."""
    counts, record = {"recordings": 0, "replays": 0}, Device.record

    def counting(device, launches):
        replay = record(device, launches)
        counts["recordings"] += 1
        return lambda: (counts.update(replays=counts["replays"] + 1), replay())

    monkeypatch.setattr(Device, "record", counting)
    return counts


def spoil_buffers_before_each_pass(model):
    run = model.executor.run

    def spoiling(batch):
        for buffer in model.executor.resources.workspace.buffers.values():
            buffer.fill_(torch.nan if buffer.is_floating_point() else 1 << 30)
        return run(batch)

    model.executor.run = spoiling


def test_a_recording_made_on_no_rows_serves_every_batch_of_its_bucket(counted, monkeypatch):
    ours, reference = both_executors(graph_of(everything, WIDTH))
    ours.executor.warm_up("model", most_rows=16)
    monkeypatch.setattr(executor, "Compiler", None)
    spoil_buffers_before_each_pass(ours)
    assert_near(story(ours, 5), story(reference, 5))
    assert counted == {"recordings": 1, "replays": 3}


def test_nothing_is_collected_and_nobody_else_records_during_a_capture(monkeypatch):
    """CUDA abandons a capture if its thread frees a graph, or if any thread waits for the device."""
    gpu, seen = Device.named("auto"), []
    gpu.is_gpu = True
    monkeypatch.setattr(torch.cuda, "CUDAGraph", lambda: SimpleNamespace(replay=None))
    monkeypatch.setattr(torch.cuda, "Stream", lambda place: None)
    monkeypatch.setattr(torch.cuda, "graph", lambda *arguments, **keywords: nullcontext())

    def look():
        seen.append((gc.isenabled(), device._CAPTURING.locked()))

    gpu.record([look])
    look()
    assert seen == [(False, True), (True, False)]


def test_a_callers_inference_mode_may_end_between_passes():
    with torch.inference_mode():
        ours, reference = both_executors(graph_of(lambda net, x: x, WIDTH))
        cache = ours.new_cache()
        ours.forward([Feed(cache, [5], [6, 7], [ROOT, ROOT])])
    cache.commit([1])
    expected = reference.forward([Feed(reference.new_cache(), [5, 7, 8], want=[2])])
    assert_near(joined(ours.forward([Feed(cache, [8], want=[0])])), joined(expected))


def test_logits_outlive_the_next_pass():
    model = both_executors(graph_of(lambda net, x: x, WIDTH))[0]
    (first,) = model.forward([Feed(model.new_cache(), [5], want=[0])])
    kept = joined([first.clone()])
    model.forward([Feed(model.new_cache(), [6], want=[0])])
    assert_same_bits(joined([first]), kept)


def test_inputs_that_outgrow_their_buffer_are_recorded_again(counted, monkeypatch):
    monkeypatch.setattr(inputs, "_FIRST_SIZE", 64)
    found = []
    for model in both_executors(graph_of(attention, WIDTH)):
        cache, tree = model.new_cache(), [ROOT, ROOT, *range(10)]
        logits = model.forward([Feed(cache, [5], want=[0])])
        logits += model.forward([Feed(cache, [6], text_of(12), tree, range(13))])
        found.append(joined(logits + model.forward([Feed(cache, (), [7], [3], [0])])))
    assert_near(*found)
    assert counted == {"recordings": 2, "replays": 1}


def test_a_larger_bucket_leaves_the_smaller_ones_recording_sound(counted):
    ours, reference = both_executors(graph_of(attention, WIDTH))
    lengths = 3, 40, 4
    found = (
        joined(m.forward([Feed(m.new_cache(), text_of(n), want=[n - 1])])[0] for n in lengths)
        for m in (ours, reference)
    )
    assert_near(*found)
    assert counted == {"recordings": 2, "replays": 1}

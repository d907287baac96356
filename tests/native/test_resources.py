"""Memory, threads and processes."""

import gc
import multiprocessing
import os
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from foredraft.backends.cpu import CpuBackend
from foredraft.backends.cpu._kernels import PAGE_SLOTS
from foredraft.checkpoint import open_checkpoint
from foredraft.core import Feed
from tests.native.models import assert_same_bits, load, random_tokens, score
from tests.support.checkpoints import write_checkpoint

TEXT = random_tokens(100)

needs_proc = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
forks_with_threads = pytest.mark.filterwarnings("ignore:.*use of fork:DeprecationWarning")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("model"))


def resident_bytes():
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")


def thread_ids():
    return {task.name for task in Path("/proc/self/task").iterdir()}


def eventually(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def test_a_cache_takes_two_bytes_a_value_in_whole_pages(folder):
    model = load(folder)
    page = model.cache_bytes(1)
    assert [model.cache_bytes(rows) for rows in (0, PAGE_SLOTS, PAGE_SLOTS + 1)] == [0, page, 2 * page]
    layers, kv_heads, padded_head, scale = 2, 2, 32, 4
    assert page == PAGE_SLOTS * layers * kv_heads * 2 * (2 * padded_head + scale)


@needs_proc
def test_cache_memory_grows_with_use_is_shared_by_forks_and_is_returned(tmp_path):
    sizes = {"hidden_size": 8, "num_key_value_heads": 4, "head_dim": 512, "num_hidden_layers": 8}
    model = load(write_checkpoint(tmp_path, max_position_embeddings=2**20, **sizes))
    score(model, TEXT[:PAGE_SLOTS])  # allocates the working buffers
    start, cache = resident_bytes(), model.new_cache()

    def assert_resident(rows):
        assert resident_bytes() - start == pytest.approx(model.cache_bytes(rows), abs=model.cache_bytes(3 * PAGE_SLOTS))

    for _ in range(12):
        model.forward([Feed(cache, known=TEXT[:PAGE_SLOTS])])
        assert_resident(cache.length)
    forks = [cache.fork(6 * PAGE_SLOTS) for _ in range(5)]
    assert_resident(12 * PAGE_SLOTS)
    cache.close()
    assert_resident(6 * PAGE_SLOTS)
    for fork in forks:
        fork.close()
    assert_resident(0)


@needs_proc
def test_weights_go_back_to_the_system_with_their_model(tmp_path):
    write_checkpoint(tmp_path, dtype="bf16", hidden_size=512, intermediate_size=4096)
    backend = CpuBackend(1)  # outlives the models
    backend.load(open_checkpoint(tmp_path))  # grows the heap
    gc.collect()  # or earlier tests' memory might be freed in between
    for _ in range(3):
        start, model = resident_bytes(), backend.load(open_checkpoint(tmp_path))
        size = model.weight_bytes
        assert resident_bytes() - start == pytest.approx(size, rel=0.3)
        del model
        assert resident_bytes() - start < 0.2 * size


def test_a_model_outlives_those_that_shared_its_memory(folder):
    backend = CpuBackend(1)
    first, second = (backend.load(open_checkpoint(folder)) for _ in range(2))
    expected = score(first, TEXT)
    del first
    third = backend.load(open_checkpoint(folder), "int4")
    assert_same_bits(score(second, TEXT), expected)
    del second
    assert_same_bits(score(third, TEXT), score(load(folder, "int4"), TEXT))


@needs_proc
def test_idle_workers_sleep_and_end_with_their_model(folder):
    before = thread_ids()
    model = load(folder, threads=3)
    workers = thread_ids() - before
    assert len(workers) == 2
    score(model, TEXT)

    def states():
        """Each worker's state, and how often it has left the processor."""
        lines = (line for id_ in workers for line in Path(f"/proc/self/task/{id_}/status").read_text().splitlines())
        return [line for line in lines if line.startswith("State") or "ctxt_switches" in line]

    def asleep_throughout():
        first = states()
        time.sleep(0.2)
        return states() == first and sum("sleeping" in line for line in first) == len(workers)

    eventually(asleep_throughout)
    del model
    eventually(lambda: not workers & thread_ids())


def test_python_threads_share_a_backend(folder):
    backend = CpuBackend(2)
    models = [backend.load(open_checkpoint(folder), weights) for weights in ("original", "int8")]
    jobs = [(model, TEXT[:length]) for length in range(1, 100, 3) for model in models]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda job: score(*job), jobs))
    for job, logits in zip(jobs, results, strict=True):
        assert_same_bits(logits, score(*job))


def exit_code_in_a_fork(work):
    """None if the child hangs."""
    child = multiprocessing.get_context("fork").Process(target=work)
    child.start()
    child.join(5)
    code = child.exitcode
    child.kill()
    child.join()
    return code


@forks_with_threads
@pytest.mark.parametrize("pause", [0, 0.05], ids=["workers spinning", "workers asleep"])
def test_a_forked_child_can_use_and_free_the_model(folder, pause):
    models = [load(folder, threads=3)]
    expected = score(models[0], TEXT)
    time.sleep(pause)
    assert exit_code_in_a_fork(lambda: assert_same_bits(score(models.pop(), TEXT), expected)) == 0
    assert_same_bits(score(models[0], TEXT), expected)

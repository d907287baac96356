"""Bad arguments to the extension raise, where unchecked ones would read or write out of bounds."""

import dataclasses
from types import SimpleNamespace

import numpy as np
import pytest

from foredraft.backends import executor
from foredraft.backends.cpu._kernels import (
    PAGE_SLOTS,
    Activation,
    Columns,
    Format,
    KvPages,
    Matrix,
    Program,
    Runtime,
    Sight,
)
from foredraft.core import ROOT, Feed
from tests.native.models import assert_same_bits, batch_of, extend, load, score
from tests.support.checkpoints import write_checkpoint

HUGE = 2**63 - 1
OUTSIDE = [-1, HUGE, -HUGE - 1]
"""No size or index may take these values."""
WIDTH, VOCAB = 8, 5
ROW, HALF = Columns(0, 0, WIDTH), Columns(0, 0, WIDTH // 2)
BAD_COLUMNS = [
    Columns(1, 0, WIDTH),
    Columns(0, 1, WIDTH),
    Columns(0, 0, 0),
    Columns(0, 0, WIDTH + 1),
    *(Columns(*columns) for bad in OUTSIDE for columns in [(bad, 0, WIDTH), (0, bad, WIDTH), (0, 0, bad)]),
]


@pytest.fixture
def parts():
    runtime = Runtime("portable", 2)
    memory = KvPages(runtime)
    for window in HUGE, 2:
        memory.add_state(memory.add_group(window), 1, WIDTH)
    for page, group in enumerate([0, 0, 1]):
        memory.open(page, group)
    program = Program(runtime, memory)
    program.add_buffer(WIDTH)
    table = Matrix(runtime, Format.f32, VOCAB, WIDTH)
    return SimpleNamespace(runtime=runtime, memory=memory, program=program, table=table)


def assert_checked(function, *arguments):
    """Each argument is a valid value followed by invalid ones. Any one of those, or None, must make the call raise."""
    valid = [options[0] for options in arguments]
    for index, (_, *invalid) in enumerate(arguments):
        for value in invalid:
            with pytest.raises(ValueError):
                function(*valid[:index], value, *valid[index + 1 :])
        with pytest.raises(TypeError):
            function(*valid[:index], None, *valid[index + 1 :])
    function(*valid)


def kernel_calls(runtime):
    def matrices(outputs):
        stranger = Matrix(Runtime("portable", 1), Format.f32, outputs, WIDTH)
        return [Matrix(runtime, Format.f32, outputs, WIDTH), Matrix(runtime, Format.f32, outputs, WIDTH + 1), stranger]

    columns, state, ones = [ROW, HALF, *BAD_COLUMNS], [0, 2, *OUTSIDE], [1.0] * WIDTH
    return {
        "add_buffer": [[1, 0, 2**24 + 1, *OUTSIDE]],
        "embed": [matrices(VOCAB), [False], columns],
        "normalize": [
            columns,
            columns,
            [4, 0, 3, *OUTSIDE],
            [ones, [], ones[:3], ones * 2],
            [[], ones[:4], ones * 2],
            [True],
            [1e-5],
        ],
        "linear": [columns, columns, [*matrices(WIDTH), matrices(VOCAB)[0]], [ones, ones[1:], ones * 2]],
        "rotate": [columns, columns, [WIDTH, 0, 2, 6, *OUTSIDE], [ones[:3], [], ones[:5]], [1.0]],
        "store_kv": [columns, columns, state],
        "attend": [columns, columns, state, [1.0], [[0.0], ones]],
        "activate": [columns, columns, [Activation.relu]],
        "scale": [columns, columns, [ones, []], [1, 0, -1]],
        "keep_wanted": [[[0], [0, 1], *([bad] for bad in OUTSIDE)]],
        "set_head": [columns, matrices(VOCAB), [0.0]],
    }


KERNELS = list(kernel_calls(Runtime("portable", 1)))


def test_constructors(parts):
    assert_checked(Runtime, ["portable", "", "sse9"], [1, 0, 1025, *OUTSIDE])
    size = [1, 0, 2**24 + 1, *OUTSIDE]
    assert_checked(Matrix, [parts.runtime], [Format.q4_k], size, size)
    assert_checked(KvPages, [parts.runtime])
    assert_checked(Program, [parts.runtime], [parts.memory, KvPages(Runtime("portable", 1))])
    assert_checked(Columns, [0], [0], [1])


def test_a_matrix_larger_than_the_address_space(parts):
    with pytest.raises(MemoryError):
        Matrix(parts.runtime, Format.f32, 2**24, 2**24)


def test_numbers_that_name_no_enum_member(parts):
    with pytest.raises(TypeError):
        Matrix(parts.runtime, 99, 1, 1)
    with pytest.raises(TypeError):
        parts.program.activate(ROW, ROW, 99)


@pytest.mark.parametrize("stored", [Format.f32, Format.q8_0, Format.q4_k, Format.fixed16])
def test_fill(parts, stored):
    shapes = [(2, WIDTH), (0, WIDTH), (VOCAB + 1, WIDTH), (2, WIDTH - 1), (2, WIDTH + 1), (2, 0)]
    rows = [*(np.ones(shape, np.float32) for shape in shapes), np.ones((2, WIDTH), np.uint16), np.ones((2, WIDTH))]
    formats = [Format.f32, Format.bf16, Format.q8_0, Format.q4_k, Format.fixed16]
    assert_checked(Matrix(parts.runtime, stored, VOCAB, WIDTH).fill, [0, VOCAB - 1, *OUTSIDE], formats, rows)


def test_blocks_fill_only_their_own_format_in_whole_rows(parts):
    rows = [np.zeros(shape, np.uint8) for shape in [(2, 144), (2, 143), (2, 288), (VOCAB + 1, 144)]]
    formats = [Format.q4_k, Format.q4_0, Format.iq4_xs]
    assert_checked(Matrix(parts.runtime, Format.q4_k, VOCAB, 256).fill, [0], formats, rows)
    with pytest.raises(ValueError, match="importance"):
        Matrix(parts.runtime, Format.q4_k, VOCAB, 256).fill(0, Format.q4_k, rows[0], np.ones(257, np.float32))
    with pytest.raises(ValueError, match="wide"):
        Matrix(parts.runtime, Format.q4_k, VOCAB, 288).fill(0, Format.q4_k, rows[0])
    with pytest.raises(ValueError, match="format"):
        Matrix(parts.runtime, Format.q2_k, VOCAB, 256).fill(0, Format.f32, np.ones((1, 256), np.float32))
    with pytest.raises(ValueError, match="codebook"):
        Matrix(parts.runtime, Format.coded, VOCAB, 256, 1, range(17))


def test_a_float_matrix_takes_only_its_own_format(parts):
    with pytest.raises(ValueError, match="format"):
        Matrix(parts.runtime, Format.bf16, 1, WIDTH).fill(0, Format.f32, np.ones((1, WIDTH), np.float32))


def test_laying_out_pages(parts):
    assert PAGE_SLOTS == executor.PAGE_SLOTS
    memory, count = KvPages(parts.runtime), [1, 0, 4097, *OUTSIDE]
    assert_checked(memory.add_group, [0, -1])
    assert_checked(memory.add_state, [0, 1, *OUTSIDE], count, count)
    assert_checked(memory.page_bytes, [0, 1, *OUTSIDE])
    assert_checked(memory.open, [0, 2**24, *OUTSIDE], [0, 1, *OUTSIDE])
    for late in lambda: memory.add_group(0), lambda: memory.add_state(0, 1, 1):  # open pages would be too small
        with pytest.raises(ValueError):
            late()


def test_copying_and_dropping_pages(parts):
    elsewhere = [2, 3, *OUTSIDE]  # another group's page, and none
    assert_checked(parts.memory.copy_page, [0, *elsewhere], [1, *elsewhere])
    slots = [[], [0, 1], [2 * PAGE_SLOTS], [3 * PAGE_SLOTS], *([bad] for bad in OUTSIDE)]
    assert_checked(parts.memory.copy_slots, [[1], *slots], [[PAGE_SLOTS], [1], *slots])
    assert_checked(parts.memory.drop, [1, 3, *OUTSIDE])
    with pytest.raises(ValueError, match="no such page"):
        parts.memory.copy_page(0, 1)


@pytest.mark.parametrize("columns", [HALF, *BAD_COLUMNS])
def test_a_gate_and_an_addend(parts, columns):
    with pytest.raises(ValueError):
        parts.program.activate(ROW, ROW, Activation.relu, columns)
    with pytest.raises(ValueError):
        parts.program.scale(ROW, ROW, [1.0], 1, columns)


@pytest.mark.parametrize("kernel", KERNELS)
def test_kernel_calls(parts, kernel):
    assert_checked(getattr(parts.program, kernel), *kernel_calls(parts.runtime)[kernel])


@pytest.mark.parametrize("kernel", KERNELS)
def test_nothing_follows_the_head(parts, kernel):
    parts.program.set_head(ROW, parts.table, 0)
    with pytest.raises(ValueError):
        getattr(parts.program, kernel)(*(options[0] for options in kernel_calls(parts.runtime)[kernel]))


def test_a_coarse_head(parts):
    with pytest.raises(ValueError, match="head"):
        parts.program.set_coarse_head(parts.table)
    parts.program.set_head(ROW, parts.table, 0)
    shapes = [(VOCAB, WIDTH), (VOCAB - 1, WIDTH), (VOCAB + 1, WIDTH), (VOCAB, WIDTH - 1), (VOCAB, WIDTH + 1)]
    stranger = Matrix(Runtime("portable", 1), Format.q4_k, VOCAB, WIDTH)
    assert_checked(parts.program.set_coarse_head, [*(Matrix(parts.runtime, Format.q4_k, *s) for s in shapes), stranger])


def test_a_program_without_a_head(parts):
    with pytest.raises(ValueError, match="no head"):
        parts.program.run(batch_of([], [], 0, page_tables=[[], []]), np.empty((0, VOCAB), np.float32))


@pytest.fixture
def program(parts):
    program = parts.program
    program.embed(parts.table, False, ROW)
    program.embed(parts.table, True, ROW)
    for state in 0, 1:
        program.store_kv(ROW, ROW, state)
        program.attend(ROW, ROW, state, 1.0)
    program.set_head(ROW, parts.table, 0)
    return program


BATCH = {
    "tokens": [[0, 1, 2], [], [0] * 5, *([0, 1, bad] for bad in [VOCAB, 2**32, *OUTSIDE])],
    "want": [[0, 2], [0], [0, 1, 2], [1, 1], [2, 0], [0, 3], [-1, 0], [0, HUGE]],
    "row_starts": [[0, 3], [], [0], [1, 3], [0, 2], [0, 4], [0, 3, 3], *([0, bad] for bad in OUTSIDE)],
    # The position table has VOCAB rows.
    "lengths": [[2], [], [2, 2], *([bad] for bad in [0, VOCAB - 1, PAGE_SLOTS - 1, *OUTSIDE])],
    "parents": [[ROOT, 0], [], [0, 0], [ROOT, 1], [ROOT, -2], [ROOT, HUGE], [ROOT] * PAGE_SLOTS],
    "parent_starts": [[0, 2], [0, 1], [0, 3], [-1, 2], [0, HUGE]],
    "page_tables": [[[0], [2]], [[0]], [[2], [0]], [[0], [2], [2]], *([[0], [bad]] for bad in [3, *OUTSIDE])],
    "shortlist": [[0], [0, 0], [1, 0], *([bad] for bad in [VOCAB, *OUTSIDE])],
    "page_starts": [[0, 1], [0, 0], [0, 2], [1, 1], [0, HUGE]],
}


def batch(**changes):
    return batch_of(length=0, **{name: options[0] for name, options in BATCH.items()} | changes)


@pytest.mark.parametrize("name", BATCH)
def test_each_array_of_a_batch(program, name):
    logits = np.empty((2, VOCAB), np.float32)
    program.run(batch(), logits)
    for invalid in BATCH[name][1:]:
        with pytest.raises(ValueError):
            program.run(batch(**{name: invalid}), logits)
    for other in None, [0], np.zeros(2, np.int32), np.zeros(4, np.int64)[::2]:
        with pytest.raises(TypeError):
            program.run(dataclasses.replace(batch(), **{name: other}), logits)


@pytest.mark.parametrize("sight", list(Sight))
def test_every_sight_stays_inside_its_pages(parts, sight):
    program, logits = parts.program, np.empty((2, VOCAB), np.float32)
    program.embed(parts.table, False, ROW)
    for state in 0, 1:
        program.store_kv(ROW, ROW, state)
        assert_checked(lambda start: program.attend(ROW, ROW, state, 1.0, [], sight, start), [1, 2, *OUTSIDE])  # noqa: B023
    program.set_head(ROW, parts.table, 0)
    program.run(batch(), logits)
    assert np.isfinite(logits).all()


def test_too_many_rows(program):
    with pytest.raises(ValueError, match="too many rows"):
        program.run(batch(tokens=[0] * (2**16 + 1)), np.empty((0, VOCAB), np.float32))


def test_logits_must_be_writable_in_place(program):
    one_row = batch(want=[0])
    assert_checked(lambda out: program.run(one_row, out), [np.empty((rows, VOCAB), np.float32) for rows in (1, 0, 2)])
    read_only = np.frombuffer(bytes(4 * VOCAB), np.float32).reshape(1, VOCAB)
    for logits in (read_only, np.empty((1, VOCAB), np.float16), np.empty((1, 2 * VOCAB), np.float32)[:, ::2]):
        with pytest.raises(TypeError):
            program.run(one_row, logits)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("model"))


@pytest.mark.parametrize(
    "fields",
    [
        {"known": [7]},
        {"tokens": [7, 8], "parents": [0]},
        {"tokens": [300], "parents": [0]},
        {"tokens": [7], "parents": [1]},
        {"tokens": [7], "parents": [0], "want": [1]},
    ],
)
def test_a_refused_pass_changes_no_cache(folder, fields):
    model = load(folder)
    cache, mate = model.new_cache(), model.new_cache()
    model.forward([Feed(cache, known=[4], tokens=[5], parents=[ROOT])])
    with pytest.raises(ValueError):
        model.forward([Feed(mate, known=[9]), Feed(cache, **fields)])
    assert (cache.length, mate.length) == (1, 0)
    (logits,) = model.forward([Feed(cache, tokens=[6], parents=[0], want=[0])])
    assert_same_bits(logits, score(model, [4, 5, 6])[2:])


def test_bad_paths_and_fork_lengths(folder):
    model = load(folder)
    cache = model.new_cache()
    model.forward([Feed(cache, known=[4], tokens=[5, 6, 7], parents=[ROOT, ROOT, 1])])
    assert_checked(cache.fork, [1, 2, -1])
    for path in ([2], [0, 1], [0, 2], [1, 1], [3], [-1]):
        with pytest.raises(ValueError, match="path"):
            cache.commit(path)
    cache.commit([1, 2])
    assert_same_bits(extend(model, cache, [8]), score(model, [4, 6, 7, 8])[3:])


def test_a_cache_of_another_model(folder):
    with pytest.raises(ValueError, match="another model"):
        extend(load(folder), load(folder).new_cache(), [4])

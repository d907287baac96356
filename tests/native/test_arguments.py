"""Bad arguments to the extension raise, where unchecked ones would read or write out of bounds."""

from types import SimpleNamespace

import numpy as np
import pytest

from foredraft.backends.cpu._kernels import (
    PAGE_SLOTS,
    Activation,
    Columns,
    Format,
    Matrix,
    Program,
    Runtime,
    Segment,
)
from foredraft.core import ROOT, Feed
from tests.native.models import assert_same_bits, extend, load, score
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
    program = Program(runtime, 1, 1, WIDTH)
    program.add_buffer(WIDTH)
    table = Matrix(runtime, Format.f32, VOCAB, WIDTH)
    return SimpleNamespace(runtime=runtime, program=program, table=table)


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


def foreign_pages(runtime):
    shapes = [(2, 1, WIDTH), (1, 2, WIDTH), (1, 1, WIDTH + 1)]
    programs = [Program(Runtime("portable", 1), 1, 1, WIDTH), *(Program(runtime, *shape) for shape in shapes)]
    return [program.new_page() for program in programs]


def kernel_calls(runtime):
    def matrices(outputs):
        stranger = Matrix(Runtime("portable", 1), Format.f32, outputs, WIDTH)
        return [Matrix(runtime, Format.f32, outputs, WIDTH), Matrix(runtime, Format.f32, outputs, WIDTH + 1), stranger]

    columns, layer, ones = [ROW, HALF, *BAD_COLUMNS], [0, 1, *OUTSIDE], [1.0] * WIDTH
    return {
        "add_buffer": [[1, 0, 2**24 + 1, *OUTSIDE]],
        "embed_tokens": [matrices(VOCAB), columns],
        "add_position_embedding": [matrices(VOCAB), columns],
        "normalize": [columns, columns, [ones, [], ones[:3], ones * 2], [[], ones[:4], ones * 2], [True], [1e-5]],
        "linear": [columns, columns, [*matrices(WIDTH), matrices(VOCAB)[0]], [ones, ones[1:], ones * 2], [False]],
        "rotate": [[ROW, *BAD_COLUMNS], [ones[:4], [], ones[:3], ones]],
        "store_kv": [columns, columns, layer],
        "attend": [columns, columns, layer, [0, -1], [1.0]],
        "activate": [columns, columns, [Activation.relu], [False, True]],
        "keep_wanted": [[[0], [0, 1], *([bad] for bad in OUTSIDE)]],
        "set_head": [columns, matrices(VOCAB)],
    }


KERNELS = list(kernel_calls(Runtime("portable", 1)))


def test_constructors(parts):
    assert_checked(Runtime, ["portable", "", "sse9"], [1, 0, 1025, *OUTSIDE])
    size, count = [1, 0, 2**24 + 1, *OUTSIDE], [1, 0, 4097, *OUTSIDE]
    assert_checked(Matrix, [parts.runtime], [Format.int4], size, size)
    assert_checked(Program, [parts.runtime], count, count, count)
    assert_checked(Columns, [0], [0], [1])
    assert_checked(Segment, [[]], [[]], [0], [[]], [[]])


def test_a_matrix_larger_than_the_address_space(parts):
    with pytest.raises(MemoryError):
        Matrix(parts.runtime, Format.f32, 2**24, 2**24)


def test_numbers_that_name_no_enum_member(parts):
    with pytest.raises(TypeError):
        Matrix(parts.runtime, 99, 1, 1)
    with pytest.raises(TypeError):
        parts.program.activate(ROW, ROW, 99, False)


@pytest.mark.parametrize("stored", [Format.f32, Format.int8, Format.int4, Format.fixed16])
def test_fill(parts, stored):
    shapes = [(2, WIDTH), (0, WIDTH), (VOCAB + 1, WIDTH), (2, WIDTH - 1), (2, WIDTH + 1), (2, 0)]
    rows = [*(np.ones(shape, np.float32) for shape in shapes), np.ones((2, WIDTH), np.uint16), np.ones((2, WIDTH))]
    formats = [Format.f32, Format.bf16, Format.int8, Format.int4, Format.fixed16]
    assert_checked(Matrix(parts.runtime, stored, VOCAB, WIDTH).fill, [0, VOCAB - 1, *OUTSIDE], formats, rows)


def test_a_float_matrix_takes_only_its_own_format(parts):
    with pytest.raises(ValueError, match="format"):
        Matrix(parts.runtime, Format.bf16, 1, WIDTH).fill(0, Format.f32, np.ones((1, WIDTH), np.float32))


def test_copy_slot(parts):
    slot, page = [0, PAGE_SLOTS, *OUTSIDE], parts.program.new_page()
    assert_checked(page.copy_slot, slot, [page.clone(), *foreign_pages(parts.runtime)], slot)


@pytest.mark.parametrize("kernel", KERNELS)
def test_kernel_calls(parts, kernel):
    assert_checked(getattr(parts.program, kernel), *kernel_calls(parts.runtime)[kernel])


@pytest.mark.parametrize("kernel", KERNELS)
def test_nothing_follows_the_head(parts, kernel):
    parts.program.set_head(ROW, parts.table)
    with pytest.raises(ValueError):
        getattr(parts.program, kernel)(*(options[0] for options in kernel_calls(parts.runtime)[kernel]))


def test_a_coarse_head(parts):
    with pytest.raises(ValueError, match="head"):
        parts.program.set_coarse_head(parts.table)
    parts.program.set_head(ROW, parts.table)
    shapes = [(VOCAB, WIDTH), (VOCAB - 1, WIDTH), (VOCAB + 1, WIDTH), (VOCAB, WIDTH - 1), (VOCAB, WIDTH + 1)]
    stranger = Matrix(Runtime("portable", 1), Format.int4, VOCAB, WIDTH)
    assert_checked(parts.program.set_coarse_head, [*(Matrix(parts.runtime, Format.int4, *s) for s in shapes), stranger])


def test_a_program_without_a_head(parts):
    with pytest.raises(ValueError, match="no head"):
        parts.program.run([], np.empty((0, VOCAB), np.float32))


@pytest.fixture
def program(parts):
    program = parts.program
    program.embed_tokens(parts.table, ROW)
    program.add_position_embedding(parts.table, ROW)
    program.store_kv(ROW, ROW, 0)
    program.attend(ROW, ROW, 0, HUGE, 1.0)
    program.set_head(ROW, parts.table)
    return program


def test_segments(parts, program):
    page = program.new_page()
    assert_checked(
        lambda *fields: program.run([Segment(*fields)], np.empty((2, VOCAB), np.float32)),
        [[page], [], *([page, foreign] for foreign in foreign_pages(parts.runtime))],
        [[0, 1, 2], [], [0] * 5, *([0, 1, bad] for bad in [VOCAB, 2**32, *OUTSIDE])],
        [2, 0, VOCAB - 1, PAGE_SLOTS - 1, *OUTSIDE],  # the position table has VOCAB rows
        [[ROOT, 0], [], [0, 0], [ROOT, 1], [ROOT, -2], [ROOT, HUGE], [ROOT] * PAGE_SLOTS],
        [[0, 2], [0], [0, 1, 2], [1, 1], [2, 0], [0, 3], [-1, 0], [0, HUGE]],
    )


def test_none_in_place_of_a_page_or_a_segment(program):
    logits = np.empty((0, VOCAB), np.float32)
    with pytest.raises((TypeError, ValueError)):
        program.run([Segment([None], [0], 1, [], [])], logits)
    with pytest.raises(TypeError):
        program.run([None], logits)


def test_too_many_rows(program):
    segment = Segment([program.new_page()], [0] * 4, 4, [], [])
    with pytest.raises(ValueError, match="too many rows"):
        program.run([segment] * (2**14 + 1), np.empty((0, VOCAB), np.float32))


def test_logits_must_be_writable_in_place(program):
    segments = [Segment([program.new_page()], [0], 1, [], [0])]
    assert_checked(program.run, [segments], [np.empty((rows, VOCAB), np.float32) for rows in (1, 0, 2)])
    read_only = np.frombuffer(bytes(4 * VOCAB), np.float32).reshape(1, VOCAB)
    for logits in (read_only, np.empty((1, VOCAB), np.float16), np.empty((1, 2 * VOCAB), np.float32)[:, ::2]):
        with pytest.raises(TypeError):
            program.run(segments, logits)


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

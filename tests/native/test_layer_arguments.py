"""Bad arguments for experts and recurrent layers raise, where unchecked ones would read or write out of bounds."""

import numpy as np
import pytest

from foredraft.backends.cpu import _kernels as kernels
from foredraft.backends.cpu._kernels import (
    Activation,
    Columns,
    Format,
    KvPages,
    Matrix,
    Program,
    RecurrentPlace,
    Runtime,
)
from foredraft.backends.executor import EARLIER_ROW, NO_PAGE, scratch_level
from tests.native.models import batch_of
from tests.native.test_arguments import BAD_COLUMNS, HALF, OUTSIDE, ROW, VOCAB, WIDTH, assert_checked

COLUMNS, ONES, PAIR = [ROW, HALF, *BAD_COLUMNS], [1.0] * WIDTH, Columns(0, 0, 2)
RUNTIME = Runtime("portable", 2)
CONVOLUTION = kernels.Convolution(WIDTH, ONES * 3, [], Activation.silu)
RECURRENCE = kernels.Recurrence(kernels.RecurrenceShape(1, WIDTH, 2, WIDTH // 2, False), [0, 0], [0, 0], [])
STATE, RECORD = 1, 2


@pytest.fixture
def layers():
    memory = KvPages(RUNTIME)
    memory.add_group(0)
    places = [memory.add_recurrent(layer.state_bytes, layer.row_bytes) for layer in (CONVOLUTION, RECURRENCE)]
    for page in range(3):
        memory.open(page, page)
    program = Program(RUNTIME, memory)
    program.add_buffer(WIDTH)
    return memory, program, [RecurrentPlace(*place) for place in places]


def test_constructors():
    assert_checked(
        kernels.Convolution, [WIDTH, 0, 5, *OUTSIDE], [ONES * 3, [], ONES * 65], [[], [1]], [Activation.silu]
    )
    sizes = [(2, 4, 4, 4), (3, 4, 4, 4), (2, 0, 4, 4), (2, 4, 4, 4097), *((bad, 4, 4, 4) for bad in [0, *OUTSIDE])]
    shapes, each = [kernels.RecurrenceShape(*size, False) for size in sizes], [[1] * 4, [1] * 3, [1] * 5]
    assert_checked(kernels.Recurrence, shapes, each, each, each)
    assert_checked(KvPages(RUNTIME).add_recurrent, [4, *OUTSIDE], [4, *OUTSIDE])


def test_experts(layers):
    def projections(inputs):
        shapes = [(96, inputs), (95, inputs), (128, inputs), (96, WIDTH + 1 if inputs == WIDTH else 33)]
        matrices = [
            *(Matrix(RUNTIME, Format.f32, *s) for s in shapes),
            Matrix(Runtime("portable", 1), Format.f32, 96, inputs),
        ]
        return [*(kernels.Projection(matrix, []) for matrix in matrices), kernels.Projection(matrices[0], [0] * 95)]

    counts = [
        (3, 2, [], 3),
        (3, 0, [], 3),
        (3, 4, [], 3),
        (3, 2, [0], 3),
        (3, 2, [], 2),
        *((bad, 1, [], 3) for bad in OUTSIDE),
    ]
    routings = [kernels.Routing(experts, chosen, False, True, bias, [1] * n) for experts, chosen, bias, n in counts]
    arguments = [
        [RUNTIME],
        routings,
        projections(WIDTH),
        projections(WIDTH),
        projections(5),
        [Activation.silu],
        [kernels.Clamp(0, 0)],
    ]
    assert_checked(kernels.Experts, *arguments)
    experts = kernels.Experts(*(options[0] for options in arguments))
    assert_checked(layers[1].mix_experts, COLUMNS, [Columns(0, 0, 3), *COLUMNS], COLUMNS, [experts])


def test_appending_layers(layers):
    memory, program, places = layers
    outside = [RecurrentPlace(*place) for bad in [2, 1 << 20, *OUTSIDE] for place in [(bad, 0), (0, bad)]]
    assert_checked(program.convolve, COLUMNS, COLUMNS, [CONVOLUTION], [places[0], *outside])

    def recur(queries, keys, values, times, out, place):
        program.recur(queries, keys, values, times, PAIR, out, RECURRENCE, place)

    assert_checked(recur, COLUMNS, COLUMNS, COLUMNS, [PAIR, *COLUMNS], COLUMNS, [places[1], *outside])
    for strengths in None, ROW:
        with pytest.raises(ValueError):
            program.recur(ROW, ROW, ROW, PAIR, strengths, ROW, RECURRENCE, places[1])
    other = Columns(program.add_buffer(WIDTH), 0, WIDTH)
    assert_checked(
        program.regroup, [ROW, HALF], [other, ROW], [[1, 3], [], [3], [0, 4], *([bad, 1] for bad in OUTSIDE)]
    )
    for late in lambda: memory.add_recurrent(4, 4), lambda: memory.add_group(0):  # open pages would be too small
        with pytest.raises(ValueError):
            late()


def test_steps(layers):
    _, program, places = layers
    program.convolve(ROW, ROW, CONVOLUTION, places[0])
    program.recur(ROW, ROW, ROW, PAIR, PAIR, ROW, RECURRENCE, places[1])
    program.set_head(ROW, Matrix(RUNTIME, Format.f32, VOCAB, WIDTH), 0)

    def run(row, record, source, target, starts):
        steps = [[EARLIER_ROW, RECORD, NO_PAGE, scratch_level(9)], [row + 0, record + 0, source + 0, target + 0]]
        program.run(
            batch_of([0], [0], 1, pages=[0], steps=steps, step_starts=[*starts]), np.empty((1, VOCAB), np.float32)
        )

    states = [STATE, 0, RECORD, 3, *OUTSIDE[1:], scratch_level(5000)]
    starts = [[0, 2], [], [0, 1], [0, 3], [0, 1, 2]]
    assert_checked(run, [0, 1, -2, *OUTSIDE], [NO_PAGE, 0, STATE, 3], states, [*states, NO_PAGE], starts)

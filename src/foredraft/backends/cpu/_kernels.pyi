import enum
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from foredraft.backends.executor import Batch

_Floats: TypeAlias = Sequence[float]

PAGE_SLOTS: int
EXPERT_PADDING: int
FIXED16_GROUP: int

def instruction_sets() -> list[str]: ...

class Format(enum.Enum):
    f32 = 0
    bf16 = 1
    f16 = 2
    fixed16 = 3
    q4_0 = 4
    q4_1 = 5
    q5_0 = 6
    q5_1 = 7
    q8_0 = 8
    q2_k = 9
    q3_k = 10
    q4_k = 11
    q5_k = 12
    q6_k = 13
    iq4_nl = 14
    iq4_xs = 15
    mxfp4 = 16
    coded = 17

class Sight(enum.Enum):
    causal = 0
    earlier = 1
    text = 2
    block = 3

class Activation(enum.Enum):
    silu = 0
    gelu_tanh = 1
    gelu_erf = 2
    relu = 3
    sigmoid = 4
    identity = 5

class Runtime:
    def __init__(self, instruction_set: str, threads: int, /) -> None: ...
    @property
    def instruction_set(self) -> str: ...
    @property
    def fixed16_is_faster(self) -> bool: ...
    @property
    def threads(self) -> int: ...

class Matrix:
    def __init__(
        self, runtime: Runtime, format: Format, outputs: int, inputs: int, unit: float = 1, codebook: Sequence[int] = ()
    ) -> None: ...
    @property
    def outputs(self) -> int: ...
    @property
    def bytes(self) -> int: ...
    def fill(
        self, first_output: int, format: Format, rows: NDArray[Any], importance: NDArray[np.float32] | None = None
    ) -> None: ...

class KvPages:
    def __init__(self, runtime: Runtime, /) -> None: ...
    def add_group(self, window: int, /) -> int: ...
    def add_state(self, group: int, heads: int, head_dim: int, /) -> int: ...
    def add_recurrent(self, state_bytes: int, row_bytes: int, /) -> tuple[int, int]: ...
    def page_bytes(self, group: int, /) -> int: ...
    def open(self, page: int, group: int, /) -> None: ...
    def drop(self, page: int, /) -> None: ...
    def copy_page(self, source: int, target: int, /) -> None: ...
    def copy_slots(self, sources: Sequence[int], targets: Sequence[int], /) -> None: ...

class Columns:
    def __init__(self, buffer: int, offset: int, width: int, /) -> None: ...

class Routing:
    def __init__(
        self, experts: int, chosen: int, sigmoid: bool, normalized: bool, bias: _Floats, factors: _Floats, /
    ) -> None: ...

class Projection:
    def __init__(self, weights: Matrix, bias: _Floats, /) -> None: ...

class Clamp:
    def __init__(self, slope: float, limit: float, /) -> None: ...

class Experts:
    def __init__(
        self,
        runtime: Runtime,
        routing: Routing,
        gate: Projection,
        up: Projection,
        down: Projection,
        activation: Activation,
        clamp: Clamp,
        /,
    ) -> None: ...

class RecurrentPlace:
    def __init__(self, state: int, row: int, /) -> None: ...

class RecurrenceShape:
    def __init__(self, key_heads: int, key_dim: int, heads: int, value_dim: int, tiled: bool, /) -> None: ...

class Convolution:
    state_bytes: int
    row_bytes: int
    def __init__(self, width: int, weights: _Floats, bias: _Floats, activation: Activation, /) -> None: ...

class Recurrence:
    state_bytes: int
    row_bytes: int
    def __init__(self, shape: RecurrenceShape, log_rates: _Floats, time_bias: _Floats, skips: _Floats, /) -> None: ...

# csrc/program.h describes these.
class Program:
    def __init__(self, runtime: Runtime, pages: KvPages, /) -> None: ...
    def add_buffer(self, width: int, /) -> int: ...
    def embed(self, table: Matrix, by_position: bool, out: Columns, /) -> None: ...
    def normalize(
        self, x: Columns, out: Columns, size: int, gain: _Floats, bias: _Floats, centred: bool, epsilon: float, /
    ) -> None: ...
    def linear(self, x: Columns, out: Columns, weights: Matrix, bias: _Floats, /) -> None: ...
    def rotate(
        self, x: Columns, out: Columns, head_dim: int, frequencies: _Floats, scale: float, at_root: bool = False, /
    ) -> None: ...
    def store_kv(self, keys: Columns, values: Columns, state: int, /) -> None: ...
    def attend(
        self,
        queries: Columns,
        out: Columns,
        state: int,
        scale: float,
        sinks: _Floats = (),
        sight: Sight = ...,
        start: int = 0,
    ) -> None: ...
    def mix_experts(self, x: Columns, scores: Columns, out: Columns, experts: Experts, /) -> None: ...
    def convolve(self, x: Columns, out: Columns, convolution: Convolution, place: RecurrentPlace, /) -> None: ...
    def recur(
        self,
        queries: Columns,
        keys: Columns,
        values: Columns,
        times: Columns,
        strengths: Columns | None,
        out: Columns,
        recurrence: Recurrence,
        place: RecurrentPlace,
    ) -> None: ...
    def regroup(self, x: Columns, out: Columns, widths: Sequence[int], /) -> None: ...
    def activate(self, x: Columns, out: Columns, activation: Activation, gate: Columns | None = None, /) -> None: ...
    def scale(self, x: Columns, out: Columns, factors: _Floats, period: int, add: Columns | None = None, /) -> None: ...
    def keep_wanted(self, buffers: Sequence[int], /) -> None: ...
    def set_head(self, x: Columns, weights: Matrix, cap: float, /) -> None: ...
    def set_coarse_head(self, weights: Matrix, /) -> None: ...
    def run(self, batch: Batch, logits: NDArray[np.float32]) -> None: ...

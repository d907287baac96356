import enum
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

PAGE_SLOTS: int
FIXED16_GROUP: int

def instruction_sets() -> list[str]: ...

class Format(enum.Enum):
    f32 = 0
    bf16 = 1
    f16 = 2
    int8 = 3
    int4 = 4
    fixed16 = 5

class Activation(enum.Enum):
    silu = 0
    gelu_tanh = 1
    gelu_erf = 2
    relu = 3

class Runtime:
    def __init__(self, instruction_set: str, threads: int, /) -> None: ...
    @property
    def instruction_set(self) -> str: ...
    @property
    def fixed16_is_faster(self) -> bool: ...
    @property
    def threads(self) -> int: ...

class Matrix:
    def __init__(self, runtime: Runtime, format: Format, outputs: int, inputs: int, /) -> None: ...
    @property
    def bytes(self) -> int: ...
    def fill(self, first_output: int, format: Format, rows: NDArray[Any], /) -> None: ...

class KvPage:
    def clone(self) -> KvPage: ...
    def copy_slot(self, slot: int, source: KvPage, source_slot: int, /) -> None: ...

class Columns:
    def __init__(self, buffer: int, offset: int, width: int, /) -> None: ...

class Segment:
    def __init__(
        self, pages: Sequence[KvPage], tokens: Sequence[int], chain: int, parents: Sequence[int], want: Sequence[int], /
    ) -> None: ...

# The kernel calls are appended by name: see plan.py.
class Program:
    def __init__(self, runtime: Runtime, layers: int, kv_heads: int, head_dim: int, /) -> None: ...
    def add_buffer(self, width: int, /) -> int: ...
    def set_coarse_head(self, weights: Matrix, /) -> None: ...
    def new_page(self) -> KvPage: ...
    @property
    def page_bytes(self) -> int: ...
    def run(self, segments: Sequence[Segment], logits: NDArray[np.float32]) -> None: ...

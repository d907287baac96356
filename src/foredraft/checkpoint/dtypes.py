"""The types that tensors are stored in, under GGUF's names in lower case."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

DType: TypeAlias = str

STORED_AS: Mapping[DType, type[np.generic]] = {"bf16": np.uint16, "f16": np.uint16, "f32": np.float32}
"""The float types. A row of any other type is read as the bytes of its blocks."""

_K_BLOCKS = ("q2_k", "q3_k", "q4_k", "q5_k", "q6_k")
COMMON_BLOCKS = ("q4_0", "q4_1", "q5_0", "q5_1", "q8_0", *_K_BLOCKS, "iq4_nl", "iq4_xs", "mxfp4")
RARE_BLOCKS = ("iq1_s", "iq1_m", "iq2_xxs", "iq2_xs", "iq2_s", "iq3_xxs", "iq3_s", "tq1_0", "tq2_0")
SUPPORTED = frozenset([*STORED_AS, *COMMON_BLOCKS, *RARE_BLOCKS])


def is_quantised(dtype: DType) -> bool:
    return dtype not in STORED_AS


def to_float32(values: NDArray[Any], dtype: DType) -> NDArray[np.float32]:
    """Widen what `read_rows` returns. NumPy has no bfloat16, which is the upper half of a float32."""
    if dtype == "bf16":
        widened = values.astype(np.uint32)
        widened <<= 16
        return widened.view(np.float32)
    if is_quantised(dtype):
        import gguf  # it is slow to import, and only GGUF files get here

        with np.errstate(all="ignore"):
            return gguf.dequantize(values, gguf.GGMLQuantizationType[dtype.upper()])
    return values.view(np.float16).astype(np.float32) if dtype == "f16" else values

"""The CPU kernels on the draft's shape, with a given number of threads."""

from contextlib import closing
from dataclasses import replace
from functools import cache, partial

import torch

from benchmarks.gpu.models import Models
from benchmarks.gpu.sizes import Size
from benchmarks.gpu.timing import median_seconds
from benchmarks.passes import PREFILL_ROWS, prefill, score
from foredraft.backends.cpu import CpuBackend
from foredraft.bench.hardware import processor_name
from foredraft.core import Feed


@cache
def _models(size: Size) -> Models:
    """A GPU only draws the weights sooner."""
    return Models(size if torch.cuda.is_available() else replace(size, device="cpu"), keep=True)


def with_threads(size: Size, threads: int) -> dict[str, object]:
    models, backend = _models(size), CpuBackend(threads)
    model, tokens = backend.load(models.draft), models.text(size.context, PREFILL_ROWS)
    with closing(model.new_cache()) as context:
        model.forward([Feed(context, models.text(0, size.context))])
        cases = {f"{rows} rows": partial(score, model, context, tokens[:rows]) for rows in (1, 8)}
        seconds = median_seconds(cases, 2 * size.repeats + 1)
        seconds |= median_seconds({"prefill": partial(prefill, model, context, tokens)}, 1)
    one_row = seconds["1 rows"]
    return {
        "processor": f"{processor_name()}, {backend.runtime.instruction_set}",
        f"{threads} threads": (one_row, model.weight_bytes, seconds["8 rows"], PREFILL_ROWS / seconds["prefill"]),
    }

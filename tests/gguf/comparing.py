"""Holding a GGUF file's logits to transformers'."""

import shutil

import numpy as np

from foredraft.backends import reference
from foredraft.checkpoint import open_checkpoint
from tests.gguf.conversions import values_held
from tests.native.models import load, mean_kl, score, write_tensors
from tests.native.oracle import TOKENS, assert_close, oracle_logits

# The kernels round a block type's inputs to eight bits, and nothing else differs.
ROUNDING_KL = 2e-3


def assert_logits(path, expected):
    checkpoint = open_checkpoint(path)
    np.testing.assert_allclose(score(reference.load(checkpoint), TOKENS), expected, atol=2e-4)
    if checkpoint.quantised:
        assert mean_kl(expected, score(load(path), TOKENS)) < ROUNDING_KL
    else:
        assert_close(score(load(path), TOKENS), expected)


def logits_on_its_values(path, folder, case):
    """transformers' logits, with the file's rounded weights in place of those in `folder`."""
    copy = shutil.copytree(folder, path.with_suffix(".values"))
    write_tensors(copy, values_held(path, folder, case))
    return oracle_logits(copy, TOKENS)

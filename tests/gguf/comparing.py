"""Holding a GGUF file's logits to transformers'."""

import shutil

import numpy as np
import torch

from foredraft.backends import reference
from foredraft.backends.cpu._kernels import instruction_sets
from foredraft.checkpoint import open_checkpoint
from tests.gguf.conversions import values_held
from tests.native.models import load, mean_kl, score, write_tensors
from tests.native.oracle import TOKENS, assert_close, oracle_logits

# On AVX2, Q8_0 takes 16-bit inputs. With eight bits, the rounding alone can cost a model more than this.
AVX2_KL = 2e-3


class RoundedInputs(torch.overrides.TorchFunctionMode):
    """Rounds the inputs of the reference executor's products to eight bits in groups of 32, as the block types do."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function is torch.Tensor.matmul:
            args = rounded(args[0]), args[1]
        elif function is torch.einsum and args[0] == "rki,rkoi->rko":  # the experts
            args = args[0], rounded(args[1]), args[2]
        return function(*args, **kwargs or {})


def rounded(inputs):
    groups = [(group, group.abs().amax(-1, keepdim=True).clamp(min=1e-30) / 127) for group in inputs.split(32, -1)]
    return torch.cat([(group / step).round() * step for group, step in groups], -1)


def assert_logits(path, expected):
    checkpoint = open_checkpoint(path)
    model = reference.load(checkpoint)
    np.testing.assert_allclose(score(model, TOKENS), expected, atol=2e-4)
    if checkpoint.quantised:
        with RoundedInputs():  # nothing else differs, and what that costs depends on the model
            rounding_kl = mean_kl(expected, score(model, TOKENS))
        assert mean_kl(expected, score(load(path), TOKENS)) < 1.25 * rounding_kl < 1e-2
        if "avx2" in instruction_sets():
            assert mean_kl(expected, score(load(path, instruction_set="avx2"), TOKENS)) < AVX2_KL
    else:
        assert_close(score(load(path), TOKENS), expected)


def logits_on_its_values(path, folder, case):
    """transformers' logits, with the file's rounded weights in place of those in `folder`."""
    copy = shutil.copytree(folder, path.with_suffix(".values"))
    write_tensors(copy, values_held(path, folder, case))
    return oracle_logits(copy, TOKENS)

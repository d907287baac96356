"""What transformers makes of a checkpoint, and how near the kernels must come."""

import numpy as np
import torch
from transformers import AutoConfig

from tests.native.models import random_tokens
from tests.support.checkpoints import model_class

# Logits spread by about 2.5, and the 16-bit KV cache moves them by 1e-4 (root mean square). The least fault that this
# must catch, one GELU in place of the other, moves them by 6e-4.
TYPICAL_ERROR, LARGEST_ERROR = 2.5e-4, 2.5e-3
TOKENS = random_tokens(70)


def oracle_logits(name, tokens, dtype=torch.float32):
    model, report = model_class(AutoConfig.from_pretrained(name)).from_pretrained(
        name, dtype=dtype, attn_implementation="eager", experts_implementation="eager", output_loading_info=True
    )
    assert not report["missing_keys"], "transformers would fill these with random numbers"
    with torch.inference_mode():
        return model(input_ids=torch.tensor([tokens]), use_cache=False).logits[0].float().numpy()


def assert_close(logits, expected):
    assert (logits.shape, logits.dtype) == (expected.shape, np.float32)
    assert np.abs(logits - expected).max() < LARGEST_ERROR
    assert np.sqrt(np.mean((logits - expected) ** 2)) < TYPICAL_ERROR

"""What the planner expects of PyTorch on a CPU, on a clock that moves only with the model's passes."""

from dataclasses import replace

import numpy as np
import pytest

from foredraft import LLM
from foredraft.drafters import TargetState

ROWS = [1, 2, 3, 6, 8, 16, 32, 124]
DEAR = [1, 1.8, 2.3, 2.4, 3.0, 3.5, 4.7, 5.8]
"""As measured for SmolLM2-360M in float32."""
CHEAP = [1, 1, 1.05, 1.1, 1.2, 1.5, 2.2, 5.8]


@pytest.fixture
def speedup(built, tokenizer, monkeypatch):
    """Of a first reply, over plain decoding."""

    def measure(times, prompt, count, **options):
        passes = []

        def note(_, inputs):
            passes.append(np.interp(inputs[0].numel(), ROWS, times))

        timed = lambda model: replace(TargetState(model), clock=lambda: sum(passes))  # noqa: E731
        monkeypatch.setattr("foredraft.loading.assembly.TargetState", timed)
        module = built("llama")
        with LLM(module, tokenizer=tokenizer) as llm, module.get_input_embeddings().register_forward_pre_hook(note):
            llm.generate(prompt, max_tokens=1 + count, ignore_eos=True, seed=0, **options)
        return count / sum(passes[1:])

    return measure


def test_a_first_reply_does_not_pay_to_learn_that_rows_are_dear(speedup):
    prompt = np.random.default_rng(0).integers(4, 260, 100).tolist()  # so lookup often has a guess, and a wrong one
    assert speedup(DEAR, prompt, 24) >= 0.95


def test_rows_are_used_where_they_turn_out_cheap(speedup):
    assert speedup(CHEAP, list(range(20, 60)), 60, logit_bias={7: 100}) > 3

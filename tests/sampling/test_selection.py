"""Finding the best few scores."""

import numpy as np
import pytest

from foredraft.sampling import selection


@pytest.mark.parametrize("finite", [3, 500, 70_001])
@pytest.mark.parametrize("count", [1, 20, 200])
def test_the_best_of_a_long_row_that_is_partly_ruled_out(finite, count):
    rng, scores = np.random.default_rng(finite), np.full(70_001, -np.inf, np.float32)
    scores[rng.choice(len(scores), finite, replace=False)] = rng.integers(0, 1000, finite)
    assert selection.ranked(scores, count).tolist() == np.argsort(-scores, kind="stable")[:count].tolist()

"""Costs and confidence, learnt from what happens anyway."""

import numpy as np
import pytest
from scipy.special import expit

from foredraft.drafters.calibration import Calibration, Prior
from foredraft.engine.costs import PassCosts

ROWS = np.array([1, 2, 3, 5, 8, 12, 17, 24, 32])
SHAPES = {
    "flat": lambda rows: 1 + 0.005 * rows,
    "roofline": lambda rows: np.maximum(1, rows / 6),
    "proportional": lambda rows: 0.1 + 0.9 * rows,
    "a jump after one row": lambda rows: np.where(rows > 1, 2.4 + 0.08 * rows, 1),
}


def trained(shape, *, level=lambda step: 0.05, outliers=0.0, passes=600, costs=None):
    rng, costs = np.random.default_rng(0), costs or PassCosts()
    for step in range(passes):
        rows = rng.choice(ROWS)
        disturbance = rng.lognormal(0, 0.06) * (rng.uniform(3, 30) if rng.random() < outliers else 1)
        costs.observe(rows, 100, level(step) * shape(rows) * disturbance)
    return costs


def relative(times):
    return times / times[0]


@pytest.mark.parametrize("shape", SHAPES.values(), ids=SHAPES)
@pytest.mark.parametrize(
    "conditions",
    [{}, {"level": lambda step: 0.05 * 2 ** np.sin(step / 60)}, {"outliers": 0.04}],
    ids=["noise", "drift", "outliers"],
)
def test_pass_costs_learn_the_shape(shape, conditions):
    learnt = trained(shape, **conditions).seconds(ROWS, 100)
    assert relative(learnt) == pytest.approx(relative(shape(ROWS)), rel=0.15)


@pytest.mark.parametrize("seconds", [1e-5, 30.0])
def test_one_pass_gives_the_level(seconds):
    costs = PassCosts()
    assert not costs.known
    costs.observe(1, 0, seconds)
    assert costs.known and costs.seconds(1, 0) == pytest.approx(seconds, rel=0.05)


def test_pass_costs_follow_a_machine_that_slows_down_but_not_one_stall():
    shape = SHAPES["roofline"]
    costs = trained(shape)
    costs.observe(5, 100, 50.0)
    assert costs.seconds(ROWS, 100) == pytest.approx(0.05 * shape(ROWS), rel=0.25)
    trained(shape, level=lambda step: 0.15, passes=60, costs=costs)
    assert costs.seconds(ROWS, 100) == pytest.approx(0.15 * shape(ROWS), rel=0.25)


def test_pass_costs_learn_what_a_long_context_adds():
    def seconds(rows, context):
        return 0.05 * (np.maximum(1, rows / 6) + context / 6000 * (1 + rows / 10))

    rng, costs = np.random.default_rng(0), PassCosts()
    for context in rng.choice([50, 2000, 6000], 600):
        rows = rng.choice(ROWS)
        costs.observe(rows, context, seconds(rows, context))
    for context in 50, 6000:
        assert costs.seconds(ROWS, context) == pytest.approx(seconds(ROWS, context), rel=0.2)


def test_a_clock_too_coarse_to_see_a_pass_breaks_nothing():
    costs = PassCosts()
    for seconds in [0.0, 0.016, 0.0, 0.0] * 50:
        costs.observe(3, 10, seconds)
    assert np.all((costs.seconds(ROWS, 10) > 0) & (costs.seconds(ROWS, 10) < 1))


def teach(calibration, truth, verdicts):
    rng = np.random.default_rng(0)
    for evidence in rng.uniform(-3, 3, verdicts).tolist():
        calibration.learn([evidence], bool(rng.random() < truth(evidence)), first=True)


@pytest.mark.parametrize(("bias", "weight"), [(2, 0.5), (-1, 1.5), (0, 0)])
def test_calibration_converges_from_a_wrong_prior(bias, weight):
    calibration = Calibration(Prior(0.7, (0.5, 0.8)))
    teach(calibration, lambda evidence: expit(bias + weight * evidence), 2000)
    for evidence in -2, 0, 2:
        assert calibration.chance([evidence]) == pytest.approx(expit(bias + weight * evidence), abs=0.1)


def test_calibration_follows_a_change_of_text():
    calibration = Calibration(Prior(0.7, (0.5, 0.8)))
    for chance in 0.95, 0.05, 0.9:
        teach(calibration, lambda evidence, chance=chance: chance, 400)
        assert calibration.chance([0]) == pytest.approx(chance, abs=0.15)
        assert calibration.acceptance == pytest.approx(chance, abs=0.2)


def test_second_guesses_do_not_count_towards_acceptance():
    calibration = Calibration(Prior(0.7, (0.5, 0.8)))
    calibration.learn([0], False, first=False)
    assert calibration.acceptance == 0.7
    assert calibration.chance([0]) < expit(0.5)

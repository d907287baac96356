from contextlib import closing

import pytest

from foredraft import LLM
from foredraft.backends.cpu import CpuBackend
from foredraft.bench.contenders import Contenders
from foredraft.bench.passes import CostCurve, measure_costs, predicted_speedup
from foredraft.bench.results import summarise
from foredraft.bench.trials import Trial, in_turn, run_trial
from tests.support.checkpoints import write_checkpoint

OPTIONS = {"seed": 1, "max_tokens": 25, "ignore_eos": True}


@pytest.fixture
def shared(model):
    with closing(Contenders(model, threads=1)) as contenders:
        yield contenders


def test_each_model_is_loaded_once(model, draft, monkeypatch):
    loads, load = [], CpuBackend.load

    def counting(backend, checkpoint, *arguments, **keywords):
        loads.append(checkpoint.name)
        return load(backend, checkpoint, *arguments, **keywords)

    monkeypatch.setattr(CpuBackend, "load", counting)
    with closing(Contenders(model, threads=1)) as contenders:
        for choice in ("none", draft, [draft, "lookup"]):
            contenders.session(draft=choice)
    assert loads == [model, draft]


def test_a_contender_generates_what_an_llm_does(shared, model, draft):
    with LLM(model, draft=draft, lookahead=3, verifier="rejection", threads=1) as llm:
        expected = llm.generate("Hello", **OPTIONS)
    trial = run_trial(shared.session(draft=draft, lookahead=3, verifier="rejection"), "Hello", **OPTIONS)
    assert (trial.text, trial.token_ids, trial.accepted) == (expected.text, expected.token_ids, expected.stats.accepted)
    assert 0 < trial.corrected <= expected.stats.target_calls


def test_the_checkpoints_sampling_does_not_change_a_workloads(tmp_path):
    folder = write_checkpoint(tmp_path, generation_config={"do_sample": True, "top_k": 1})
    with closing(Contenders(folder, threads=1)) as contenders:
        assert not contenders.session(draft="none").sampling_defaults


def test_a_trial_reuses_no_prefix_and_counts_only_the_passes_after_the_first_output(shared, model):
    llm = shared.session(draft=model, draft_weights="original", lookahead=4)
    target, copy = shared.models
    for _ in range(2):
        trial = run_trial(llm, "Hello there " * 20, shared.models, **OPTIONS)
        assert (trial.decode_tokens, trial.decode_calls, trial.accepted, trial.corrected) == (20, 4, 20, 0)
        assert trial.passes[target.name] == [[5, 4]]
        assert sum(count for _, count in trial.passes[copy.name]) == 16
    assert next(llm.stream("Hello there " * 20, max_tokens=1)).result.stats.cached_tokens == 0


def test_everyone_goes_first_in_turn():
    assert [in_turn("abc", turn) for turn in range(1, 4)] == [list("bca"), list("cab"), list("abc")]


def test_costs_are_measured_within_a_short_context(tmp_path):
    with closing(Contenders(write_checkpoint(tmp_path, "gpt2", n_positions=16), threads=1)) as contenders:
        (curve,) = measure_costs(contenders.models)
    assert curve.rows == [1, 2, 3, 4, 5, 6, 8]
    assert all(seconds > 0 for seconds in curve.seconds)


CURVES = [CostCurve("target", [1, 4, 6], [0.100, 0.110, 0.130]), CostCurve("draft", [1, 2], [0.005, 0.006])]


def test_a_cost_is_interpolated_and_then_proportional():
    assert [CURVES[0].cost(rows) for rows in (1, 5, 12)] == pytest.approx([0.1, 0.12, 0.26])


def test_at_a_fixed_lookahead_the_prediction_is_the_usual_formula():
    acceptance, rounds = 0.8, 10_000
    tokens_a_round = (1 - acceptance**5) / (1 - acceptance)
    passes = {"target": [[5, rounds]], "draft": [[1, 4 * rounds]]}
    predicted = predicted_speedup(CURVES, [passes], round(rounds * tokens_a_round))
    assert predicted == pytest.approx(tokens_a_round / (1.2 + 4 * 0.05))


def trial(seconds, calls, rows, accepted=0, corrected=0, token=1):
    passes = {"target": [[rows, calls]]}
    return Trial("", [token] * 13, 5, 1.0, seconds, 12, calls, calls * (rows - 1), accepted, corrected, passes)


def test_a_row_sums_up_its_trials_and_its_prediction_ignores_their_times():
    plain = [trial(1.2, 12, 1)] * 2
    row = summarise("w", "c", [trial(0.5, 4, 4, 8, 2), trial(0.7, 4, 4, 7, 3, token=2)], plain, CURVES)
    assert (row.seconds_per_token, row.seconds_per_call, row.speedup.value) == pytest.approx((0.05, 0.15, 2))
    assert row.end_to_end_speedup.value == pytest.approx(4.4 / 3.2)
    assert (row.acceptance, row.tokens_per_call, row.same_as_plain) == (0.75, 3, 1)
    slower = summarise("w", "c", [trial(9, 4, 4)] * 2, plain, CURVES)
    assert row.predicted_speedup == slower.predicted_speedup == pytest.approx(3 / 1.1)

import itertools
import json

import numpy as np
import pytest

import foredraft.sampling
from foredraft import LLM
from foredraft.check import Subject, audit
from foredraft.check.reference import continuations
from foredraft.check.remembered import Remembered
from foredraft.core import ROOT, Feed
from foredraft.sampling import VERIFIERS, LogitsPipeline
from tests.check.biased import BIASED, IGNORES_THE_SEED
from tests.support.checkpoints import write_checkpoint


@pytest.fixture(autouse=True)
def fewer_simulations(monkeypatch):
    """They are half of a tiny audit's time. A p-value is valid for any number of them, and these reach every level."""
    monkeypatch.setattr("foredraft.check.statistics._SIMULATIONS", 10_000)


def statuses(model, draft, verifier, samples=1000):
    with LLM(model, draft=draft, lookahead=3, threads=1) as llm:
        findings = audit(
            Subject(llm._session, [draft]), {"it": verifier}, samples=samples, seed=0, progress=lambda *_: None
        )
        return {finding.check: finding.status for finding in findings}


@pytest.fixture
def check(cli, model):
    def call(*flags):
        status, out, _ = cli(
            "check", "-m", model, "--threads", 1, "--samples", 500, "--verifier", "block", "--json", *flags
        )
        report = json.loads(out)
        assert report["version"] == 1 and report["passed"] == (status == 0)
        return status, {(finding["check"], finding["of"]): finding for finding in report["findings"]}

    return call


def test_the_true_verifiers_pass(check, draft):
    status, findings = check("-d", draft, "-d", "lookup", "--verifier", "auto", "--samples", 1000)
    assert status == 0
    assert 0.2 < findings["acceptance", draft]["figures"]["greedy"] < 0.9
    assert findings["seeded", "coupled"]["status"] == "pass"
    for key in itertools.product(["greedy", "sequences", "vocabulary"], VERIFIERS):
        assert findings[key]["status"] == "pass"
        assert findings[key]["figures"]["kept"] and findings[key]["figures"]["replaced"]
    assert sum(finding["figures"].get("level", 0) for finding in findings.values()) == pytest.approx(0.001)


@pytest.mark.parametrize("name", BIASED)
def test_a_biased_verifier_fails(model, draft, name):
    found = statuses(model, draft, BIASED[name], samples=2000)
    assert found["sequences"] == "fail"
    assert found["greedy"] == ("fail" if name == "accepts everything" else "pass")


def test_a_text_that_depends_on_the_draft_fails_though_it_fits(model, draft):
    found = statuses(model, draft, IGNORES_THE_SEED, samples=500)
    assert (found["seeded"], found["sequences"]) == ("fail", "pass")


def test_a_fault_that_plain_decoding_shares_fails(model, draft, monkeypatch):
    shape = LogitsPipeline.shape
    monkeypatch.setattr(LogitsPipeline, "shape", lambda pipeline, scores: shape(pipeline, scores * 1.5))
    found = statuses(model, draft, VERIFIERS["coupled"])
    assert (found["seeded"], found["vocabulary"]) == ("pass", "fail")


class Rounding:
    """A model whose logits depend a little on the shape of the pass, as in bfloat16 under PyTorch."""

    def __init__(self, model):
        self._model = model

    def __getattr__(self, name):
        return getattr(self._model, name)

    def forward(self, feeds):
        noise = np.random.default_rng(sum(feed.rows for feed in feeds))
        return [rows + noise.normal(0, 0.3, rows.shape).astype(np.float32) for rows in self._model.forward(feeds)]


@pytest.mark.parametrize(("verifier", "fit"), [(VERIFIERS["coupled"], "pass"), (BIASED["accepts everything"], "fail")])
def test_a_backend_that_is_not_invariant_fails_only_for_a_bias(model, draft, verifier, fit):
    with LLM(model, draft=draft, lookahead=3, threads=1) as llm:
        llm._session.engine.target = Rounding(llm._session.engine.target)
        findings = audit(
            Subject(llm._session, [draft]), {"it": verifier}, samples=500, seed=0, progress=lambda *_: None
        )
        found = {finding.check: finding.status for finding in findings}
    assert (found["acceptance"], found["greedy"], found["sequences"]) == ("pass", "warn", fit)


def test_a_failure_sets_the_exit_status(cli, model, draft, monkeypatch):
    monkeypatch.setattr(foredraft.sampling, "VERIFIERS", {"rejection": BIASED["accepts everything"]})
    status, out, _ = cli("check", "-m", model, "-d", draft, "--threads", 1, "--samples", 500)
    assert status == 1 and "Verifier: rejection\n  fail  greedy" in out and "Failed: greedy (rejection)" in out


@pytest.mark.parametrize(
    ("differences", "name", "status", "words"),
    [
        ({"tokenizer": "other"}, "tokenizer", "warn", "translated"),
        ({"vocab_size": 320, "perturb": 0.1}, "tokenizer", "pass", "padded to 320 and 300"),
        ({"max_position_embeddings": 128}, "context", "warn", "128 tokens against the target's 256"),
        ({"num_hidden_layers": 12}, "size", "warn", "a smaller draft"),
        ({"seed": 5}, "acceptance", "warn", "a closer relative"),
        ({"max_position_embeddings": 8}, "acceptance", "fail", "made no guess"),
    ],
)
def test_what_it_says_of_a_draft(check, tmp_path, differences, name, status, words):
    draft = str(write_checkpoint(tmp_path, **differences))
    exit_status, findings = check("-d", draft)
    assert findings[name, draft]["status"] == status and words in findings[name, draft]["detail"]
    assert exit_status == (status == "fail")


def test_a_draft_that_is_never_wrong_proves_little(check, model):
    status, findings = check("-d", model, "--draft-weights", "original")
    assert status == 0 and findings["sequences", "block"]["status"] == "warn"


def test_the_int4_copy_is_drafted_with_from_the_first_token(check):
    status, findings = check("-d", "self")
    figures = findings["vocabulary", "block"]["figures"]
    assert status == 0 and figures["kept"] + figures["replaced"] == figures["samples"]


def test_the_checkpoints_sampling_defaults_play_no_part(check, tmp_path, draft):
    defaults = {"do_sample": True, "temperature": 0.2, "top_k": 2, "top_p": 0.5, "repetition_penalty": 2.0}
    assert check("-m", write_checkpoint(tmp_path, generation_config=defaults), "-d", draft)[0] == 0


def test_a_seed_repeats_the_tests_of_fit(check, draft):
    first, again, other = (check("-d", draft, "-d", "lookup", "--seed", n)[1]["sequences", "block"] for n in (1, 1, 2))
    assert first == again != other


@pytest.mark.parametrize(
    ("flags", "status", "message"),
    [
        (["-d", "none"], 2, "nothing to check"),
        (["--lookahead", 0], 2, "nothing to check"),
        (["--samples", 10], 2, "--samples"),
        (["--verifier", "lenient"], 1, "verifier is 'lenient'"),
        (["-d", "./absent"], 1, "no such folder"),
        (["-d", "lookup", "--max-context", 8], 1, "needs at least 32"),
    ],
)
def test_a_mistake_gets_one_line(cli, model, flags, status, message):
    outcome = cli("check", "-m", model, *flags)
    (line,) = [line for line in outcome.err.splitlines() if not line.startswith("Running on the native backend")]
    assert (outcome.status, outcome.out) == (status, "") and message in line


def test_remembered_logits_are_the_models_own_and_cost_one_pass(model, monkeypatch):
    with LLM(model, draft="lookup", threads=1) as llm:
        real, prompt = Subject(llm._session, ["lookup"]).target, [9, 10, 11]

        def logits(model):
            feed = Feed(model.new_cache(), prompt, [20, 21, 22], [ROOT, ROOT, 1], want=[2, 3, 5])
            return model.forward([feed])[0]

        expected, remembered = logits(real), Remembered(real, prompt)
        assert np.array_equal(logits(remembered), expected)
        monkeypatch.setattr(real, "forward", None)
        assert np.array_equal(logits(remembered), expected)


def test_the_reference_agrees_with_the_log_probabilities_of_a_prompt(model):
    with LLM(model, draft="lookup", threads=1) as llm:
        law = continuations(Subject(llm._session, ["lookup"]).target, [9, 10], length=2, temperature=1.0, top_k=0)
        scored = llm.generate([9, 10, 40, 50], max_tokens=1, prompt_logprobs=0).prompt_logprobs
    assert sum(law.values()) == pytest.approx(1)
    assert np.log(law[40, 50]) == pytest.approx(scored[2].logprob + scored[3].logprob, abs=1e-4)

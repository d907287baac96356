"""Token recycling: what it learns, from whom, and that it changes no text."""

import pytest

from foredraft import LLM
from foredraft.bench.trials import run_trial
from foredraft.drafters import RecyclingSource, recycling
from tests.native.models import read_tensors, write_tensors
from tests.support.checkpoints import write_checkpoint

OPTIONS = {"max_tokens": 120, "temperature": 0.3, "ignore_eos": True}


@pytest.fixture(scope="module")
def bigram(tmp_path_factory):
    """A model whose next token depends on the last alone."""
    folder = write_checkpoint(tmp_path_factory.mktemp("bigram"))
    write_tensors(folder, {name: values * ("_proj" not in name) for name, values in read_tensors(folder).items()})
    return folder


def table_of(llm):
    (source,) = [each for each in llm._session.engine.drafter.sources if isinstance(each, RecyclingSource)]
    return source


def test_it_learns_from_other_requests_and_changes_no_text(bigram):
    plain, llm = (LLM(bigram, draft=draft, threads=1) for draft in ("none", "recycle"))
    results = [llm.generate([5 + seed], seed=seed, lookahead=3, **OPTIONS) for seed in range(8)]
    results.append(llm.generate([13], seed=8, **OPTIONS))
    for seed, result in enumerate(results):
        assert result.token_ids == plain.generate([5 + seed], seed=seed, **OPTIONS).token_ids
    assert results[0].stats.accepted < results[7].stats.accepted
    assert results[7].stats.accepted > 0.9 * results[7].stats.drafted > 60


def test_a_private_request_neither_reads_nor_feeds_it(bigram):
    llm = LLM(bigram, draft="recycle", threads=1)
    llm.generate([5], seed=0, use_cache=False, **OPTIONS)
    assert table_of(llm).endings == 0
    llm.generate([5], seed=0, **OPTIONS)
    assert llm.generate([5], seed=0, lookahead=3, use_cache=False, **OPTIONS).stats.drafted == 0
    assert llm.generate([5], seed=0, lookahead=3, **OPTIONS).stats.accepted > 60


def test_it_stays_out_where_a_guess_could_change_a_seeded_text(bigram):
    llm = LLM(bigram, draft="recycle", verifier="rejection", threads=1)
    first, second = (llm.generate([5], seed=0, lookahead=3, **OPTIONS) for _ in range(2))
    assert first.token_ids == second.token_ids
    assert second.stats.drafted == 0


def test_the_table_is_bounded(bigram, monkeypatch):
    monkeypatch.setattr(recycling, "MOST_ENDINGS", 50)
    llm = LLM(bigram, draft="recycle", threads=1)
    llm.generate([5], seed=0, **OPTIONS | {"temperature": 2})
    assert table_of(llm).endings == 50


def test_a_named_model_comes_before_the_recycling_that_auto_adds(bigram):
    llm = LLM(bigram, draft=["auto", bigram], draft_weights="original", threads=1)
    stats = llm.generate([5], seed=0, lookahead=3, **OPTIONS | {"max_tokens": 12}).stats
    assert stats.accepted == stats.drafted > 6


def test_a_benchmarks_trial_recycles_only_what_it_is_allowed_to_remember(bigram):
    session, options = LLM(bigram, draft="recycle", threads=1)._session, OPTIONS | {"seed": 0, "lookahead": 3}
    first, cold, warm = (run_trial(session, [5], warm=warm, **options).accepted for warm in (False, False, True))
    assert 0 < first == cold < warm

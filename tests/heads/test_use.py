"""Heads as a user meets them: choosing one, its errors, and that none changes the text."""

import json
import logging

import numpy as np
import pytest

from foredraft import LLM, ModelError, RequestError
from foredraft.cli.app import run
from foredraft.core import ROOT, SHORTLIST_RUN, Feed
from foredraft.drafters import heads
from foredraft.loading import heads as loading
from tests.gguf.cases import CASES
from tests.heads.cases import TARGETS, TEXT, random_tensors, recorded, write_case, write_head, write_target
from tests.heads.drafting import attached
from tests.native.models import assert_same_bits, read_tensors, write_tensors
from tests.support.checkpoints import write_checkpoint

PROMPTS = [TEXT[:1], TEXT[:40] * 2, TEXT[:40] * 2 + TEXT[50:]]
OPTIONS = {"max_tokens": 24, "temperature": 0.9, "seed": 3, "ignore_eos": True}
FEW_LAYERS = {
    "eagle-3": {"eagle_aux_hidden_state_layer_ids": [0, 1, 2]},
    "dflash": {"num_target_layers": None, "dflash_config": {"mask_token_id": 3, "target_layer_ids": [0, 1, 0]}},
}


def assert_same_text(target, head, **arguments):
    plain, alone, both = (LLM(target, draft=each, threads=1, **arguments) for each in ("none", head, [head, "lookup"]))
    expected = [result.token_ids for result in plain.generate_batch(PROMPTS, **OPTIONS)]
    for llm, lookahead in (alone, 4), (both, "auto"), (both, 4):
        results = llm.generate_batch(PROMPTS, lookahead=lookahead, **OPTIONS)
        assert [result.token_ids for result in results] == expected
        assert llm is both or all(result.stats.drafted > 20 for result in results)


def with_mtp(folder):
    write_target(folder, "mtp")
    write_tensors(folder, read_tensors(folder) | random_tensors(recorded()["mtp"]["shapes"]))
    return folder


@pytest.mark.parametrize("case", TARGETS)
@pytest.mark.parametrize("weights", ["original", "int4"])
def test_seeded_text_is_the_same_with_any_head(target_of, tmp_path, case, weights):
    assert_same_text(target_of(case), write_case(tmp_path, case), weights=weights)


@pytest.mark.parametrize("case", FEW_LAYERS)
@pytest.mark.parametrize("family", ["gpt-oss", "granite 4-h with experts", "olmo 2"])
def test_a_head_serves_a_sparse_or_hybrid_target(tmp_path, case, family):
    target = write_checkpoint(tmp_path / "target", CASES[family][0], **CASES[family][1])
    assert_same_text(target, write_case(tmp_path / "head", case, **FEW_LAYERS[case]))


def test_a_checkpoints_own_mtp_layer_comes_first(tmp_path, caplog):
    assert_same_text(with_mtp(tmp_path), "mtp")
    with caplog.at_level(logging.INFO, "foredraft"):
        LLM(tmp_path)
    assert "Drafting with the model's MTP layer" in caplog.text


@pytest.mark.parametrize("case", ["eagle-3", "assistant"])
def test_auto_takes_a_published_head_if_it_fits(target_of, tmp_path, monkeypatch, caplog, case):
    monkeypatch.setitem(loading._PUBLISHED, ("qwen3", 84, 8), str(write_case(tmp_path, case)))
    with caplog.at_level(logging.INFO, "foredraft"):
        assert LLM(target_of("eagle-3")).generate(TEXT, **OPTIONS).token_ids
    assert (f"Drafting with {tmp_path}" in caplog.text) == (case == "eagle-3")
    assert ("Carrying on without the draft head" in caplog.text) == (case == "assistant")


@pytest.mark.parametrize(
    ("case", "changes", "message"),
    [
        ("eagle-3 from specforge", {"vocab_size": 400}, "a head for another model.*expects 400 tokens, not 304"),
        ("eagle-3", {"target_hidden_size": 96, "speculators_config": {"verifier": {"name_or_path": "a/b"}}}, "'a/b'"),
        ("eagle-3", {"eagle_aux_hidden_state_layer_ids": [2, 18, 33]}, "reads the layers .2, 18, 33., and there are 8"),
        ("eagle-3", {"eagle_aux_hidden_state_layer_ids": "all"}, "reads the layers 'all'"),
        ("eagle-3", {"speculators_model_type": "peagle"}, "speculators' peagle head, which is not supported"),
        ("eagle-3", {"draft_vocab_size": 99}, "d2t does not map"),
        ("dflash", {"num_target_layers": 36}, "expects 36 layers, not 8"),
        ("dflash", {"dflash_config": {"mask_token_id": 3, "conv_kernel_size": 2}}, "with conv_kernel_size"),
        ("dflash", {"dflash_config": {"mask_token_id": 304}}, "mask_token_id"),
        ("dflash", {"markov_rank": 4}, "with markov_rank"),
        ("dflash", {"intermediate_size": 54}, "has shape"),
        ("assistant", {}, "expects Gemma 4"),
        ("mtp", {}, "not of a family with MTP layers"),
    ],
)
def test_a_head_that_does_not_fit_is_refused_by_name(target_of, tmp_path, case, changes, message):
    with pytest.raises(ModelError, match=message):
        LLM(target_of("eagle-3"), draft=write_case(tmp_path, case, **changes))


def test_what_cannot_go_with_a_head_is_refused(target_of, tmp_path):
    target, head, other = (
        target_of("dflash"),
        write_case(tmp_path / "a", "dflash"),
        write_case(tmp_path / "b", "eagle-3"),
    )
    with pytest.raises(ModelError, match="is a draft head"):
        LLM(head)
    with pytest.raises(ModelError, match="has no MTP layers"):
        LLM(target_of("mtp"), draft="mtp")
    with pytest.raises(ModelError, match="native backend"):
        LLM(target, draft=head, backend="transformers")
    for second in (other, "self"):
        with pytest.raises(RequestError, match="give one"):
            LLM(target, draft=[head, second])


def test_a_head_that_does_not_fit_in_memory_is_refused(target_of, tmp_path, monkeypatch):
    monkeypatch.setattr("foredraft.machine.available_memory", lambda: 10**9)
    with pytest.raises(ModelError, match=r"needs .* of memory"):
        LLM(target_of("dflash"), draft=write_case(tmp_path, "dflash", intermediate_size=4_000_000))


def test_a_head_whose_weights_are_not_numbers_changes_nothing(target_of, tmp_path):
    record = recorded()["eagle-3"]
    tensors = random_tensors(record["shapes"])
    tensors["fc.weight"][:] = np.nan
    llms = (LLM(target_of("eagle-3"), draft=d) for d in ("none", write_head(tmp_path, record["config"], tensors)))
    plain, drafted = (llm.generate(TEXT, lookahead=3, **OPTIONS).token_ids for llm in llms)
    assert drafted == plain


def test_hidden_rows_are_given_back_and_never_shorten_a_reused_prefix(target_of, tmp_path):
    target, _ = attached(target_of("eagle-3"), write_case(tmp_path, "eagle-3"))
    cache, group = target.new_cache(), target.pool.expendable.index(True)
    for _ in range(3):
        target.forward([Feed(cache, TEXT)])
    assert sum(page.number >= 0 for page in cache.tables[group]) <= 4 < len(cache.tables[group])
    for length in (64, 70):
        fresh, fork, text = target.new_cache(), cache.fork(length), (TEXT * 2)[: length + 3]
        feeds = [Feed(fresh, text, want=[length + 2]), Feed(fork, text[length:], want=[2])]
        assert_same_bits(*target.forward(feeds))


def test_a_shortlist_gives_its_own_tokens_the_same_bits_in_any_batch(target_of, tmp_path):
    target, source = attached(target_of("mtp"), write_case(tmp_path, "mtp"))
    cache = target.new_cache()
    target.forward([Feed(cache, TEXT)])

    def step(*shortlists):
        return source.model.forward([Feed(cache.fork(len(TEXT)), (), [5], [ROOT], [0], each) for each in shortlists])

    (whole,) = step(())
    for logits, runs in zip([*step([0, 9], [3]), *step([3], ())[:1]], [[0, 9], [3], [3]], strict=True):
        listed = np.isin(np.arange(whole.shape[1]) // SHORTLIST_RUN, runs)
        assert_same_bits(logits[:, listed], whole[:, listed])
        assert np.isneginf(logits[:, ~listed]).all()


def test_a_shortlist_follows_the_text_and_stays_short():
    shortlist, common = heads.Shortlist(), list(range(heads._COMMON_RUNS))
    assert shortlist.runs([5, 200_000]) == [*common, 200_000 // SHORTLIST_RUN]
    text = [5, 200_000, *range(30_000, 100_000, 20)]
    runs = shortlist.runs(text)
    assert len(runs) == len(common) + heads._RECENT_RUNS
    assert runs[-1] == text[-1] // SHORTLIST_RUN


@pytest.mark.parametrize("case", ["eagle-3", "dflash"])
def test_check_and_bench_take_a_head(target_of, tmp_path, capsys, case):
    flags = ["-m", str(target_of(case)), "-d", str(write_case(tmp_path / "head", case)), "--threads", "1"]
    assert not run(["check", *flags, "--samples", "500", "--verifier", "coupled"])
    assert "of guesses are kept" in capsys.readouterr().out
    (prompts := tmp_path / "prompts.txt").write_text("One two three\n")
    assert not run(["bench", str(prompts), *flags, "--max-tokens", "12", "--output", str(tmp_path / "out")])
    assert "head" in json.dumps(json.loads((tmp_path / "out" / "results.json").read_text())["pass_costs"])

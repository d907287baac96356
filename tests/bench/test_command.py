import re
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest

from foredraft.bench import quality
from tests.bench import files
from tests.support.checkpoints import write_checkpoint


def test_with_no_files_it_runs_the_built_in_prompts_into_a_new_folder(bench, results, progress):
    status, out, err = bench(output=None)
    (folder,) = Path().iterdir()
    found = results(folder)
    assert status == 0
    plots = {"speedups.svg", "cost-models.svg", "cost-target.svg"}
    assert {file.name for file in folder.iterdir()} == {"journal.jsonl", "report.html", "results.json", *plots}
    assert (found["format"], found["version"], found["experiment"]) == ("foredraft-bench", 1, "speedup")
    assert [row["workload"] for row in found["rows"][::2]] == ["code", "chat", "summary", "edit", None]
    assert progress[-1] == (23, 24, "edit 3/3, plain")
    assert f"--output {folder}" in err
    overall = found["rows"][-1]["speedup"]
    assert f"{overall['value']:.2f}x ({overall['low']:.2f}-{overall['high']:.2f})" in out
    assert "12 of 12 speculative replies equal" in out


def test_drafts_take_turns_and_are_ranked(bench, results, progress, draft):
    _, out, _ = bench(files.prompts(), "-d", draft, "-d", "lookup", "-d", "self", "--lookahead", 3)
    assert [trial for *_, trial in progress[::4]] == ["prompts 1/3, plain", "prompts 2/3, small", "prompts 3/3, lookup"]
    rows = sorted(results()["rows"][1:], key=lambda row: row["seconds_per_token"])
    assert re.findall(r"^ +(\w+) +\d", out, re.MULTILINE) == [row["contender"] for row in rows]
    assert len(results()["pass_costs"]) == 3


def test_drafts_and_files_of_the_same_name_stay_apart(bench, results, draft, tmp_path):
    twin = write_checkpoint(tmp_path / "small", perturb=0.5, max_position_embeddings=1024)
    Path("prompts.txt").write_text("Hello\n")
    assert bench(files.prompts(1), "prompts.txt", files.write("all.jsonl", ["Hi"]), "-d", draft, "-d", twin).status == 0
    assert len({(row["workload"] or "all", row["contender"]) for row in results()["rows"]}) == 4 * 3


def test_flags_override_the_workloads(bench, results):
    bench(files.prompts(9), "--limit", 2, "--temperature", 0, "--max-tokens", 5, "--raw")
    (workload,) = results()["workloads"]
    assert (workload["available"], len(workload["cases"]), workload["options"]["temperature"]) == (9, 2, 0)
    trial = results()["turns"][0]["trials"]["plain"]
    assert len(trial["token_ids"]) == 5
    assert trial["prompt_tokens"] <= len("Count to 0.")


def test_a_model_without_a_chat_template_continues_the_text(bench, results, tmp_path):
    outcome = bench(files.prompts(1), "-m", write_checkpoint(tmp_path / "base", chat_template=False))
    assert "no chat template" in outcome.err
    assert results()["chat_template"] is False


def test_replies_of_one_token_give_no_speedup_and_no_crash(bench, results, tmp_path):
    mute = write_checkpoint(tmp_path / "mute", generation_config={"eos_token_id": list(range(300))})
    assert bench(files.prompts(), "-m", mute).status == 0
    assert [row["speedup"] for row in results()["rows"]] == [None, None]


def test_table_1_uses_the_papers_algorithm_and_runs_no_code_unasked(bench, results, draft, monkeypatch):
    ran = []
    monkeypatch.setattr(quality, "runs_to_the_end", lambda program: ran.append(program) or len(ran) > 1)
    arguments = ("--paper", "table1", files.articles(), files.problems(), "-d", draft)
    _, out, _ = bench(*arguments)
    first = results()
    assert (first["arguments"]["verifier"], first["contenders"][1]["lookahead"]) == ("rejection", 4)
    assert [row["quality"] is None for row in first["rows"]] == [False] * 4 + [True] * 2
    assert all(figure in out for figure in ("0.112", "2.01x", "47.0%", "--run-generated-code", "2 of 2 greedy"))
    assert not ran
    cut = sum(len(trial["token_ids"]) == 12 for turn in first["turns"][4:] for trial in turn["trials"].values())
    assert f"humaneval: {cut} of 4 replies reached --max-tokens 12" in out and "no guess" not in out

    bench(*arguments, "--run-generated-code")
    assert results()["turns"] == first["turns"]
    assert [row["quality"]["value"] for row in results()["rows"][4:]] == [0.5, 1]
    assert first["turns"][-1]["trials"]["speculative"]["text"] in ran[-1]


def test_figure_1_has_every_lookahead_at_a_fixed_length(bench, results, model):
    flags = ("-d", model, "--draft-weights", "original", "--max-tokens", 24)
    _, out, _ = bench("--paper", "figure1", files.articles(), files.problems(), *flags)
    found = results()
    assert [contender["lookahead"] for contender in found["contenders"]] == list(range(8))
    assert {len(trial["token_ids"]) for turn in found["turns"] for trial in turn["trials"].values()} == {24}
    per_call = [row["tokens_per_call"] for row in found["rows"] if row["workload"] == "xsum-nucleus"]
    assert [per_call[k] for k in (0, 1, 2, 3, 5, 7)] == [1, 2, 3, 4, 6, 8]  # the target as its own draft never misses
    assert re.search(r"^ +7 +[\d.]+ +[\d.]+ +1\.00 ", out, re.MULTILINE)
    assert "xsum-greedy" not in out
    assert Path("out/report.html").read_text().count("<svg") == 3 + 2 * 2  # each cost plot has a form for phones

    def lines(name):
        return [line.get("points").split() for line in ElementTree.parse(f"out/{name}.svg").iterfind("*/*/{*}polyline")]

    time, accepted, loop = (lines(f"figure1-{name}") for name in ("time", "accepted", "loop"))
    assert lines("figure1") == time + accepted + loop
    assert [len(line) for line in lines("figure1")] == [8] * 6
    heights = [float(point.split(",")[1]) for point in accepted[0]]
    assert heights[0] == heights[3] == heights[7] < heights[4]  # 24 tokens leave K = 4 a short last loop


def test_a_draft_that_cannot_guess_is_not_passed_off_as_speculation(bench, tmp_path):
    short = write_checkpoint(tmp_path / "short", max_position_embeddings=8)
    assert "no guess in 2 of 2 replies" in bench("--paper", "table1", files.problems(), "-d", short).out


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("-d none", "plain decoding is always measured"),
        ("--lookahead 0", "plain decoding is always measured"),
        ("--temperature -1", "temperature"),
        ("--limit 0", "--limit"),
        ("absent.txt", "cannot read absent.txt"),
        ("--paper table2", "table1"),
        ("--paper table1", "name their files"),
        ("--paper table1 bare.jsonl", 'bare.jsonl, line 1: it has no "summary"'),
        ("--paper figure1 --temperature 1", "drop --temperature"),
        ("--paper figure1 --lookahead 2", "drop --lookahead"),
        ("--paper figure1 -d self -d lookup", "one draft"),
        ("--run-generated-code", "HumanEval"),
        ("--output bare.jsonl/inside", "not a folder"),
        ("", "no such folder"),
    ],
)
def test_mistakes_are_refused_before_the_model_is_opened(bench, arguments, cause):
    bare = files.write("bare.jsonl", [{"document": "No summary."}])
    status, out, err = bench("-m", "./absent", *arguments.split())
    assert (status != 0, out, err.count("\n")) == (True, "", 1)
    assert cause in err
    assert list(Path().iterdir()) == [bare]


def test_a_missing_extra_is_named_before_the_model_is_opened(bench, monkeypatch):
    monkeypatch.setitem(sys.modules, "rouge_score", None)
    assert 'pip install ".[bench]"' in bench("--paper", "table1", files.articles(), "-m", "./absent").err
    assert bench(files.articles()).status == 0


@pytest.mark.parametrize(
    ("prompt", "flags", "cause"),
    [
        ("x" * 2000, "", "mine.jsonl, line 2: the prompt has"),
        ("x" * 900, "--paper figure1 -d lookup --max-tokens 128", "line 2: .* lower --max-tokens"),
        ("x", "--paper table1", "XSum and HumanEval files only"),
        ([{"content": "x"}], "", "line 2: .*needs a role"),
        ("x", "--paper figure1", "name one with -d"),
    ],
)
def test_what_does_not_suit_the_model_is_refused_before_any_measuring(bench, prompt, flags, cause):
    status, _, err = bench(files.write("mine.jsonl", ["fine", prompt]), *flags.split())
    assert status == 1
    assert re.search(cause, err)
    assert not Path("out").exists()

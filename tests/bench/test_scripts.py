"""The scripts in benchmarks/ use private names, so they are run here, on a tiny model and without llama.cpp."""

import json
import re
import subprocess
import sys
from argparse import Namespace
from itertools import pairwise
from pathlib import Path

import pytest

from benchmarks.conversation import turns
from benchmarks.workloads import requests_for
from tests.bench import files
from tests.support.checkpoints import write_checkpoint


def run_script(name, *arguments):
    command = [sys.executable, "-m", f"benchmarks.{name}", *map(str, arguments)]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.fixture
def data(tmp_path):
    files.articles(24).rename("xsum.jsonl")
    return tmp_path


def test_the_race_gives_a_lead_with_an_interval_over_the_same_replies(model, draft, data):
    flags = ["--workloads", "summary", "--prompts", 3, "--max-tokens", 24, "--threads", 1]
    table = run_script("race", data, "--model", model, "--draft", draft, *flags)
    assert re.search(r"\| summary \| Foredraft, plain \| [\d.]+ \| [\d.]+x \(.+\) \| [\d.]+ \| 3 of 3 \|", table)


def test_throughput_is_compared_with_a_server_that_does_not_speculate(model, data):
    flags = ["--workload", "summary", "--clients", 4, "--max-tokens", 4, "--threads", 1]
    assert re.search(
        r"\| 4 \| Foredraft, plain \| [\d.]+ \| [\d.]+x", run_script("throughput", data, "--model", model, *flags)
    )


def test_passes_are_timed_beside_a_read_of_the_weights_and_a_draft_step(model, draft):
    lines = run_script("passes", "--model", model, "--draft", draft, "--rows", 5, "--repeats", 2).splitlines()
    names = [line[:25].strip() for line in lines[1:]]
    assert names == ["reading the weights", "scoring 1", "scoring 5", "a draft step", "prefill, a token"]


def test_peak_memory_is_measured(model):
    assert (
        float(re.search(r"Peak memory ([\d.]+) GB", run_script("memory", "-m", model, "-d", "lookup", "--runs", 1))[1])
        > 0
    )


def test_tuning_uses_none_of_the_reported_prompts_and_thinking_can_be_turned_off(data):
    def prompts(tuning):
        flags = Namespace(data=data, tuning=tuning, max_tokens=None, no_think=True, no_stops=False)
        requests = requests_for("summary", 8, lambda chat, chat_template_kwargs: (chat, chat_template_kwargs), flags)
        assert all(each.prompt[1] == {"enable_thinking": False} and each.temperature == 0 for each in requests)
        return {each.prompt[0][0]["content"] for each in requests}

    assert len(prompts(False) | prompts(True)) == 16


def test_an_agents_turns_each_add_to_the_last_and_its_edits_are_small():
    script = turns()
    assert len(script) == 8
    for turn, following in pairwise(script):
        assert following.messages[: len(turn.messages) + 1] == [*turn.messages, turn.scripted]
    for turn in (turn for turn in script if turn.is_edit):
        content = json.loads(turn.scripted["tool_calls"][0]["function"]["arguments"])["content"]
        files = [message["content"] for message in turn.messages if message["role"] == "tool"]
        assert 1 <= min(len(set(content.splitlines()) - set(file.splitlines())) for file in files) <= 3


def test_an_agents_second_turn_reads_only_what_is_new(tmp_path):
    model = write_checkpoint(tmp_path / "long", max_position_embeddings=16384)
    tables = run_script("agent", "--model", model, "--draft", "lookup", "--turns", 2, "--rounds", 1, "--threads", 1)
    assert re.search(r"\| Foredraft, plain \| [\d.]+ \| [\d.]+x \| \d+ \| \d+ \| 1 of 2 \| 2 of 2 \|", tables)
    read = re.findall(r"Tokens read \| (\d+) \| (\d+) \|", tables)
    assert [int(second) < int(first) / 3 for first, second in read] == [True, True]
    assert "Tokens a pass | 1.0 | 1.0 |" in tables

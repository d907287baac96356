"""The scripts in benchmarks/ use private names, so they are run here, on a tiny model and without llama.cpp."""

import re
import subprocess
import sys
from argparse import Namespace
from pathlib import Path

import pytest

from benchmarks.workloads import requests_for
from tests.bench import files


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

import dataclasses
import inspect
import json
import re

import pytest

from foredraft import LLM, __version__
from foredraft.cli.flags import ModelFlags
from foredraft.cli.report import LOWEST_LOGPROB, json_line, summary
from foredraft.cli.values import size
from foredraft.results import Result, Stats, TokenLogprob
from tests.support.checkpoints import CHAT_TEMPLATE, write_checkpoint

HELLO = [{"role": "user", "content": "hello"}]
SHORT = ("--seed", 1, "--max-tokens", 24, "--threads", 1)
SAME = {"seed": 1, "max_tokens": 24, "temperature": 0.7}


@pytest.fixture
def generate(cli, model):
    return lambda *arguments, **keywords: cli("generate", "-m", model, *SHORT, *arguments, **keywords)


def test_stdout_is_exactly_the_text_and_stderr_ends_with_the_figures(generate, llm, draft):
    status, out, err = generate("hello", "-d", draft)
    assert (status, out) == (0, llm.generate(HELLO, **SAME).text)
    assert re.search(r"tokens/s, \d+% of drafted tokens accepted, [\d.]+ tokens per target call", err.splitlines()[-1])


def test_every_source_of_a_prompt(generate, tmp_path):
    (tmp_path / "prompt.txt").write_bytes("héllo\r\nworld\r\n".encode("utf-16"))
    expected = generate("héllo\nworld").out
    assert expected != generate("héllo").out
    assert generate("--file", tmp_path / "prompt.txt").out == expected
    for arguments in ([], ["-"], ["-f", "-"]):
        assert generate(*arguments, stdin="héllo\nworld\n".encode()).out == expected


def test_a_file_or_a_pipe_follows_the_argument(generate, tmp_path):
    (notes := tmp_path / "notes.txt").write_text("rain\n")
    expected = generate("Summarise\n\nrain").out
    assert expected not in (generate("Summarise").out, generate("rain").out)
    assert generate("Summarise", "--file", notes).out == expected
    assert generate("Summarise", "--file", "-", stdin=b"rain\n").out == expected
    assert generate("-", "--file", notes, stdin=b"Summarise\n").out == expected
    assert generate("-", "--file", "-", stdin=b"Summarise\n\nrain").out == expected


@pytest.mark.parametrize(
    ("flags", "prompt"),
    [
        (["--raw"], "hello"),
        (["--system", "be brief"], [{"role": "system", "content": "be brief"}, *HELLO]),
        (["--system", "be brief", "--raw"], "be brief\n\nhello"),
    ],
)
def test_prompt_flags(generate, llm, flags, prompt):
    result = json.loads(generate("hello", "--json", "--prompt-logprobs", 0, *flags).out)
    assert [entry["token_id"] for entry in result["prompt_logprobs"][1:]] == llm.tokenize(prompt)[1:]


def test_template_variables(cli, tmp_path):
    check = "{{ raise_exception(enable_thinking ~ ' ' ~ mood) }}"
    folder = write_checkpoint(tmp_path, chat_template=check + CHAT_TEMPLATE)
    outcome = cli("generate", "hi", "-m", folder, "--no-think", "--chat-template-kwargs", '{"mood": "calm"}')
    assert outcome.status == 1
    assert outcome.err.endswith("False calm\n")


def test_reasoning_effort_reaches_the_template(cli, tmp_path):
    folder = write_checkpoint(tmp_path, chat_template="{{ raise_exception(reasoning_effort) }}")
    assert cli("generate", "hi", "-m", folder, "--reasoning-effort", "low").err.endswith(" low\n")


def test_a_thought_that_the_template_opens_ends_at_its_budget(cli, tmp_path):
    folder = write_checkpoint(tmp_path, chat_template=CHAT_TEMPLATE + "{{ '<think>' if add_generation_prompt }}")
    flags = ("--max-reasoning-tokens", 3, "--logit-bias", "70=99", "--reasoning-format", "separate", "--regex", "Yes")
    _, out, err = cli("generate", "hi", "-m", folder, *SHORT, *flags)
    assert out == "Yes" and "ccc" in err.splitlines()


def test_a_suffix_needs_a_model_that_fills_in(generate):
    status, _, err = generate("def f(", "--suffix", "):")
    assert status == 1 and "fill" in err.splitlines()[-1]


def test_a_model_without_a_template_runs_raw_with_a_notice(cli, llm, tmp_path):
    _, out, err = cli("generate", "hello", "-m", write_checkpoint(tmp_path, chat_template=False), *SHORT)
    assert out == llm.generate("hello", **SAME).text
    assert "no chat template" in err


@pytest.mark.parametrize(
    ("flags", "keywords"),
    [
        ("--temperature 0", {"temperature": 0}),
        ("--top-k 2", {"top_k": 2}),
        ("--top-p 0.2", {"top_p": 0.2}),
        ("--min-p 0.8", {"min_p": 0.8}),
        ("--repetition-penalty 0.3", {"repetition_penalty": 0.3}),
        ("--presence-penalty -5", {"presence_penalty": -5}),
        ("--frequency-penalty -5", {"frequency_penalty": -5}),
        ("--logit-bias 70=50 --logit-bias 71=50", {"logit_bias": {70: 50, 71: 50}}),
        ("--logit-bias 1=99 --min-tokens 3", {"logit_bias": {1: 99}, "min_tokens": 3}),
        ("--logit-bias 1=99 --ignore-eos", {"logit_bias": {1: 99}, "ignore_eos": True}),
        ("--logit-bias 70=99 --stop-token-ids 70", {"logit_bias": {70: 99}, "stop_token_ids": [70]}),
        ("--logit-bias 70=99 --stop zz --stop ccc", {"logit_bias": {70: 99}, "stop": ["zz", "ccc"]}),
    ],
)
def test_sampling_flags_reach_the_model(generate, llm, flags, keywords):
    result = json.loads(generate("hello", "--json", *flags.split()).out)
    assert result["token_ids"] == llm.generate(HELLO, **SAME | keywords).token_ids
    assert result["token_ids"] != llm.generate(HELLO, **SAME).token_ids


def test_a_schema_or_a_pattern_constrains_the_reply(generate, tmp_path):
    schema = '{"enum": ["left", "right"]}'
    (tmp_path / "schema.json").write_text(schema, "utf-16")
    for flags in (["--json-schema", schema], ["--json-schema-file", tmp_path / "schema.json"]):
        assert generate("hi", *flags).out in ('"left"', '"right"')
    assert generate("hi", "--regex", "up|down").out in ("up", "down")
    for flag, name in ("--json-schema", "json_schema"), ("--regex", "regex"):
        status, out, err = generate("hi", flag, "(")
        assert (status, out) == (1, "")
        assert re.fullmatch(f"error: .*{name}.*", err.splitlines()[-1])


def test_a_prediction_and_the_cache_leave_the_text_alone(generate, tmp_path):
    (tmp_path / "guess.txt").write_text("a guess")
    expected = generate("hello").out
    for flags in (["--prediction", "a guess"], ["--prediction-file", tmp_path / "guess.txt"], ["--no-use-cache"]):
        assert generate("hello", *flags)[:2] == (0, expected)


def test_the_checkpoints_temperature_beats_the_fallback(cli, llm, tmp_path):
    folder = write_checkpoint(tmp_path, generation_config={"do_sample": True, "temperature": 3.0})
    assert cli("generate", "hello", "-m", folder, *SHORT).out == llm.generate(HELLO, **SAME | {"temperature": 3}).text


def test_model_flags_are_the_arguments_of_llm():
    arguments = set(inspect.signature(LLM).parameters) - {"tokenizer"}  # which goes with a model that is already loaded
    assert {field.name for field in dataclasses.fields(ModelFlags)} == arguments


def test_json_is_one_line_with_the_results_fields(generate, llm):
    out = generate("hello", "--json", "--logprobs", 2).out
    result, expected = json.loads(out), llm.generate(HELLO, **SAME, logprobs=2)
    assert out.count("\n") == 1
    assert list(result) == [field.name for field in dataclasses.fields(Result)]
    assert result["text"] == expected.text
    assert [entry["logprob"] for entry in result["logprobs"]] == [entry.logprob for entry in expected.logprobs]


def test_minus_infinity_is_valid_json():
    logprob = TokenLogprob(5, float("-inf"), {5: float("-inf")})
    line = json_line(Result("", [5], "stop", [logprob], [None, logprob], Stats()))
    assert json.loads(line)["logprobs"] == [{"token_id": 5, "logprob": LOWEST_LOGPROB, "top": {"5": LOWEST_LOGPROB}}]


def test_the_figures():
    stats = Stats(new_tokens=25, target_calls=10, drafted=40, accepted=16, prefill_seconds=0.5, decode_seconds=2)
    assert summary(Result("", [], "length", None, None, stats), first_round=5) == (
        "25 tokens (limit reached), 10.0 tokens/s, 40% of drafted tokens accepted, 2.50 tokens per target call, "
        "first token in 0.50 s"
    )
    assert summary(Result("", [], "stop", None, None, Stats()), 0).startswith("0 tokens, 0.0 tokens/s, no drafts")


def test_show_drafts_marks_each_token_by_origin(generate, model, draft):
    letters = dict.fromkeys(range(68, 94), 50)
    biases = [f"--logit-bias={token}={bias}" for token, bias in letters.items()]
    _, out, err = generate("hello", "-d", draft, "--lookahead", 2, "--show-drafts", *biases)
    with LLM(model, draft=draft, lookahead=2, threads=1) as llm:
        deltas = list(llm.stream(HELLO, **SAME, logit_bias=letters))
    forms = {"accepted": "{}", "corrected": "[[{}]]", "bonus": "<<{}>>"}
    pairs = [pair for delta in deltas for pair in zip(delta.origins, delta.text, strict=True)]
    assert {origin for origin, _ in pairs} == set(forms)
    assert out == "".join(forms[origin].format(letter) for origin, letter in pairs)
    assert "[[corrected]]" in err


def test_show_drafts_keeps_text_that_lags_its_tokens(generate, draft):
    flags = ("hello", "-d", draft, "--max-tokens", 150, "--ignore-eos", "--temperature", 3)
    text = generate(*flags).out
    stop = text[80:90]
    marked = generate(*flags, "--show-drafts", "--stop", stop).out
    assert re.sub(r"[][<>]", "", marked) == re.sub(r"[][<>]", "", text[: text.index(stop)])


@pytest.mark.parametrize(
    ("arguments", "status", "expected"),
    [
        (["hi", "--nonsense"], 2, "--nonsense"),
        (["hi", "there"], 2, "there"),
        (["hi", "--top-k", "many"], 2, "--top-k"),
        (["hi", "--lookahead", "far"], 2, "--lookahead"),
        (["hi", "--cache-bytes", "2 parsecs"], 2, "--cache-bytes"),
        (["hi", "--logit-bias", "7"], 2, "ID=X"),
        (["hi", "--chat-template-kwargs", "[]"], 2, "JSON object"),
        (["hi", "--file", "-"], 1, "standard input is empty"),
        (["hi", "--json-schema", "{}", "--json-schema-file", "x"], 2, "not both"),
        (["hi", "--prediction", "a", "--prediction-file", "x"], 2, "not both"),
        (["hi", "--json", "--show-drafts"], 2, "not both"),
        (["hi", "--raw", "--no-think"], 2, "drop --raw"),
        (["hi", "--raw", "--reasoning-effort", "low"], 2, "drop --raw"),
        (["hi", "--suffix", "x", "--no-think"], 2, "drop --suffix"),
        (["hi", "--no-think", "--reasoning-effort", "low"], 2, "not both"),
        (["hi", "--reasoning-effort", "lots"], 1, "low, medium, high"),
        (["hi", "--reasoning-format", "apart"], 1, "inline, separate"),
        (["hi", "--max-reasoning-tokens", "-1"], 2, "--max-reasoning-tokens"),
        (["hi", "--continue-final-message"], 2, "for a file of prompts"),
        (["hi", "--prompt-field", "q"], 2, "for a file of prompts"),
        (["hi", "--logprobs", "1"], 2, "add --json"),
        (["hi", "--temperature", "-1"], 1, "temperature"),
        (["hi", "--top-p", "nan"], 1, "top_p"),
        (["--file", "no\nsuch\x1b[0m"], 1, r"cannot read no such\x1b[0m"),
        (["--file", "."], 1, "cannot read"),
        (["\udcff"], 1, "not valid UTF-8"),
        ([" \n"], 1, "empty"),
        ([], 1, "empty"),
    ],
)
def test_mistakes_are_one_line_and_found_before_loading(cli, tmp_path, arguments, status, expected):
    outcome = cli("generate", "-m", tmp_path, *arguments)  # an empty folder, which would be an error of its own
    assert outcome[:2] == (status, "")
    assert re.fullmatch(f"error: .*{re.escape(expected)}.*\n", outcome.err)


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [(["x" * 300], "256"), (["hi", "--weights", "int3"], "int3"), (["hi", "--logit-bias", "300=1"], "299")],
)
def test_errors_from_the_library_are_one_line(generate, arguments, expected):
    outcome = generate("-d", "none", "--backend", "native", *arguments)
    assert outcome[:2] == (1, "")
    assert re.fullmatch(f"error: (?!unexpected).*{expected}.*\n", outcome.err)


@pytest.mark.parametrize(
    ("text", "expected"),
    [("4096", 4096), ("2GB", 2 * 10**9), ("1.5 g", 15 * 10**8), ("512MiB", 2**29), ("10b", 10), ("1.1kB", 1100)],
)
def test_sizes(text, expected):
    assert size(text) == expected


def test_version_and_help(cli):
    assert cli("--version") == (0, f"foredraft {__version__}\n", "")
    assert "generate" in cli().out
    assert cli("dance").status == 2

import os
import signal
import time

import pytest

from foredraft.cli.flags import ModelFlags
from foredraft.files.journal import Journal
from tests.bulk.jobs import CHAT, SYSTEM, user
from tests.cli.processes import PATIENCE, Child


@pytest.fixture
def alone(llm):
    return lambda *prompts: [llm.generate(p, seed=1, max_tokens=8, temperature=0.7).token_ids for p in prompts]


def test_every_kind_of_prompt_gives_what_it_would_alone(job, alone, draft):
    job.write("One", [9, 10], CHAT, b"", {"id": "a", "prompt": "Two"}, {"id": 0, "messages": CHAT}, {"prompt": [11]})
    status, out, err = job.run("-d", draft, "--batch-size", 2)
    assert (status, out) == (0, "") and "6 of 6 done" in err
    assert job.column("token_ids") == alone(user("One"), [9, 10], CHAT, user("Two"), CHAT, [11])
    assert job.column("line") == [1, 2, 3, 5, 6, 7]
    assert job.column("id") == [None, None, None, "a", 0, None]
    assert job.column("version") == [1] * 6
    assert set(job.files()) == {"in.jsonl", "out.jsonl"}
    assert job.output.stat().st_mode == job.input.stat().st_mode


def test_the_system_message_goes_where_there_is_none(job, alone):
    own = [{"role": "system", "content": "Rhyme"}, *CHAT]
    job.write("One", CHAT, own, [9])
    job.run("--system", SYSTEM["content"])
    assert job.column("token_ids") == alone([SYSTEM, *user("One")], [SYSTEM, *CHAT], own, [9])


def test_raw_text_from_standard_input(job, alone):
    assert job.run("--raw", "--input", "-", "--logprobs", 2, stdin="One\r\n\r\nTwo\r\n".encode("utf-16")).status == 0
    assert job.column("token_ids") == alone("One", "Two")
    assert len(job.column("logprobs")[0][0]["top"]) == 2


BAD_LINES = [
    (b'{"prompt": "cut', "not valid JSON"),
    ({"id": 7, "question": "Why"}, "its fields are ['id', 'question']"),
    ({"prompt": "a", "messages": CHAT}, "both"),
    ({"messages": "Hello"}, "a list of objects"),
    ({"messages": [{"content": "Hello"}]}, "needs a role"),
    (b'{"id": NaN, "prompt": "a"}', "the id is nan"),
    (["a", "b"], "one prompt a line"),
    ([9, 10**6], "has id 1000000"),
    ({"prompt": None}, "is null"),
    (None, "give a string"),
    ("", "empty"),
    (" ", "empty"),
    ("\ud800", "surrogate"),
    ("word " * 300, "the context holds 256"),
]


def test_bad_lines_are_reported_and_cost_no_other(job, alone):
    job.write("One", *(line for line, _ in BAD_LINES), "Two")
    status, _, err = job.run()
    assert status == 1 and f"2 of {len(BAD_LINES) + 2} done, {len(BAD_LINES)} failed" in err
    first, *errors, last = job.column("error")
    assert first is last is None and job.column("id")[2] == 7
    for number, (error, (_, cause)) in enumerate(zip(errors, BAD_LINES, strict=True), 2):
        assert cause in error and f"error: line {number}: {error}\n" in err
    assert [ids for ids in job.column("token_ids") if ids] == alone(user("One"), user("Two"))


def test_fields_that_are_ignored_are_named(job):
    job.write({"prompt": "One", "temperature": 0})
    assert "ignored: ['temperature']" in job.run().err


def test_a_spreadsheet_gives_what_its_prompts_would_alone(job, alone):
    sheet = job.folder / "sheet.csv"
    sheet.write_text('sep=;\nId;Question;Notes\n7;"One;\ntwo";x\n;;\n8;;x\n9;Three\n', "utf-16", newline="\r\n")
    assert "--prompt-field" in job.run("--input", sheet).err
    status, _, err = job.run("--input", sheet, "--prompt-field", "question")
    assert status == 1 and "line 6: the prompt is empty" in err and "ignored: ['Notes']" in err
    assert (job.column("id"), job.column("line")) == (["7", "8", "9"], [3, 6, 7])
    assert job.column("token_ids")[::2] == alone(user("One;\ntwo"), user("Three"))


def test_prompt_field_in_json(job, alone):
    job.write({"text": "One", "prompt": "Other"}, {"text": CHAT}, {"prompt": "Other"})
    assert "ignored: ['prompt']" in job.run("--prompt-field", "text").err
    assert job.column("token_ids")[:2] == alone(user("One"), CHAT)
    assert 'it has no "text"' in job.column("error")[2]


def test_a_final_message_is_continued(job, llm):
    job.write(CHAT[:2])
    job.run("--continue-final-message")
    assert job.column("prompt_tokens") == [
        llm.generate(CHAT[:2], continue_final_message=True, max_tokens=1).stats.prompt_tokens
    ]
    assert job.column("prompt_tokens")[0] < len(llm.tokenize(CHAT[:2]))


def test_a_thought_is_given_apart_from_the_answer(job):
    job.write("One")
    job.run("--regex", "<think>Hmm</think>Yes", "--max-tokens", 40)
    assert [job.column(name) for name in ("text", "reasoning", "content")] == [
        ["<think>Hmm</think>Yes"],
        ["Hmm"],
        ["Yes"],
    ]


def test_a_second_run_does_only_what_is_missing(job, monkeypatch):
    seed = job.command.index("--seed")
    del job.command[seed : seed + 2]
    job.command += ["--temperature", 5, "--ignore-eos"]
    job.write("One", b"{", "One")
    assert job.run().status == 1
    first, _, repeat = job.column("token_ids")
    assert first != repeat

    job.write("New", "One", "Mended", "One")
    status, _, err = job.run("-d", "lookup")
    assert status == 0 and "4 of 4 done (2 earlier), 4 reached the token limit" in err and "16 tokens" in err
    assert job.column("token_ids")[1::2] == [first, repeat]

    before = job.files()
    monkeypatch.delattr(ModelFlags, "load")
    assert job.run().status == 0 and job.files() == before


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGINT])
def test_a_run_that_is_killed_resumes_to_the_same_file(job, how):
    job.write(b"{ bad", *(f"Prompt {number}" for number in range(60)))
    job.command += ["--max-tokens", 40, "--ignore-eos"]
    with Child(*job.command, "--batch-size", 3) as child:
        deadline = time.monotonic() + PATIENCE
        while not job.journal.exists() or job.journal.read_bytes().count(b"\n") < 3:
            assert time.monotonic() < deadline and child.process.poll() is None
            time.sleep(0.001)
        child.process.send_signal(how)
        assert child.wait() == (130 if how == signal.SIGINT else -how)
    assert not job.output.exists()
    with job.journal.open("ab") as journal:
        journal.write(b'{"text": "cut sh')

    assert "other settings (seed)" in job.run("--seed", 2).err
    assert "Resuming" in job.run().err
    resumed = job.files()
    job.output.unlink()
    assert "Resuming" not in job.run().err
    assert job.files() == resumed


def test_a_terminal_shows_a_bar(job):
    job.write("One", "Two")
    with Child(*job.command, terminal=["stderr"]) as child:
        screen = child.read()
    assert b"Generating" in screen and b"2 of 2 done" in screen


@pytest.mark.parametrize("content", [b"My notes", b'{"version": 1, "name": "x"}\n', b'{"version": 2, "line": 1}\n'])
@pytest.mark.parametrize("name", ["out.jsonl", "out.jsonl.journal"])
def test_an_unrelated_file_is_left_alone(job, name, content):
    job.write("One")
    (job.folder / name).write_bytes(content)
    before = job.files()
    status, _, err = job.run()
    assert status == 1 and f"{name} exists and is not" in err and job.files() == before


def test_results_of_other_prompts_or_settings_are_left_alone(job):
    job.write("One", "Two")
    job.run()
    results = job.output.read_bytes()
    assert "other prompts or settings" in job.run("--temperature", 0).err
    assert "other prompts or settings" in job.run("--backend", "transformers").err
    job.write("One", "Three")
    assert "other prompts or settings" in job.run().err
    assert job.output.read_bytes() == results


def test_a_file_that_appears_during_the_run_is_left_alone(job, monkeypatch):
    load = ModelFlags.load
    monkeypatch.setattr(ModelFlags, "load", lambda flags: job.output.write_text("My notes") and load(flags))
    job.write("One")
    assert job.run().status == 1 and job.output.read_text() == "My notes"
    job.output.unlink()
    assert "1 of 1 done (1 earlier)" in job.run().err


@pytest.mark.parametrize("link", [os.link, os.symlink])
def test_the_input_is_never_the_output(job, link):
    job.write("One")
    link(job.input, job.output)
    status, _, err = job.run()
    assert status == 2 and "is the input file" in err and job.input.read_text() == '"One"'


def test_a_pipe_is_no_output(job):
    job.write("One")
    reading, writing = os.pipe()
    with os.fdopen(reading), os.fdopen(writing, "w"):
        assert "not an ordinary file" in job.run("--output", f"/dev/fd/{writing}").err


def test_a_second_run_at_the_same_time_is_refused(job):
    job.write("One")
    with Journal(job.journal, "generate", {}):
        assert "another run is using" in job.run().err
        assert job.journal.exists()


@pytest.mark.parametrize(
    ("flags", "status", "message"),
    [
        (["Hello"], 2, "not both"),
        (["--show-drafts"], 2, "for one prompt"),
        (["--batch-size", 0], 2, "--batch-size"),
        (["--output", "-"], 2, "must be a file"),
        (["--output", "."], 1, "not an ordinary file"),
        (["--output", "absent/out"], 1, "no such folder"),
        (["--input", "absent"], 1, "cannot read absent"),
        (["-m", "./absent"], 1, "no such folder"),
    ],
)
def test_a_mistake_gets_one_line_and_leaves_nothing_behind(job, flags, status, message, monkeypatch):
    monkeypatch.chdir(job.folder)
    job.write("One")
    outcome = job.run(*flags)
    assert outcome.status == status and message in outcome.err and outcome.err.count("\n") == 1
    assert set(job.files()) == {"in.jsonl"}


@pytest.mark.parametrize("flag", ["--input", "--output"])
def test_input_and_output_go_together(cli, flag):
    assert "needs both --input and --output" in cli("generate", flag, "file").err


def test_a_run_that_read_a_table_as_lines_resumes(job):
    lines = ["id,prompt", "1,Rain", "2,Sun"]
    job.write(*lines[:2])  # as JSON strings, which gives the results that plain lines once had
    job.run()
    begun = job.column("key")
    (table := job.folder / "in.txt").write_text("\n".join(lines))
    err = job.run("--input", table).err
    assert "one prompt a line" in err and "2 of 3 are done already" in err and job.column("key")[:2] == begun

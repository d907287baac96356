"""Describes the public surface, and records what a release looked like and wrote.

To record a release, run this file from the root of that release's checkout, with the folder to write to:

    PYTHONPATH=src:. python path/to/record.py FOLDER
"""

import dataclasses
import inspect
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
from contextlib import closing
from pathlib import Path

import foredraft
from foredraft.cli.app import _parser
from tests.server.servers import CHAT, COMPLETIONS, HELLO, Command
from tests.support.checkpoints import write_checkpoint

# Stored files name a Hub model by its id and a folder by its path, so only the first can be read on another machine.
MODEL = "release/tiny"
# Token ids, so that nothing depends on the test tokenizer.
PROMPTS = [{"id": f"q{number}", "prompt": [10 + number, 20, 30, 20, 30]} for number in range(4)]
BULK = ["generate", "--input", "prompts.jsonl", "--output", "replies.jsonl", "--seed", "1", "--logprobs", "1"]
BENCH = ["bench", "prompts.jsonl", "--output", "bench", "-d", "lookup", "-d", "self"]

NEUTRAL_OPTIONS = {
    **{"min_tokens": 0, "temperature": 1, "top_k": 0, "top_p": 1, "min_p": 0, "logit_bias": {}},
    **{"repetition_penalty": 1, "presence_penalty": 0, "frequency_penalty": 0},
    **{"stop": (), "stop_token_ids": (), "ignore_eos": False, "lookahead": "auto", "use_cache": True},
    **dict.fromkeys(["logprobs", "prompt_logprobs", "prediction", "json_schema", "regex", "tools"]),
    "chat_template_kwargs": None,
}
_REQUEST_FIELDS = [
    *("model", "n", "stream", "stream_options", "response_format", "prediction", "max_tokens", "min_tokens", "seed"),
    *("temperature", "top_p", "top_k", "min_p", "presence_penalty", "frequency_penalty", "repetition_penalty"),
    *("logit_bias", "stop", "stop_token_ids", "ignore_eos", "regex", "lookahead", "use_cache", "origins", "logprobs"),
]
_CHAT_FIELDS = ["max_completion_tokens", "top_logprobs", "tools", "tool_choice", "parallel_tool_calls"]
_POSTS = {
    COMPLETIONS: ({"prompt": "Hello", "logprobs": 0}, ["echo", "best_of"]),
    CHAT: ({"messages": HELLO, "logprobs": True, "top_logprobs": 1}, [*_CHAT_FIELDS, "chat_template_kwargs"]),
}


def library_facts(model):
    for name in foredraft.__all__:
        exported = getattr(foredraft, name)
        if isinstance(exported, type) and issubclass(exported, Exception):
            yield from (f"{name} derives from {base.__name__}" for base in exported.__mro__[1:-2])
        elif isinstance(exported, type):
            yield from _signature_facts(name, exported)
            yield from _member_facts(name, exported)
        if dataclasses.is_dataclass(exported):
            yield from (f"{name}.{field.name} is a field" for field in dataclasses.fields(exported))

    with foredraft.LLM(model, draft="lookup", threads=1) as llm:
        with closing(llm.stream("Hello")) as stream:
            yield from _member_facts("LLM.stream()", type(stream))
        expected = llm.generate(HELLO, seed=1, max_tokens=16).token_ids
        for name, value in NEUTRAL_OPTIONS.items():
            if llm.generate(HELLO, seed=1, max_tokens=16, **{name: value}).token_ids == expected:
                yield f"option {name}={value!r} changes nothing"


def _member_facts(owner, kind):
    for name in dir(kind):
        if not name.startswith("_") or name in ("__enter__", "__exit__", "__iter__", "__next__"):
            if inspect.isfunction(member := getattr(kind, name)):
                yield from _signature_facts(f"{owner}.{name}", member)
            elif isinstance(member, property):
                yield f"{owner}.{name} is a property"


def _signature_facts(name, function):
    parameters = [each for each in inspect.signature(function).parameters.values() if each.name != "self"]
    named = [each for each in parameters if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)]
    yield f"{name} needs only ({', '.join(each.name for each in named if each.default is each.empty)})"
    for place, each in enumerate(parameters):
        yield f"{name} takes {each.replace(annotation=each.empty)}"
        if each.kind is each.POSITIONAL_OR_KEYWORD:
            yield f"{name} takes {each.name} at position {place}"


def command_facts():
    root = _parser()
    for name, command in {"foredraft": root, **root.commands}.items():
        yield f"{name} needs only ({', '.join(each.opts[0] for each in command.params if each.required)})"
        for each in command.params:
            values = "no value" if getattr(each, "is_flag", False) else "a value"
            if each.multiple or each.nargs == -1:
                values = "several values"
            flags = each.opts + each.secondary_opts if each.param_type_name == "option" else ["its argument"]
            for flag in flags:
                yield f"{name}: {flag} takes {values}, and defaults to {each.default!r}"
                # 0.1.0 took one model. test_hosting.py checks that the last of several is still the default.
                if (name, each.name) == ("serve", "model"):
                    yield f"{name}: {flag} takes a value, and defaults to {each.default[0]!r}"
                if each.envvar:
                    yield f"{name}: {flag} is read from {each.envvar}"


def server_facts(model):
    with Command(model, "--draft", "lookup") as server:
        yield f"HEAD /health answers {server.fetch('/health', method='HEAD').status}"
        for path in ("/", "/health", "/metrics", "/v1/models", "/v1/models/tiny", "/v1/models/other"):
            yield from _reply_facts(f"GET {path}", server.fetch(path))
        for path, (body, fields) in _POSTS.items():
            body = body | {"max_tokens": 2, "min_tokens": 2, "seed": 1}
            yield from _reply_facts(f"POST {path}", server.fetch(path, body))
            streamed = body | {"stream": True, "stream_options": {"include_usage": True}}
            yield from _reply_facts(f"POST {path}, streamed,", server.fetch(path, streamed))
            for field in [*_REQUEST_FIELDS, *fields]:  # an unknown field is ignored, so a refusal shows that it is read
                if server.fetch(path, body | {field: [[0.5]]}).status == 400:
                    yield f"POST {path} reads {field}"
        for name, kind in re.findall(r"^# TYPE (foredraft:\S+) (\w+)", server.fetch("/metrics").text, re.MULTILINE):
            if not name.endswith("_created"):
                yield f"/metrics has the {kind} {name}"


def _reply_facts(request, response):
    kind = response.headers.get_content_type()
    yield f"{request} answers {response.status} with {kind}"
    events = re.findall(r"^data: (\{.*)", response.text, re.MULTILINE)
    for body in [response.text] if kind == "application/json" else events:
        paths = {re.sub(r"\[\d+\]", "[]", path) for path in leaves(json.loads(body))}
        # The keys of a completion's top_logprobs are tokens.
        yield from (f"{request} gives {path}" for path in paths if "logprobs.top_logprobs[]." not in path)


def leaves(value, path=""):
    """Each plain value in a JSON document, by its path."""
    if not (isinstance(value, dict | list) and value):
        return {path: value}
    step, parts = (".{}", value.items()) if isinstance(value, dict) else ("[{}]", enumerate(value))
    return {place: leaf for key, part in parts for place, leaf in leaves(part, path + step.format(key)).items()}


class Workspace:
    """A folder with the prompts, and a Hub cache that holds MODEL. The command runs there, offline."""

    def __init__(self, folder, seed=0):
        self.folder = Path(folder)
        repository, commit = self.folder / "hub" / f"models--{MODEL.replace('/', '--')}", "1" * 40
        self.snapshot = write_checkpoint(repository / "snapshots" / commit, seed=seed)
        (repository / "refs").mkdir()
        (repository / "refs" / "main").write_text(commit)
        self.write_prompts(PROMPTS)

    def write_prompts(self, prompts):
        (self.folder / "prompts.jsonl").write_text("".join(json.dumps(prompt) + "\n" for prompt in prompts))

    def run(self, arguments, before=""):
        """Run a command, after the Python code `before`, and return its stderr."""
        source = str(Path(foredraft.__file__).parents[1])
        environment = {"HF_HUB_CACHE": str(self.folder / "hub"), "HF_HUB_OFFLINE": "1", "PYTHONPATH": source}
        command = [sys.executable, "-c", f"{before}\nfrom foredraft.cli import main; main()", *arguments]
        command += ["--model", MODEL, "--threads", "1", "--max-tokens", "6"]
        done = subprocess.run(command, cwd=self.folder, env=os.environ | environment, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stderr


def record(destination):
    with tempfile.TemporaryDirectory() as folder:
        workspace = Workspace(folder, seed=7)  # not the tests' seed, so they can tell a kept reply from a new one
        model = workspace.snapshot
        surface = {"library": library_facts(model), "commands": command_facts(), "server": server_facts(model)}
        for name, facts in surface.items():
            (destination / f"{name}.txt").write_text("".join(f"{fact}\n" for fact in sorted(set(facts))))

        workspace.run(BENCH)
        shutil.copy(workspace.folder / "bench" / "journal.jsonl", destination)
        shutil.copy(workspace.folder / "bench" / "results.json", destination)

        workspace.write_prompts(PROMPTS[:2])
        workspace.run(BULK, before="import os, foredraft.bulk as bulk; bulk.Ledger.finish = lambda _: os._exit(0)")
        shutil.copy(workspace.folder / "replies.jsonl.journal", destination)
        workspace.run(BULK)
        shutil.copy(workspace.folder / "replies.jsonl", destination)


if __name__ == "__main__":
    record(Path(sys.argv[1]))

"""The `agent` workload: eight turns of a coding agent, whose system prompt and files are in agent.txt.

The assistant's earlier turns come from this script, not from an engine, so every engine is sent the same requests.
"""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

Message = dict[str, Any]

_FINES, _LOANS = "shelfmark/fines.py", "shelfmark/loans.py"
_REWRITE = "Write {} again with write_file, exactly as it is from the first line to the last, but with {}."
_SHORT_REPLY, _WHOLE_FILE = 48, 448
"""The most tokens for each kind of turn."""


def _tool(name: str, description: str, **parameters: str) -> dict[str, Any]:
    properties = {key: {"type": "string", "description": text} for key, text in parameters.items()}
    schema = {"type": "object", "properties": properties, "required": list(parameters)}
    return {"type": "function", "function": {"name": name, "description": description, "parameters": schema}}


_PATH = "The path, from the root of the repository."
TOOLS = [
    _tool("read_file", "Give the whole text of a file.", path=_PATH),
    _tool(
        "write_file",
        "Replace the whole text of a file, or create the file.",
        path=_PATH,
        content="The complete new text of the file.",
    ),
    _tool("list_folder", "List the files and folders in a folder, one on each line.", path=_PATH),
    _tool(
        "search",
        "Find the lines that match a pattern, and give each with its file and its number.",
        pattern="A regular expression, in Python's syntax.",
        path="The file or folder to search.",
    ),
    _tool("run_tests", "Run pytest, and give its summary with any failures.", path="A file or folder of tests."),
    _tool("show_changes", "Give the changes to a file since the last commit, as a unified diff.", path=_PATH),
]


@dataclass(frozen=True)
class Turn:
    messages: list[Message]
    scripted: Message
    """The reply that later turns have in their history."""
    max_tokens: int

    @property
    def is_edit(self) -> bool:
        return _is_edit(self.scripted)


def called(reply: Message) -> list[str]:
    return [call["function"]["name"] for call in reply.get("tool_calls") or []]


def _is_edit(reply: Message) -> bool:
    return called(reply) == ["write_file"]


def turns() -> list[Turn]:
    messages = _script()
    return [
        Turn(messages[:at], message, _WHOLE_FILE if _is_edit(message) else _SHORT_REPLY)
        for at, message in enumerate(messages)
        if message["role"] == "assistant"
    ]


def _script() -> list[Message]:
    sections = Path(__file__).with_name("agent.txt").read_text().split("=== ")[1:]
    texts = dict(section.split("\n", 1) for section in sections)
    dearer = texts[_FINES].replace("PENCE_A_DAY = 15", "PENCE_A_DAY = 20")
    longer = texts[_LOANS].replace("LOAN_DAYS = 21", "LOAN_DAYS = 28")
    messages: list[Message] = []

    def say(role: str, content: str) -> None:
        messages.append({"role": role, "content": content})

    def call(name: str, result: str, **arguments: str) -> None:
        number, function = f"call{len(messages):05}", {"name": name, "arguments": json.dumps(arguments)}
        calls = [{"id": number, "type": "function", "function": function}]
        messages.append({"role": "assistant", "content": "", "tool_calls": calls})
        messages.append({"role": "tool", "tool_call_id": number, "content": result})

    say("system", texts["system"].strip())
    say("user", f"Read the file {_FINES}, and tell me the fine for one day.")
    call("read_file", texts[_FINES], path=_FINES)
    say("assistant", "The fine is 15 pence a day.")
    say("user", _REWRITE.format(_FINES, "PENCE_A_DAY = 20"))
    call("write_file", f"Wrote {_FINES}.", path=_FINES, content=dearer)
    say("assistant", f"I changed PENCE_A_DAY to 20 in {_FINES}.")
    say("user", f"Read the file {_LOANS}, and tell me how long a loan lasts.")
    call("read_file", texts[_LOANS], path=_LOANS)
    say("assistant", "A loan lasts 21 days.")
    say("user", _REWRITE.format(_LOANS, "LOAN_DAYS = 28"))
    call("write_file", f"Wrote {_LOANS}.", path=_LOANS, content=longer)
    say("assistant", f"I changed LOAN_DAYS to 28 in {_LOANS}.")
    return messages

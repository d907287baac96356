"""The program that renders chat templates, in a process of its own. `sandbox.py` starts it.

It reads one JSON request a line, and answers each with a line of JSON: the outcome and a text. It imports nothing of
Foredraft, so that it starts quickly.
"""

from __future__ import annotations

import json
import resource
import signal
import sys
from datetime import datetime
from functools import lru_cache
from pathlib import Path
from typing import Any, NoReturn

import jinja2
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

_LONGEST_ERROR = 1000


class _GenerationTag(Extension):
    """`{% generation %}` marks the assistant's text for training. For a prompt it only has to render its body."""

    tags = {"generation"}  # noqa: RUF012 - jinja declares it so

    def parse(self, parser: Parser) -> jinja2.nodes.Node:
        line = parser.stream.expect("name:generation").lineno
        return jinja2.nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True), lineno=line)


def _raise_exception(message: object) -> NoReturn:
    raise jinja2.TemplateError(str(message))


def _to_json(
    value: object, ensure_ascii: bool = False, indent: Any = None, separators: Any = None, sort_keys: bool = False
) -> str:
    """The `tojson` filter. Jinja's own sorts keys and escapes HTML, which is not what models were trained on."""
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)


@lru_cache(maxsize=16)
def _compiled(source: str) -> jinja2.Template:
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _GenerationTag]
    )
    environment.filters["tojson"] = _to_json
    environment.globals.update(
        raise_exception=_raise_exception, strftime_now=lambda format: datetime.now().strftime(format)
    )
    return environment.from_string(source)


def _answer(request: bytes) -> str:
    failure = "invalid"
    try:
        source, variables, room, seconds = json.loads(request)
        signal.setitimer(signal.ITIMER_PROF, seconds)  # its signal ends the process, even within one long operation
        template = _compiled(source)
        failure, parts = "refused", []
        for part in template.generate(variables):
            parts.append(part[:room])
            if (room := room - len(part)) <= 0:
                break
        return json.dumps(["text", "".join(parts)])
    except MemoryError:
        return '["memory", ""]'
    except Exception as error:  # a template can fail in any way that an expression can
        return json.dumps([failure, str(error)[:_LONGEST_ERROR]])
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)


def _serve(memory_bytes: int) -> None:
    if sys.platform == "linux":  # macOS does not enforce this limit
        most = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize() + memory_bytes
        inherited, hard = resource.getrlimit(resource.RLIMIT_AS)
        if inherited == resource.RLIM_INFINITY or most < inherited:
            resource.setrlimit(resource.RLIMIT_AS, (most, hard))
    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    for request in sys.stdin.buffer:
        print(_answer(request), flush=True)


if __name__ == "__main__":
    _serve(int(sys.argv[1]))

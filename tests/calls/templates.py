"""A small chat template for each kind of call format."""

from functools import cache

from tests.calls.support import Template

_LIST = "{% if tools %}<|turn|>tools\n{{ tools | tojson }}<|end|>\n{% endif %}"
_BARE_KEYS = (
    "{% macro show(v) %}{% if v is string %}<|q|>{{ v }}<|q|>{% elif v is mapping %}"
    "{{ '{' }}{% for k, w in v | dictsort %}{{ k }}:{{ show(w) }}{{ '' if loop.last else ',' }}{% endfor %}{{ '}' }}"
    "{% elif v is sequence %}[{% for w in v %}{{ show(w) }}{{ '' if loop.last else ',' }}{% endfor %}]"
    "{% else %}{{ v | tojson }}{% endif %}{% endmacro %}"
)
_ELEMENTS = (
    "{% macro show(v) %}{% if v is mapping %}{% for k, w in v.items() %}~<{{ k }}>{{ show(w) }}~</{{ k }}>{% endfor %}"
    "{% elif v is string %}{{ v }}{% elif v is sequence %}{% for w in v %}~<li>{{ show(w) }}~</li>{% endfor %}"
    "{% else %}{{ v | tojson }}{% endif %}{% endmacro %}"
)
_BARE_OR_JSON = "{{ v if v is string else v | tojson }}"


def chat(calls="", preamble=_LIST):
    """A template that writes a turn's calls in this way."""
    return (
        preamble + "{% for message in messages %}<|turn|>{{ message.role + '\n' + message.content }}"
        "{% if message.tool_calls %}" + calls + "{% endif %}<|end|>\n{% endfor %}"
        "{% if add_generation_prompt %}<|turn|>assistant\n{% endif %}"
    )


def each_call(body, between=""):
    head = "{% for call in message.tool_calls %}{% set f = call.function %}"
    return head + body + "{{ '' if loop.last else '" + between + "' }}{% endfor %}"


def _each_argument(body, between=""):
    return "{% for k, v in f.arguments.items() %}" + body + "{{ '' if loop.last else '" + between + "' }}{% endfor %}"


SOURCES = {
    "hermes": chat(each_call("<tool_call>\n{{ f | tojson }}\n</tool_call>", "\n")),
    "whole reply": chat(
        "{% if message.tool_calls | length > 1 %}{{ raise_exception('one at a time') }}{% endif %}"
        + each_call("{{ {'name': f.name, 'parameters': f.arguments} | tojson }}")
    ).replace("+ message.content", "+ ('' if message.tool_calls else message.content)"),
    "list with ids": chat(
        "[CALLS]["
        + each_call(
            "{% if call.id | length != 9 %}{{ raise_exception('nine characters') }}{% endif %}"
            "{{ {'name': f.name, 'arguments': f.arguments, 'id': call.id} | tojson }}",
            ", ",
        )
        + "]"
    ),
    "other keys": chat(
        each_call("<|act|>{{ {'n': loop.index0 | string, 'tool': f.name, 'input': f.arguments} | tojson(indent=2) }}")
    ),
    "name as key": chat("<|calls|>[" + each_call("{{ {f.name: f.arguments} | tojson(true) }}", ", ") + "]<|done|>"),
    "markers": chat(each_call("[CALL]{{ f.name }}[ID]{{ call.id }}[WITH]{{ f.arguments | tojson }}")),
    "numbered": chat(each_call("<|do|>fn.{{ f.name }}:{{ loop.index0 }}<|with|>{{ f.arguments | tojson }}<|done|>")),
    "arguments as text": chat(each_call("<call={{ f.name }}>{{ '' + f.arguments }}</call>")),
    "parameters": chat(
        each_call(
            "<tool_call>\n<function={{ f.name }}>\n"
            + _each_argument(
                "<parameter={{ k }}>\n{{ v if v is string or v is boolean else v | tojson }}\n</parameter>\n"
            )
            + "</function>\n</tool_call>",
            "\n",
        )
    ),
    "key and value": chat(
        each_call(
            "<tool_call>{{ f.name }}"
            + _each_argument("<arg_key>{{ k }}</arg_key><arg_value>" + _BARE_OR_JSON + "</arg_value>")
            + "</tool_call>"
        )
    ),
    "marked types": chat(
        "<calls>"
        + each_call(
            '<run name="{{ f.name }}">'
            + _each_argument('<arg name="{{ k }}" text="{{ (v is string) | tojson }}">' + _BARE_OR_JSON + "</arg>")
            + "</run>"
        )
        + "</calls>"
    ),
    "cdata": chat(
        each_call(
            '<run name="{{ f.name }}">'
            + _each_argument("<arg {{ k }}>{{ '<![CDATA[' + v + ']]>' if v is string and '<' in v else v }}</arg>")
            + "</run>"
        )
    ),
    "quoted values": chat(
        each_call("<run {{ f.name }}>" + _each_argument("<a {{ k }}>{{ v | tojson }}</a>") + "</run>")
    ),
    "elements": chat(each_call("~<run {{ f.name }}>{{ show(f.arguments) }}~</run>"), _ELEMENTS + _LIST),
    "bare keys": chat(each_call("<|call>call:{{ f.name }}{{ show(f.arguments) }}<call|>"), _BARE_KEYS + _LIST),
    "python": chat(
        "<|calls|>["
        + each_call("{{ f.name }}(" + _each_argument("{{ k }}={{ ([v] | string)[1:-1] }}", ", ") + ")", ", ")
        + "]<|done|>"
    ),
    "keywords with JSON": chat(
        "<calls>"
        + each_call("{{ f.name }}(" + _each_argument("{{ k }}={{ v | tojson }}", ", ") + ")", "\n")
        + "</calls>"
    ),
    "channels": (
        "{% if tools %}<|start|>developer<|message|>{{ tools | tojson }}<|end|>{% endif %}"
        "{% for message in messages %}{% if message.tool_calls %}{% set f = message.tool_calls[0].function %}"
        "{% if message.content and message.thinking %}{{ raise_exception('one or the other') }}{% endif %}"
        "<|start|>assistant to=functions.{{ f.name }}<|channel|>commentary json<|message|>{{ f.arguments | tojson }}"
        "<|call|>{% else %}<|start|>{{ message.role }}{{ '<|channel|>final' if message.role == 'assistant' else '' }}"
        "<|message|>{{ message.content }}<|end|>{% endif %}{% endfor %}"
        "{% if add_generation_prompt %}<|start|>assistant{% endif %}"
    ),
}


@cache
def template(kind):
    return Template(SOURCES[kind])

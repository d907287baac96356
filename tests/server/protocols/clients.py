"""The three official clients pointed at a test's server, scripted models for them, and readers of raw streams."""

import json
from contextlib import closing, contextmanager

import anthropic
import ollama
import tokenizers

from foredraft.text import Tokenizer
from tests.server.servers import PATIENCE, serving, strict_json
from tests.server.templates import WEATHER
from tests.support.checkpoints import write_checkpoint

MESSAGES, RESPONSES = "/v1/messages", "/v1/responses"
PREFIX, SUFFIX, MIDDLE = "<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"

THINKER = (
    "{{ bos_token }}"
    "{% if tools %}<|turn|>tools\n{% for tool in tools %}{{ tool.function | tojson }}\n{% endfor %}{% endif %}"
    "{% if reasoning_effort %}<|turn|>effort\n{{ reasoning_effort }}\n{% endif %}"
    "{% if enable_thinking is false %}<|turn|>system\n/no_think\n{% endif %}"
    "{% for message in messages %}"
    "{% if message.role == 'system' and not loop.first %}{{ raise_exception('the system comes first') }}{% endif %}"
    "<|turn|>{{ message.role }}\n"
    "{% if message.role == 'tool' %}{{ message.name }}: {% endif %}"
    "{% if message.reasoning_content %}<think>\n{{ message.reasoning_content }}\n</think>\n\n{% endif %}"
    "{{ message.content }}"
    "{% for call in message.tool_calls %}<tool_call>\n{{ call.function | tojson }}\n</tool_call>{% endfor %}"
    "{{ eos_token }}\n{% endfor %}"
    "{% if add_generation_prompt %}<|turn|>assistant\n{% endif %}"
)

OSLO = {"city": "Oslo", "days": 2}
SCHEMA = WEATHER["function"]["parameters"]
CALLS = [("weather", OSLO), ("clock", {})]


def written(*calls):
    bodies = [json.dumps({"name": name, "arguments": value}) for name, value in calls]
    return "\n".join(f"<tool_call>\n{body}\n</tool_call>" for body in bodies)


def thinking(thought, answer):
    return f"<think>\n{thought}\n</think>\n\n{answer}"


CALLING = thinking("I need both.", "One moment.\n" + written(*CALLS))
ANSWERING = thinking("Now I know.", "Rain at noon.")
LOOP = (
    "<|turn|>user\nWeather?{eos}\n<|turn|>assistant\n"
    + thinking("I need both.", "One moment.")
    + "".join(written(call) for call in CALLS)
    + "{eos}\n<|turn|>tool\nweather: rain{eos}\n<|turn|>tool\nclock: noon{eos}\n<|turn|>assistant\n"
)


def has_whole_loop(parrot):
    """Whether the model's latest prompt held its own thought and calls, and their results."""
    eos = parrot.tokenizer.token_bytes(parrot.tokenizer.eos_token_id).decode()
    return parrot.prompt.endswith(LOOP.replace("{eos}", eos))


def tokenizer_with_tags(folder):
    folder = write_checkpoint(folder, chat_template=THINKER)
    backend = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    backend.add_tokens(["<think>", "</think>", "<tool_call>", "</tool_call>"])
    backend.add_special_tokens([PREFIX, SUFFIX, MIDDLE])
    backend.save(str(folder / "tokenizer.json"))
    return Tokenizer.load(folder, "thinker")


@contextmanager
def with_clients(endpoint, key="unused"):
    """The endpoint, with Anthropic's and Ollama's clients beside OpenAI's."""
    endpoint.anthropic = anthropic.Anthropic(base_url=endpoint.url, api_key=key, max_retries=0, timeout=PATIENCE)
    endpoint.ollama = ollama.Client(endpoint.url, headers={"Authorization": f"Bearer {key}"}, timeout=PATIENCE)
    with closing(endpoint.anthropic), closing(endpoint.ollama):
        yield endpoint


@contextmanager
def served(llm, **settings):
    with serving(llm, **settings) as endpoint, with_clients(endpoint):
        yield endpoint


def named_events(response):
    """The data of each server-sent event, which must be named after its type."""
    assert response.status == 200, response.text
    assert response.headers["Content-Type"].startswith("text/event-stream") and response.text.endswith("\n\n")
    events = []
    for lines in response.text.split("\n\n")[:-1]:
        name, data = lines.split("\n")
        events.append(strict_json(data.removeprefix("data: ")))
        assert name == f"event: {events[-1]['type']}"
    return events


def without_repeats(names):
    return [name for at, name in enumerate(names) if not at or name != names[at - 1]]

"""Scripted models that say what they are told, with chat templates in the styles of the families that think."""

from functools import cache
from unittest import mock

import tokenizers
from tokenizers import decoders, models, pre_tokenizers

from foredraft.text import Tokenizer
from foredraft.text.files import TokenizerFiles
from tests.support import scripted

ASK = [{"role": "user", "content": "Weather?"}]
FORECAST = {
    "type": "function",
    "function": {
        "name": "forecast",
        "parameters": {
            "type": "object",
            "properties": {"days": {"type": "integer", "minimum": 1, "maximum": 7}},
            "required": ["days"],
            "additionalProperties": False,
        },
    },
}
CALL = '<tool_call>\n{"name": "forecast", "arguments": {"days": 3}}\n</tool_call>'
SKY = {"type": "object", "properties": {"sky": {"enum": ["rain", "sun"]}}, "required": ["sky"]}
SKY |= {"additionalProperties": False}


def template(thought="", prompt="", header=""):
    """`thought` writes the reasoning of the assistant's message `m`, and `prompt` ends the generation prompt."""
    return (
        header + "{% if tools %}<|turn|>tools\n{{ tools | tojson }}<|eos|>\n{% endif %}"
        "{% for m in messages %}<|turn|>{{ m.role }}\n{% if m.role == 'assistant' %}" + thought + "{% endif %}"
        "{{ m.content }}{% for call in m.tool_calls %}<tool_call>\n{{ call.function | tojson }}\n</tool_call>"
        "{% endfor %}<|eos|>{{ '\n' }}{% endfor %}"
        "{% if add_generation_prompt %}<|turn|>assistant\n" + prompt + "{% endif %}"
    )


_QWEN_THOUGHT = "{% if m.reasoning_content %}<think>\n{{ m.reasoning_content | trim }}\n</think>\n\n{% endif %}"
_EMPTY_IF_OFF = "{% if enable_thinking is false %}<think>\n\n</think>\n\n"
PLAIN = template()
QWEN = template(_QWEN_THOUGHT, _EMPTY_IF_OFF + "{% endif %}")
OPENS = template(_QWEN_THOUGHT, _EMPTY_IF_OFF + "{% else %}<think>\n{% endif %}")
SMOL = template(prompt=_EMPTY_IF_OFF + "{% endif %}")
GEMMA = template("{% if m.reasoning %}<|channel>thought\n{{ m.reasoning }}\n<channel|>{% endif %}")
UNHEARD_OF = template("{% if m.thought %}<|muse|>{{ m.thought }}<|unmuse|>{% endif %}")
HARMONY = (
    "<|start|>system<|message|>Reasoning: {{ reasoning_effort | default('medium') }}<|end|>"
    "{% if tools %}<|start|>developer<|message|>{{ tools | tojson }}<|end|>{% endif %}{% for m in messages %}"
    "{% if m.thinking %}<|start|>assistant<|channel|>analysis<|message|>{{ m.thinking }}<|end|>{% endif %}"
    "{% if m.tool_calls %}{% set call = m.tool_calls[0].function %}<|start|>assistant to=functions.{{ call.name }}"
    "<|channel|>commentary json<|message|>{{ call.arguments | tojson }}<|call|>{% else %}<|start|>{{ m.role }}"
    "{% if m.role == 'assistant' %}<|channel|>final{% endif %}<|message|>{{ m.content }}<|eos|>{% endif %}"
    "{% endfor %}{% if add_generation_prompt %}<|start|>assistant{% endif %}"
)
THINK = ("<think>", "</think>")
CHANNELS = ("<|start|>", "<|channel|>", "<|message|>", "<|end|>", "<|constrain|>", "<|call|>")
STYLES = {
    "text": {"source": QWEN},
    "added": {"source": QWEN, "added": THINK},
    "special": {"source": QWEN, "special": THINK},
    "opens": {"source": OPENS, "added": THINK},
    "inline": {"source": SMOL, "added": THINK},
    "gemma": {"source": GEMMA, "special": ("<|channel>", "<channel|>")},
    "unheard of": {"source": UNHEARD_OF, "special": ("<|muse|>", "<|unmuse|>")},
    "harmony": {"source": HARMONY, "special": CHANNELS},
}
_AROUND = {
    "opens": ("", "\n</think>\n\n"),
    "gemma": ("<|channel>thought\n", "\n<channel|>"),
    "unheard of": ("<|muse|>", "<|unmuse|>"),
    "harmony": ("<|channel|>analysis<|message|>", "<|end|><|start|>assistant<|channel|>final<|message|>"),
}


def around(style):
    """What a model of that style writes before a thought, and between it and the answer."""
    return _AROUND.get(style, ("<think>\n", "\n</think>\n\n"))


def written(style, thought, answer):
    before, between = around(style)
    return before + thought + between + answer


@cache
def tokenizer(source, added=(), special=()):
    """Bytes, and a few merges, of which some straddle the end of a tag."""
    merges = [("t", "h"), ("i", "n"), ("th", "in"), ("<", "/"), ("Ċ", "Ċ"), (">", "ĊĊ"), (">", "{"), (">", "R")]
    markers = ["<|bos|>", "<|eos|>", "<|turn|>", "<|pad|>"]
    entries = [*markers, *sorted(pre_tokenizers.ByteLevel.alphabet()), *map("".join, merges)]
    backend = tokenizers.Tokenizer(models.BPE({entry: token for token, entry in enumerate(entries)}, merges))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens([*markers, *special])
    backend.add_tokens(list(added))
    return Tokenizer(TokenizerFiles(backend, {"eos_token": "<|eos|>"}, {"default": source}), "speaker")


class Speaker:
    """Recites a reply. If its thought is closed early, it skips to what follows the closing tag."""

    def __init__(self, source=PLAIN, added=(), special=(), wrong=lambda history: len(history) % 5 == 0):
        self.tokenizer = words = tokenizer(source, added, special)
        self.rule = self._recite
        sizes = {"vocab_size": words.vocab_size, "max_context": 4096}

        def guess(history):
            logits = self.rule(history)
            return logits[::-1] if wrong(history) else logits

        ends = {scripted.EOS, words.special_ids.get("<|call|>", scripted.EOS)}
        with mock.patch.object(scripted, "tokenizer", lambda: words):
            target = scripted.ScriptedModel(lambda history: self.rule(history), **sizes)
            self.rig = scripted.Rig(target, scripted.small(guess, **sizes), eos_ids=ends, lookahead=6)
        self.llm = self.rig.llm

    def stream(self, reply, prompt=ASK, **options):
        """`reply` is a text or its ids."""
        self._start = len(self.llm.tokenize(prompt, **options))
        self._reply = tuple(self.tokenizer.encode(reply) if isinstance(reply, str) else reply)
        return list(self.llm.stream(prompt, **{"temperature": 0, "max_tokens": 400, **options}))

    def say(self, reply, prompt=ASK, **options):
        return self.stream(reply, prompt, **options)[-1].result

    def prompt(self, messages=ASK, **options):
        return self.llm.detokenize(self.llm.tokenize(messages, **options), special=True)

    def _recite(self, history):
        said, rest = history[self._start :], None
        if said == self._reply[: len(said)]:
            rest = self._reply[len(said) :]
        else:
            close = self.rig.session._preparer.dialect.thinking.tags.close
            said, reply = (self.llm.detokenize(ids, special=True).partition(close) for ids in (said, self._reply))
            if said[1] and reply[2].startswith(said[2]):
                rest = self.tokenizer.encode(reply[2][len(said[2]) :])
        return scripted.favouring(rest[0] if rest else scripted.EOS, size=self.tokenizer.vocab_size)


def speaker(style, **arguments):
    return Speaker(**STYLES[style], **arguments)


def parse(result):
    return result.reasoning, result.content, [(call.name, call.arguments) for call in result.tool_calls]

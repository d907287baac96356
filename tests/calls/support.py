"""Rendering calls through a template, reading them back, and following a text through their grammar."""

import json
import re
from functools import cache
from itertools import pairwise
from os.path import commonprefix

from llguidance import LLMatcher, LLTokenizer, TokenizerWrapper

from foredraft.chat.calls import CallParser, call_rules, learn_format, shape_chat
from foredraft.chat.templates import ChatTemplates
from foredraft.grammar.schemas import enforceable_schema, with_enforceable_schemas
from foredraft.results import Answer, CallStart

QUESTION = {"role": "user", "content": "Go on."}
_TOKEN = re.compile(
    r"<\|[^<>\s]+\|>|<｜[^<>\s]+｜>|\[[A-Z_]+\]|<\|?\w+\|>|<\|\w+>|</?(?:tool_call|arg_key|arg_value)>|｜DSML｜"
)
_THOUGHT = re.compile(r".*(?:</(?:\w+[:|])?think[^>]*>|<\|END_THINKING\|>|<\|close\|>think<\|sep\|>)", re.DOTALL)


def tool(name, properties=None, *, strict=False, **keywords):
    parameters = {"type": "object", "properties": properties or {}, **keywords}
    return {"type": "function", "function": {"name": name, "parameters": parameters, "strict": strict}}


def turn(calls, content=""):
    functions = [{"name": name, "arguments": arguments} for name, arguments in calls]
    calls = [{"id": f"call_{n}", "type": "function", "function": function} for n, function in enumerate(functions)]
    return {"role": "assistant", "content": content, "tool_calls": calls}


class Template:
    def __init__(self, source, response_template=None):
        self._templates = ChatTemplates({"default": source}, {"bos_token": "<s>", "eos_token": "</s>"}, "the model")
        self.format = learn_format(self.render, response_template)

    def render(self, messages, variables, prompting):
        return self._templates.chat(messages, variables | {"add_generation_prompt": prompting}).render()

    def text(self, messages, tools, prompting=True):
        return self.render(*shape_chat(messages, tools, self.format), prompting)

    def reply(self, calls, tools, content=""):
        """What a model writes after its thought to make these calls, going by the template, without the turn's end."""
        prompt = self.text([QUESTION], tools).rpartition(QUESTION["content"])[2]
        text = self.text([QUESTION, turn(calls, content)], tools, False).rpartition(QUESTION["content"])[2]
        shared = re.sub(r"<[^<>]*$", "", commonprefix([prompt, text]))  # noqa: RUF071
        reply = text.removeprefix(shared).removesuffix(self.format.turn_end).rpartition("<|CHATBOT_TOKEN|>")[2]
        return _THOUGHT.sub("", reply, count=1)


def parsed(call_format, tools, *pieces, cut=False, keep_broken=True, **options):
    """The text, and each call's name and arguments as JSON text."""
    parser, text, calls, broken = CallParser(call_format, tools, **options), "", [], set()
    for number, piece in enumerate(pieces, 1):
        for part in parser.push(piece, last=number == len(pieces), cut=cut):
            if isinstance(part, Answer):
                text += part.text
            elif isinstance(part, CallStart):
                assert part.index == len(calls)
                calls.append((part.name, ""))
            else:
                assert part.index == len(calls) - 1
                calls[-1] = (calls[-1][0], calls[-1][1] + part.text)
                if part.ending == "broken" and not keep_broken:
                    broken.add(part.index)
    return text, [call for index, call in enumerate(calls) if index not in broken]


def read(call_format, tools, reply):
    """The text and the calls, which must be the same whether the reply comes whole or a character at a time."""
    assert parsed(call_format, tools, *reply, "") == parsed(call_format, tools, reply)
    text, calls = parsed(call_format, tools, reply, keep_broken=False)
    return text, [(name, json.loads(arguments)) for name, arguments in calls]


def cut_at(reply, places):
    return [reply[start:end] for start, end in pairwise([0, *sorted(places), None])]


class _Bytes:
    """A vocabulary of single bytes and some special tokens."""

    bos_token_id = None

    def __init__(self, special):
        self.tokens = [bytes([byte]) for byte in range(256)] + [text.encode() for text in (*special, "<end>")]
        self.eos_token_id = len(self.tokens) - 1
        self.special_token_ids = list(range(256, len(self.tokens)))

    def __call__(self, text):
        return list(text)


@cache
def _vocabulary(special):
    return LLTokenizer(TokenizerWrapper(_Bytes(special)))


class Grammar:
    """The grammar of a format's calls. With `markers`, whatever in that text looks like a special token is one."""

    def __init__(self, call_format, tools, markers="", *, required=True, parallel=True, answer=None):
        self._texts = (*sorted(set(_TOKEN.findall(markers))), "<|unused|>")
        self._ids = {text: 256 + index for index, text in enumerate(self._texts)}
        options = {"required": required, "parallel": parallel, "answer": answer, "enforceable": enforceable_schema}
        rules = call_rules(call_format, tools, self._ids, **options) | {"start": "calls_reply"}
        self.source = with_enforceable_schemas("".join(f"{name}: {body}\n" for name, body in rules.items()))
        self._start = LLMatcher(_vocabulary(self._texts), LLMatcher.grammar_from_lark(self.source), log_level=0)
        assert not self._start.is_error(), self._start.get_error()

    def accepts(self, text):
        matcher = self._start.deep_copy()
        for piece in re.split(f"({'|'.join(map(re.escape, self._texts))})", text):
            for token in [self._ids[piece]] if piece in self._ids else piece.encode():
                allowed = matcher.compute_bitmask()[token // 8] >> token % 8 & 1
                assert not matcher.is_error(), matcher.get_error()
                if not allowed:
                    return False
                matcher.consume_token(token)
        return matcher.is_accepting()

    def sample(self, random, longest=600):
        """A random text of the grammar, or None if it is too long. It favours punctuation, which ends things."""
        matcher, text, end = self._start.deep_copy(), b"", 256 + len(self._texts)
        for _ in range(longest):
            mask = int.from_bytes(matcher.compute_bitmask(), "little")
            assert not matcher.is_error(), (text, matcher.get_error())
            allowed = [token for token in range(end + 1) if mask >> token & 1]
            weights = [60 if token > 255 or chr(token) in "\"',<)]}\\\n" else 1 for token in allowed]
            (token,) = random.choices(allowed, weights)
            if token == end:
                return text.decode()
            matcher.consume_token(token)
            text += bytes([token]) if token < 256 else self._texts[token - 256].encode()
        return None

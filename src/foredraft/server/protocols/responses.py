"""OpenAI's `/v1/responses`: its routes, and its replies, whole or as events."""

from __future__ import annotations

import time
from collections.abc import Iterable, Iterator
from functools import partial
from itertools import count
from typing import Any

from fastapi import APIRouter, Response

from foredraft.server.admission import Admission
from foredraft.server.blocks import Block, BlockExchange, packed
from foredraft.server.bodies import Json, encode_json, json_response
from foredraft.server.errors import ApiError
from foredraft.server.fields import unsupported
from foredraft.server.hosting import Hosted
from foredraft.server.protocols.openai import error_body
from foredraft.server.protocols.responses_fields import ID_PREFIX, ResponseFields, found_response, qualified
from foredraft.server.store import Store, Stored

_ITEM_PREFIXES = {"thought": "rs", "answer": "msg", "call": "fc"}
_EVENT_NAMES = {"thought": "reasoning_text", "answer": "output_text", "call": "function_call_arguments"}


def routes(admission: Admission) -> APIRouter:
    router, store = APIRouter(), Store()
    create, counter = partial(ResponseExchange, store=store), partial(count_tokens, store=store)
    router.add_route("/v1/responses", admission.endpoint(ResponseFields, create), ["POST"])
    router.add_route("/v1/responses/input_tokens", admission.endpoint(ResponseFields, counter), ["POST"])

    @router.get("/v1/responses/{name}")
    async def retrieve(name: str, stream: str = "false") -> Response:
        if stream != "false":
            raise unsupported("stream", "a stored response is sent only whole")
        return Response(found_response(store.get(name), name).response, media_type="application/json")

    @router.delete("/v1/responses/{name}")
    async def delete(name: str) -> Response:
        found_response(store.remove(name), name)
        return json_response({"id": name, "object": "response", "deleted": True})

    return router


def count_tokens(fields: ResponseFields, model: Hosted, store: Store) -> Json:
    (choice,) = fields.choices(model, fields.history(store))
    return {"object": "response.input_tokens", "input_tokens": choice.prompt_length}


class ResponseExchange(BlockExchange):
    id_prefix = ID_PREFIX

    def __init__(self, fields: ResponseFields, model: Hosted, store: Store) -> None:
        history = fields.history(store)
        super().__init__(fields.choices(model, history), fields.stream)
        self._store = store
        self._history = encode_json([item.model_dump() for item in history]) if fields.store else None
        self._settings = fields.echo()
        self._packs_thoughts = "reasoning.encrypted_content" in fields.include
        self._numbers = count()
        self._namespaced = {
            qualified(namespace, tool.name): {"namespace": namespace, "name": tool.name}
            for namespace, tool in fields.functions()
            if namespace
        }

    def written(self, events: Iterable[Json]) -> bytes:
        return super().written(each | {"sequence_number": next(self._numbers)} for each in events)

    def opening(self) -> bytes:
        response = self._response("in_progress")
        return self.written({"type": f"response.{name}", "response": response} for name in ("created", "in_progress"))

    def block_started(self, block: Block) -> Iterator[Json]:
        yield {"type": "response.output_item.added", "output_index": block.index, "item": self._item(block, None)}
        if block.kind != "call":
            yield self._about(block, "content_part.added", part=_part(block, ""))

    def block_grew(self, block: Block, text: str) -> Iterator[Json]:
        yield self._about(block, f"{_EVENT_NAMES[block.kind]}.delta", delta=text)

    def block_ended(self, block: Block) -> Iterator[Json]:
        text, done = block.text, f"{_EVENT_NAMES[block.kind]}.done"
        if block.kind == "call":
            yield self._about(block, done, **self._called(block), arguments=text)
        else:
            yield self._about(block, done, text=text)
            yield self._about(block, "content_part.done", part=_part(block, text))
        yield {"type": "response.output_item.done", "output_index": block.index, "item": self._item(block, text)}

    def closing(self) -> bytes:
        response = self.finished()
        return self.written([{"type": f"response.{response['status']}", "response": response}])

    def failure(self, error: ApiError) -> bytes:
        # OpenAI's types put the error's fields in the event itself, but its clients raise only for one called `error`.
        notice = {"type": "error", "code": error.code, "message": str(error), "param": error.param} | error_body(error)
        cause = {"code": "invalid_prompt" if error.status < 500 else "server_error", "message": str(error)}
        return self.written([notice, {"type": "response.failed", "response": self._response("failed", error=cause)}])

    def finished(self) -> Json:
        result, stats = self.results[0], self.results[0].stats
        usage = {
            "input_tokens": stats.prompt_tokens,
            "input_tokens_details": {"cached_tokens": stats.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": stats.new_tokens,
            "output_tokens_details": {"reasoning_tokens": stats.reasoning_tokens},
            "total_tokens": stats.prompt_tokens + stats.new_tokens,
        }
        if result.finish_reason == "length":
            response = self._response("incomplete", usage=usage, incomplete_details={"reason": "max_output_tokens"})
        else:
            response = self._response("completed", usage=usage, completed_at=int(time.time()))
        if self._history is not None:
            self._store.add(self.id, Stored(self._history, encode_json(response)))
        return response

    def _response(self, status: str, **more: Any) -> Json:
        head = {"id": self.id, "object": "response", "created_at": self.created, "status": status}
        output = [self._item(block, block.text) for block in self.blocks]
        if status == "failed" and output:
            output[-1]["status"] = "incomplete"
        blank = dict.fromkeys(("error", "incomplete_details", "completed_at", "usage"))
        return head | self._settings | blank | {"output": output} | more

    def _item(self, block: Block, text: str | None) -> Json:
        """A block as an item of the output. One with no text has only just started."""
        cut = block is self.blocks[-1] and 0 in self.results and self.results[0].finish_reason == "length"
        status = "in_progress" if text is None else "incomplete" if cut else "completed"
        item: Json = {"id": self._item_id(block), "status": status}
        if block.kind == "call":
            call = {"call_id": block.call_id, **self._called(block), "arguments": text or ""}
            return item | {"type": "function_call"} | call
        item["content"] = [] if text is None else [_part(block, text)]
        if block.kind == "answer":
            return item | {"type": "message", "role": "assistant"}
        opaque = {"encrypted_content": packed(text)} if text and self._packs_thoughts else {}
        return item | {"type": "reasoning", "summary": []} | opaque

    def _called(self, block: Block) -> Json:
        return self._namespaced.get(block.name) or {"name": block.name}

    def _item_id(self, block: Block) -> str:
        """It holds the response's id, by which a reference to the item is looked up."""
        return f"{_ITEM_PREFIXES[block.kind]}_{self.id.removeprefix(self.id_prefix)}_{block.index}"

    def _about(self, block: Block, kind: str, **fields: Any) -> Json:
        event: Json = {"type": f"response.{kind}", "item_id": self._item_id(block), "output_index": block.index}
        if block.kind != "call":
            event["content_index"] = 0
        return event | fields | ({"logprobs": []} if kind.startswith("output_text") else {})


def _part(block: Block, text: str) -> Json:
    if block.kind == "thought":
        return {"type": "reasoning_text", "text": text}
    return {"type": "output_text", "text": text, "annotations": [], "logprobs": []}

"""Continuous batching over a file's prompts: as soon as one ends, the next takes its place."""

from __future__ import annotations

from collections.abc import Callable, Generator, Iterable, Mapping
from typing import TYPE_CHECKING, Any

from foredraft.bulk.items import Item
from foredraft.errors import ForedraftError, GenerationError
from foredraft.results import Delta

if TYPE_CHECKING:
    from foredraft.engine.request import Request
    from foredraft.engine.session import Session
    from foredraft.text.prompts import Prompt

_CONSTRAINTS = ("json_schema", "regex")


def run_batch(
    session: Session,
    items: Iterable[Item],
    prompt_of: Callable[[Item], Prompt],
    keywords: Mapping[str, Any],
    size: int,
) -> Generator[tuple[Item, Delta | ForedraftError], None, None]:
    """Yield every round's delta as it comes. An item ends with a delta that holds its result, or with an error."""
    options = session.options(keywords)  # a mistake here is the whole run's, not each item's
    waiting = iter(items)
    running: dict[Request, Item] = {}
    try:
        while True:
            while len(running) < size and (item := next(waiting, None)):
                try:
                    own = session.options(_overridden(keywords, item.keywords)) if item.keywords else options
                    own = own if item.keywords is None else own.for_api()
                    request = session.choices(prompt_of(item), own, 1 + (item.choice or 0))[-1]
                except ForedraftError as error:
                    yield item, error
                else:
                    running[request] = item
                    session.submit([request])
            if not running:
                return
            session.step()
            for request, item in list(running.items()):
                try:
                    while delta := session.poll(request):
                        yield item, delta
                except GenerationError as error:
                    yield item, error
                if request.done:
                    del running[request]
    finally:
        session.cancel(list(running))


def _overridden(shared: Mapping[str, Any], own: Mapping[str, Any]) -> dict[str, Any]:
    """A line's own options win over the run's. Template variables do so one by one."""
    keywords, name = {**shared, **own}, "chat_template_kwargs"
    if name in shared and isinstance(own.get(name), dict):
        keywords[name] = shared[name] | own[name]
    if own.keys() & _CONSTRAINTS:
        keywords |= {constraint: own.get(constraint) for constraint in _CONSTRAINTS}
    return keywords

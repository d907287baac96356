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


def run_batch(
    session: Session,
    items: Iterable[Item],
    tokenize: Callable[[Any], list[int]],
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
                    request = session.request(tokenize(item.prompt), options)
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

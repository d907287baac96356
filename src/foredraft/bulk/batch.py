"""A batch that stays full: as soon as one prompt ends, the next takes its place."""

from __future__ import annotations

from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

from foredraft.bulk.items import Item
from foredraft.errors import ForedraftError, GenerationError
from foredraft.results import Delta

if TYPE_CHECKING:
    from foredraft.engine.request import Request
    from foredraft.llm import LLM


def run_batch(
    llm: LLM, items: Iterable[Item], tokenize: Callable[[Any], list[int]], options: Mapping[str, Any], size: int
) -> Generator[tuple[Item, Delta | ForedraftError], None, None]:
    """Yield every round's delta as it comes. An item ends with a delta that holds its result, or with an error."""
    llm._options(options)  # a mistake here is the whole run's, not each item's
    waiting = iter(items)
    running: dict[Request, Item] = {}
    try:
        while True:
            while len(running) < size and (item := next(waiting, None)):
                try:
                    (request,) = llm._requests([tokenize(item.prompt)], options)
                except ForedraftError as error:
                    yield item, error
                else:
                    running[request] = item
                    llm._driver.submit([request])
            if not running:
                return
            llm._driver.step()
            for request, item in list(running.items()):
                for output in _ready_outputs(llm, request):
                    yield item, output
                if request.done:
                    del running[request]
    finally:
        llm._driver.cancel(list(running))


def _ready_outputs(llm: LLM, request: Request) -> Iterator[Delta | ForedraftError]:
    try:
        while output := llm._driver.ready_output(request):
            if isinstance(output, Delta):
                yield output
    except GenerationError as error:
        yield error

"""Reading one request's output."""

from __future__ import annotations

from collections.abc import Callable

from foredraft.engine.driver import Driver
from foredraft.engine.request import PrefillProgress, Request
from foredraft.results import Delta, Result


class Stream:
    """An iterator of deltas. The request starts at the first read, and any thread may cancel it with `close`."""

    def __init__(
        self,
        driver: Driver,
        request: Request,
        on_prefill: Callable[[int, int], object] | None = None,
        *,
        on_result: Callable[[Result], None] | None = None,
        submitted: bool = False,
    ) -> None:
        self._driver = driver
        self._request = request
        self._on_prefill = on_prefill
        self._on_result = on_result
        self._submitted = submitted
        self._closed = False

    def __iter__(self) -> Stream:
        return self

    def __next__(self) -> Delta:
        if (delta := self._read(self._driver.next_output)) is None:
            self.close()
            raise StopIteration
        if delta.result and self._on_result:
            self._on_result(delta.result)
        return delta

    def close(self) -> None:
        if not self._closed:
            self._closed = True
            self._driver.cancel([self._request])

    def __del__(self) -> None:
        self.close()

    def _start(self) -> None:
        """Join the queue now, rather than at the first read."""
        if not (self._submitted or self._closed):
            self._submitted = True
            self._driver.submit([self._request])

    def _poll(self) -> Delta | None:
        """The next delta if one is ready, for a reader that steps the engine itself."""
        return self._read(self._driver.ready_output)

    def _read(self, next_output: Callable[[Request], Delta | PrefillProgress | None]) -> Delta | None:
        try:
            self._start()
            while not self._closed:
                output = next_output(self._request)
                if not isinstance(output, PrefillProgress):
                    return output
                if self._on_prefill:
                    self._on_prefill(output.done, output.total)
            return None
        except BaseException:
            self.close()
            raise

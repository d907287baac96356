"""A progress bar for reading a long prompt."""

import sys
from typing import TYPE_CHECKING

from foredraft.cli.terminal import is_terminal

if TYPE_CHECKING:
    from rich.progress import Progress


class PrefillBar:
    """A bar that shows only on a terminal, for a prompt of more than one chunk, and is erased afterwards."""

    def __init__(self) -> None:
        self._progress: Progress | None = None

    def update(self, done: int, total: int) -> None:
        if done >= total or not is_terminal(sys.stderr):
            self.close()
            return
        if self._progress is None:
            self._progress = _new_progress()
            self._progress.add_task("Reading the prompt", total=total, completed=done)
            self._progress.start()
        self._progress.update(self._progress.task_ids[0], completed=done, refresh=True)

    def close(self) -> None:
        if self._progress is not None:
            self._progress.stop()
            self._progress = None


def _new_progress() -> "Progress":
    from rich.console import Console
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeRemainingColumn

    columns = ("{task.description}", BarColumn(), MofNCompleteColumn(), "tokens", TimeRemainingColumn())
    # A refresh thread would take a core from the kernels.
    return Progress(*columns, console=Console(stderr=True), transient=True, auto_refresh=False, redirect_stdout=False)

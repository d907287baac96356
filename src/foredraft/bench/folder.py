"""The folder that a run writes to. No file there is replaced unless an earlier run wrote it."""

from __future__ import annotations

import dataclasses
import json
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import datetime
from pathlib import Path
from typing import get_args

from foredraft.bench.plots import PlotName
from foredraft.bench.report import HTML_OPENING, SVG_OPENING, html_report, svg_plots
from foredraft.bench.results import FORMAT, VERSION, Results
from foredraft.errors import RequestError


class OutputFolder:
    """A run's output folder: `path`, or else a new one named after the time. Nothing is made until `create`."""

    def __init__(self, path: Path | None) -> None:
        self.path = path or Path(f"{FORMAT}-{datetime.now():%Y%m%d-%H%M%S}")
        self.journal = self.path / "journal.jsonl"
        self.results = self.path / "results.json"
        self.report = self.path / "report.html"
        self._plots = {name: self.path / f"{name}.svg" for name in get_args(PlotName)}
        with self._reporting():
            existing = next(folder for folder in (self.path, *self.path.parents) if os.path.lexists(folder))
            if not existing.is_dir():
                raise RequestError(f"{existing} is not a folder; give --output a folder, new or old")
            tempfile.TemporaryFile(dir=existing).close()
            self._refuse_unrelated_files()

    def create(self) -> None:
        with self._reporting():
            self.path.mkdir(parents=True, exist_ok=True)

    def write(self, results: Results) -> None:
        document = {"format": FORMAT, "version": VERSION, **dataclasses.asdict(results)}
        with self._reporting():
            self._refuse_unrelated_files()  # again, since hours may have passed
            self._replace(self.results, json.dumps(document, indent=1, allow_nan=False) + "\n")
            self._replace(self.report, html_report(results))
            for name, svg in svg_plots(results).items():
                self._replace(self._plots[name], svg)

    def _refuse_unrelated_files(self) -> None:
        openings = {self.results: f'{{\n "format": "{FORMAT}"', self.report: HTML_OPENING}
        for path, opening in (openings | dict.fromkeys(self._plots.values(), SVG_OPENING)).items():
            if os.path.lexists(path) and not _starts_with(path, opening.encode()):
                raise RequestError(f"{path} is not from foredraft bench; move it, or give another --output")

    def _replace(self, path: Path, text: str) -> None:
        """Write a file atomically. The next run would refuse a half-written one as someone else's."""
        with tempfile.TemporaryDirectory(prefix=".writing-", dir=self.path) as scratch:
            whole = Path(scratch, path.name)
            whole.write_text(text, encoding="utf-8", errors="replace")
            whole.replace(path)

    @contextmanager
    def _reporting(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise RequestError(f"cannot write to {self.path}: {error.strerror}; give another --output") from error


def _starts_with(path: Path, opening: bytes) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return file.read(len(opening)) == opening

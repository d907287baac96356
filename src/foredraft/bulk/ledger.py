"""A run's results: kept in a journal as they finish, and written to the output file, in order, at the end."""

from __future__ import annotations

import json
import os
import shutil
import tempfile
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from foredraft.bulk.items import Item
from foredraft.errors import RequestError
from foredraft.files.journal import Journal

VERSION = 1

_FRAME = ("version", "line", "id", "choice")
_OPENING = b'{"version": '


class Ledger:
    """The results of a run, starting from those of any earlier one. It refuses to overwrite results of other runs."""

    def __init__(self, output: Path, items: Sequence[Item], settings: Mapping[str, Any]) -> None:
        self._name = output
        self._output = Path(os.path.realpath(output))  # a link is written through, not replaced
        self._items = items
        self._keys = {item.key for item in items if not item.error}
        self._results = self._written()
        self._journal = Journal(f"{self._output}.journal", "generate", settings)
        try:
            self._results |= self._by_key(self._journal.entries, self._journal.path)
        except RequestError:
            self._journal.close()
            raise
        self._worth_keeping = bool(self._journal.entries)

    def has(self, item: Item) -> bool:
        return item.key in self._results

    def was_cut_short(self, item: Item) -> bool:
        return self._results.get(item.key, {}).get("finish_reason") == "length"

    def add(self, item: Item, result: Mapping[str, Any]) -> None:
        self._results[item.key] = {**result, "key": item.key}
        self._worth_keeping = True
        self._journal.append(self._results[item.key])

    def finish(self) -> None:
        """Write the output in one step, so that it is complete whenever it exists. Each item has a result or error."""
        self._written()  # a long run leaves time for something else to be saved under the name
        try:
            descriptor, temporary = tempfile.mkstemp(prefix=".foredraft-", dir=self._output.parent)
            try:
                with os.fdopen(descriptor, "w", encoding="utf-8") as file:
                    file.writelines(json.dumps(self._entry(item)) + "\n" for item in self._items)
                    file.flush()
                    os.fsync(descriptor)
                shutil.copymode(self._output if self._output.exists() else self._journal.path, temporary)
                Path(temporary).replace(self._output)
            finally:
                Path(temporary).unlink(missing_ok=True)
        except OSError as error:
            raise RequestError(f"cannot write {self._name}: {error.strerror}; put that right and run again") from error
        self._worth_keeping = False

    def close(self) -> None:
        if self._worth_keeping:
            self._journal.close()
        else:
            self._journal.remove()

    def _entry(self, item: Item) -> dict[str, Any]:
        frame = zip(_FRAME, (VERSION, item.line, item.id, item.choice), strict=True)
        entry = {name: value for name, value in frame if value is not None}
        return entry | ({"error": item.error} if item.error else self._results[item.key])

    def _written(self) -> dict[str, dict[str, Any]]:
        """The results that the output file holds already."""
        try:
            if not self._output.parent.is_dir():
                raise RequestError(f"cannot write {self._name}: there is no such folder; create it first")
            if not self._name.exists():  # by its name, as /dev/stdout on a pipe leads to no real path
                return {}
            if not self._output.is_file():
                raise RequestError(f"{self._name} is not an ordinary file; give --output the name of one")
            with self._output.open("rb") as file:
                if file.read(len(_OPENING)) not in (b"", _OPENING):
                    raise self._unrelated()
                file.seek(0)
                entries = [self._parsed(line) for line in file if not line.isspace()]
        except OSError as error:
            raise RequestError(f"cannot use {self._name}: {error.strerror}") from error
        return self._by_key((entry for entry in entries if "error" not in entry), self._name)

    def _parsed(self, line: bytes) -> dict[str, Any]:
        try:
            entry = json.loads(line)
        except (ValueError, RecursionError):
            raise self._unrelated() from None
        if not isinstance(entry, dict) or entry.get("version") != VERSION or "line" not in entry:
            raise self._unrelated()
        rest = {name: value for name, value in entry.items() if name not in _FRAME}
        if rest.keys() != {"error"} and ("key" not in rest or "error" in rest):
            raise self._unrelated()
        return rest

    def _by_key(self, results: Iterable[dict[str, Any]], source: Path) -> dict[str, dict[str, Any]]:
        found = {str(result.get("key")): result for result in results}
        if strangers := len(found.keys() - self._keys):
            raise RequestError(
                f"{source} holds results for other prompts or settings ({strangers} of {len(found)}); "
                "restore those, delete it, or choose another --output"
            )
        return found

    def _unrelated(self) -> RequestError:
        return RequestError(
            f"{self._name} exists and is not this command's output; move it, or choose another --output"
        )

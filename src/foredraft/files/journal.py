"""An append-only file of finished work, from which an interrupted run resumes."""

from __future__ import annotations

import fcntl
import hashlib
import json
import os
import stat
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from foredraft.errors import RequestError

VERSION = 1

_MAGIC = b'{"foredraft_journal": '


def fingerprint(value: object) -> str:
    """A hash of a JSON value, whatever the order of its keys."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:32]


class Journal:
    """JSON Lines: a header with the kind of run and its settings, then one object for each piece of work.

    Opening creates the file or reads it back, and holds a lock until `close`. `settings` is whatever decides the
    results, as JSON values; pass the `fingerprint` of a large one.
    """

    def __init__(self, path: str | os.PathLike[str], kind: str, settings: Mapping[str, Any]) -> None:
        self.path = Path(path)
        self.entries: list[dict[str, Any]] = []
        """What earlier runs appended, oldest first."""
        header = {
            "foredraft_journal": VERSION,
            "kind": kind,
            "fingerprint": fingerprint(settings),
            "settings": dict(settings),
        }
        with self._reporting("open"):
            self._descriptor = os.open(self.path, os.O_RDWR | os.O_CREAT | os.O_APPEND | os.O_NONBLOCK, 0o666)
        try:
            with self._reporting("open"):
                self._lock()
                self._read_back(header)
                if not self.entries:
                    self.append(header)
        except BaseException:
            self.close()
            raise

    def append(self, entry: Mapping[str, Any]) -> None:
        """Add an entry, and wait until it is on disk."""
        data = (json.dumps(dict(entry)) + "\n").encode()
        with self._reporting("write"):
            while data:
                data = data[os.write(self._descriptor, data) :]
            os.fsync(self._descriptor)

    def remove(self) -> None:
        """Delete the file, once its work is safe elsewhere."""
        with self._reporting("remove"):
            self.path.unlink(missing_ok=True)
        self.close()

    def close(self) -> None:
        if self._descriptor >= 0:
            os.close(self._descriptor)
            self._descriptor = -1

    def __enter__(self) -> Journal:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _lock(self) -> None:
        """Lock the file. The system drops the lock when the process dies, so it is never stale."""
        in_use = RequestError(f"another run is using {self.path}; wait for it to end, or choose another output")
        try:
            fcntl.flock(self._descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise in_use from None
        status = os.fstat(self._descriptor)
        if not stat.S_ISREG(status.st_mode):
            raise self._unrelated()
        if status.st_nlink == 0:  # the run that held the lock has just finished and removed it
            raise in_use

    def _read_back(self, header: dict[str, Any]) -> None:
        """Load the entries, and drop a last line that a kill cut short. A lone header may be replaced."""
        found, complete = None, 0
        with os.fdopen(self._descriptor, "rb", closefd=False) as file:
            if not _MAGIC.startswith(file.read(len(_MAGIC))):
                raise self._unrelated()
            file.seek(0)
            for number, line in enumerate(file, 1):
                if not line.endswith(b"\n"):
                    break
                if number == 1:
                    found = self._parsed(line, number)
                else:
                    self.entries.append(self._parsed(line, number))
                complete += len(line)
        if found is not None and self.entries:
            self._compare(found, header)
        os.ftruncate(self._descriptor, complete if self.entries else 0)

    def _parsed(self, line: bytes, number: int) -> dict[str, Any]:
        try:
            entry = json.loads(line)
        except (ValueError, RecursionError):
            entry = None
        if not isinstance(entry, dict):
            remedy = "delete the file to start again" if number == 1 else "delete that line to redo its work"
            raise RequestError(f"line {number} of {self.path} is damaged; {remedy}")
        return entry

    def _compare(self, found: dict[str, Any], header: dict[str, Any]) -> None:
        if found["foredraft_journal"] != VERSION:
            raise RequestError(f"{self.path} is from another release of Foredraft; delete it to start again")
        if found.get("kind") != header["kind"] or not isinstance(found.get("settings"), dict):
            raise self._unrelated()
        if found.get("fingerprint") != header["fingerprint"]:
            old, new = found["settings"], json.loads(json.dumps(header["settings"]))
            changed = ", ".join(sorted(name for name in old.keys() | new.keys() if old.get(name) != new.get(name)))
            raise RequestError(
                f"{self.path} is from a run with other settings ({changed or 'unknown'}); "
                "restore them to resume, or delete it to start again"
            )

    def _unrelated(self) -> RequestError:
        return RequestError(f"{self.path} exists and is not a journal of this command; move it or choose another name")

    @contextmanager
    def _reporting(self, action: str) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise RequestError(f"cannot {action} {self.path}: {error.strerror}") from error

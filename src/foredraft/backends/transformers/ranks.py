"""The processes that share one model: how they meet, pass messages, and notice that one of them has gone."""

from __future__ import annotations

import atexit
import json
import os
import sys
import threading
from datetime import timedelta
from typing import Any, NoReturn

import torch
import torch.distributed as dist

from foredraft.errors import ModelError, RequestError, one_line

_TIMEOUT_VARIABLE = "FOREDRAFT_RANK_TIMEOUT"
_DEFAULT_TIMEOUT, _LONGEST_TIMEOUT = 60, 86_400
_JOINING_TIMEOUT = timedelta(minutes=5)
_PULSE_SECONDS = 0.5
_FOR_EVER = timedelta(days=3650)


class Ranks:
    """A rank may wait for a message as long as it takes, since a server idles and a download is slow.

    What has a timeout is a pulse that all the ranks exchange in the background. When it fails the process exits: its
    main thread may be stuck in a collective that nothing can interrupt.
    """

    def __init__(self, device: torch.device) -> None:
        timeout = _timeout()
        self._finished = threading.Event()
        self._exiting = False
        self._aborting = threading.Lock()
        self._owns_group = not dist.is_initialized()
        try:
            if device.type == "cuda":
                torch.cuda.set_device(device)
            if self._owns_group:
                backend = "nccl" if device.type == "cuda" else "gloo"
                dist.init_process_group(backend, timeout=max(_JOINING_TIMEOUT, timeout))
            self.rank: int = dist.get_rank()
            self._pulse = dist.new_group(backend="gloo", timeout=timeout)
            self._watcher = threading.Thread(target=self._watch, name="foredraft-pulse", daemon=True)
            self._watcher.start()
            atexit.register(self._stop_watching)
            self._messages = dist.new_group(backend="gloo", timeout=_FOR_EVER)
        except (RuntimeError, ValueError) as error:
            raise ModelError(
                f"cannot reach the other ranks ({one_line(error)}); check that each has started, and the network"
            ) from error

    def share(self, message: Any = None) -> Any:
        """Rank 0's message, on every rank. It travels as JSON, so nothing from the network is unpickled."""
        data = bytearray(json.dumps(message).encode())
        size = torch.tensor([len(data)])
        try:
            dist.broadcast(size, 0, self._messages)
            if self.rank:
                data = bytearray(int(size))
            dist.broadcast(torch.frombuffer(data, dtype=torch.uint8), 0, self._messages)
        except RuntimeError as error:
            self._lost(error)
        return json.loads(data) if self.rank else message

    def meet(self) -> None:
        """Wait until every rank is here."""
        try:
            dist.all_reduce(torch.zeros(1), group=self._messages)
        except RuntimeError as error:
            self._lost(error)

    def leave(self) -> None:
        """Every rank calls this at the end."""
        self._finished.set()
        self._watcher.join()
        if self._owns_group:
            dist.destroy_process_group()

    def abort(self, reason: str) -> NoReturn:
        with self._aborting:  # never released: the first thread to notice has the only word
            print(f"error: rank {self.rank} {reason}; start the job again", file=sys.stderr, flush=True)
            os._exit(1)

    def _lost(self, error: Exception) -> NoReturn:
        silent = "timed out" in str(error).lower()
        self.abort(f"lost another rank, which {f'was silent for {_TIMEOUT_VARIABLE}' if silent else 'has ended'}")

    def _watch(self) -> None:
        while True:
            all_finished = torch.tensor([int(self._finished.wait(_PULSE_SECONDS))])
            if self._exiting:
                return
            try:
                dist.all_reduce(all_finished, dist.ReduceOp.MIN, self._pulse)
            except RuntimeError as error:
                if not self._exiting:
                    self._lost(error)
            if all_finished:
                return

    def _stop_watching(self) -> None:
        """Python crashes if it shuts down under a thread that is inside torch."""
        if not self._finished.is_set():
            self._exiting = True
        self._watcher.join()


def _timeout() -> timedelta:
    text = os.environ.get(_TIMEOUT_VARIABLE) or str(_DEFAULT_TIMEOUT)
    if not (text.isdecimal() and len(text) < 9 and 2 <= int(text) <= _LONGEST_TIMEOUT):
        raise RequestError(f"{_TIMEOUT_VARIABLE} is {text!r:.40}; it must be from 2 to {_LONGEST_TIMEOUT} seconds")
    return timedelta(seconds=int(text))

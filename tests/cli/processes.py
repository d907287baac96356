"""Runs the real command in a child process, on pipes or on a terminal."""

import os
import pty
import select
import signal
import subprocess
import sys

# Only ever waited for in full when a test is failing.
PATIENCE = 60
READY = b"\x1b[?2004h"
"""Turns bracketed paste on, which the chat's editor does once it has the terminal."""


class Child:
    """`terminal` names the streams that go to one pseudo-terminal. The others are pipes."""

    def __init__(self, *arguments, terminal=(), python=(), env=None, **streams):
        self.screen, device = pty.openpty()
        streams = {
            name: device if name in terminal else subprocess.PIPE for name in ("stdin", "stdout", "stderr")
        } | streams
        inherited = {name: value for name, value in os.environ.items() if name not in ("NO_COLOR", "FORCE_COLOR")}
        self.process = subprocess.Popen(
            [sys.executable, *python, "-m", "foredraft", *map(str, arguments)],
            env=inherited | {"TERM": "xterm"} | (env or {}),
            bufsize=0,
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # a background job ignores it
            **streams,
        )
        os.close(device)

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.process.kill()
        self.process.__exit__(*exception)
        os.close(self.screen)

    def read(self, stream="screen", until=None):
        """What arrives on "screen", "stdout" or "stderr", until it holds `until` or else until it closes."""
        descriptor = self.screen if stream == "screen" else getattr(self.process, stream).fileno()
        data = b""
        while until is None or until not in data:
            assert select.select([descriptor], [], [], PATIENCE)[0], data
            try:
                chunk = os.read(descriptor, 65536)
            except OSError:  # how Linux reports a terminal that has closed
                chunk = b""
            if not chunk:
                assert until is None, data
                break
            data += chunk
        return data

    def type(self, keys):
        os.write(self.screen, keys)

    def interrupt(self):
        self.process.send_signal(signal.SIGINT)

    def wait(self):
        return self.process.wait(PATIENCE)

"""Headless Chromium, driven over its DevTools pipe: JSON messages that each end in a zero byte."""

import json
import os
import select
import shutil
import subprocess
from contextlib import contextmanager

from tests.server.servers import PATIENCE, eventually

CHROMIUM = next(filter(None, map(shutil.which, ["chromium", "chromium-browser", "google-chrome"])), None)

_FLAGS = (
    "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking "
    "--disable-component-update --disable-sync --remote-debugging-pipe"
)

# The text that runs off the screen, outside any box that may scroll, or is drawn under 11 px.
_UNREADABLE = """[...document.querySelectorAll("body *")].filter((it) => {
  const hasText = [...it.childNodes].some((node) => node.data?.trim()) && !it.matches("title");
  if (!hasText || !it.checkVisibility()) return false;
  const range = document.createRange();
  range.selectNodeContents(it);
  const { left, right } = range.getBoundingClientRect(), edge = it.ownerSVGElement?.getBoundingClientRect().right;
  const size = parseFloat(getComputedStyle(it).fontSize) * (it.ownerSVGElement?.getScreenCTM().a ?? 1);
  return size < 11 || (!it.closest(%s) && (left < 0 || right > (edge ?? 360)));
}).map((it) => it.textContent)"""


class Browser:
    def __init__(self, profile):
        flags = [
            *_FLAGS.split(),
            f"--user-data-dir={profile}",
            "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
        ]
        if os.geteuid() == 0:  # it will not start as root otherwise
            flags.append("--no-sandbox")
        # Chromium reads commands from descriptor 3 and answers on 4.
        command = ["sh", "-c", 'exec "$@" 3<&0 4>&1 </dev/null >/dev/null 2>&1', "sh", CHROMIUM, *flags, "about:blank"]
        self._process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0)
        self._unread, self._sent, self._session = b"", 0, {}
        self.events = []

    def __enter__(self):
        target = self.call("Target.createTarget", url="about:blank")
        self._session = self.call("Target.attachToTarget", flatten=True, **target)
        for domain in ("Page", "Runtime", "Log", "Network"):
            self.call(f"{domain}.enable")
        self.call("Emulation.setFocusEmulationEnabled", enabled=True)
        return self

    def __exit__(self, *exception):
        self._process.terminate()
        self._process.__exit__(*exception)

    def call(self, method, **params):
        self._sent += 1
        message = {"id": self._sent, "method": method, "params": params, **self._session}
        self._process.stdin.write(json.dumps(message).encode() + b"\0")
        while (answer := self._receive()).get("id") != self._sent:
            self.events.append(answer)
        assert "result" in answer, answer
        return answer["result"]

    def evaluate(self, expression):
        answer = self.call("Runtime.evaluate", expression=expression, returnByValue=True, userGesture=True)
        assert "exceptionDetails" not in answer, answer
        return answer["result"].get("value")

    def open(self, url):
        self.events.clear()
        self.call("Page.navigate", url=url)
        eventually(lambda: self.evaluate("1") and self.seen("Page.loadEventFired"))

    def seen(self, method):
        return [event["params"] for event in self.events if event.get("method") == method]

    def of(self, selector, script):
        """The value of `script` for each element that matches, which it knows as `it`."""
        return self.evaluate(f"[...document.querySelectorAll({json.dumps(selector)})].map((it) => {script})")

    def text(self, selector):
        return "".join(self.of(selector, "it.textContent"))

    def fill(self, selector, value):
        assert self.of(selector, f"(it.value = {json.dumps(str(value))}, it.dispatchEvent(new Event('change')))")

    def click(self, selector):
        assert self.of(selector, "!it.disabled && (it.click(), true)") == [True]

    @contextmanager
    def on_phone(self):
        self.call("Emulation.setDeviceMetricsOverride", width=360, height=740, deviceScaleFactor=1, mobile=True)
        try:
            yield
        finally:
            self.call("Emulation.clearDeviceMetricsOverride")

    def unreadable(self, scrolling="nothing"):
        return self.evaluate(_UNREADABLE % json.dumps(scrolling))

    def _receive(self):
        while b"\0" not in self._unread:
            assert select.select([self._process.stdout], [], [], PATIENCE)[0], "Chromium does not answer"
            chunk = self._process.stdout.read(2**16)
            assert chunk, "Chromium has exited"
            self._unread += chunk
        message, _, self._unread = self._unread.partition(b"\0")
        return json.loads(message)

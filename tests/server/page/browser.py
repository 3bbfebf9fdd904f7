"""Drives headless Chromium through its DevTools pipe, which needs no package and opens no port."""

import json
import os
import select
import shutil
import subprocess
import time
from contextlib import contextmanager, suppress

from tests.server.running import PATIENCE

CHROMIUM = shutil.which("chromium")

_FLAGS = """--headless --remote-debugging-pipe --disable-gpu --disable-quic --no-first-run --disable-sync
--disable-background-networking --disable-component-update --disable-dev-shm-usage --no-proxy-server
--blink-settings=primaryPointerType=4""".split()  # noqa: SIM905  (the last gives it a mouse)
_CODES = {"Enter": 13, "Escape": 27, "Tab": 9}


class Browser:
    def __init__(self, process):
        self.events = []
        self._process, self._unread, self._sent = process, b"", 0

    def call(self, method, session=None, **params):
        self._sent += 1
        message = {"id": self._sent, "method": method, "params": params} | ({"sessionId": session} if session else {})
        self._process.stdin.write(json.dumps(message).encode() + b"\0")
        self._process.stdin.flush()
        while (reply := self._read()).get("id") != self._sent:
            self.events.append(reply)
        assert "error" not in reply, reply
        return reply["result"]

    def _read(self):
        while b"\0" not in self._unread:
            assert select.select([self._process.stdout], [], [], PATIENCE)[0], "the browser is silent"
            data = os.read(self._process.stdout.fileno(), 2**16)
            assert data, "the browser has ended"
            self._unread += data
        message, _, self._unread = self._unread.partition(b"\0")
        return json.loads(message)


class Tab:
    def __init__(self, browser):
        self._browser = browser
        self.target = browser.call("Target.createTarget", url="about:blank")["targetId"]
        self._session = browser.call("Target.attachToTarget", targetId=self.target, flatten=True)["sessionId"]
        for domain in ("Runtime", "Network", "Log"):
            self.call(f"{domain}.enable")

    def call(self, method, **params):
        return self._browser.call(method, self._session, **params)

    def events(self, method):
        mine = (event for event in self._browser.events if event.get("sessionId") == self._session)
        return [event["params"] for event in mine if event["method"] == method]

    def run(self, expression):
        """In which `$` finds an element."""
        source = f"(($) => {expression})((selector) => document.querySelector(selector))"
        reply = self.call("Runtime.evaluate", expression=source, returnByValue=True, awaitPromise=True)
        assert "exceptionDetails" not in reply, reply
        return reply["result"].get("value")

    def wait(self, expression):
        deadline = time.monotonic() + PATIENCE
        while not self.run(f"Boolean({expression})"):
            assert time.monotonic() < deadline, expression
            time.sleep(0.01)

    def text(self, selector):
        """That of each match, as far as it is shown."""
        return self.run(
            f"[...document.querySelectorAll({selector!r})].map((e) => e.innerText.replaceAll('\\xa0', ' '))"
        )

    def click(self, selector, counts=(1,)):
        """A double click has the counts 1 and 2."""
        box = self.run(f"($({selector!r}).scrollIntoViewIfNeeded(), $({selector!r}).getBoundingClientRect().toJSON())")
        place = {"x": box["x"] + box["width"] / 2, "y": box["y"] + box["height"] / 2}
        for count in counts:
            for kind in ("mousePressed", "mouseReleased"):
                self.call("Input.dispatchMouseEvent", type=kind, button="left", clickCount=count, **place)

    def type(self, text):
        self.call("Input.insertText", text=text)

    def press(self, key, shift=False):
        fields = {"key": key, "windowsVirtualKeyCode": _CODES[key], "modifiers": 8 * shift}
        self.call("Input.dispatchKeyEvent", type="keyDown", text="\r" * (key == "Enter"), **fields)
        self.call("Input.dispatchKeyEvent", type="keyUp", **fields)


@contextmanager
def browser_process(profile):
    flags = [*_FLAGS, f"--user-data-dir={profile}", *["--no-sandbox"] * (os.geteuid() == 0)]
    command = ["sh", "-c", 'exec "$@" 3<&0 4>&1 </dev/null >&2', "sh", CHROMIUM, *flags]  # its pipe is files 3 and 4
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        try:
            yield Browser(process)
        finally:
            process.stdin.close()  # which ends it, with its children
            with suppress(subprocess.TimeoutExpired):
                process.wait(10)
            process.kill()

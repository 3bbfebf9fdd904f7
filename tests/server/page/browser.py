"""Drives headless Chromium through its DevTools pipe, which needs no package and opens no port."""

import json
import os
import select
import shutil
import subprocess
from contextlib import contextmanager, suppress

from tests.server.running import TIMEOUT_SECONDS

CHROMIUM = shutil.which("chromium")

# A braked engine fails after TIMEOUT_SECONDS, and would take the later tests with it. So a page's wait ends sooner.
_WAIT_MS = 1000 * TIMEOUT_SECONDS // 3
_POLL = """new Promise((resolve) => {
    const deadline = performance.now() + %d;
    const timer = setInterval(() => check(), 10);
    function check() {
        const isMet = Boolean(%s);
        if (!isMet && performance.now() < deadline) return;
        clearInterval(timer);
        resolve(isMet);
    }
    check();
})"""

_FLAGS = [
    "--headless",
    "--remote-debugging-pipe",
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--no-startup-window",
    "--disable-extensions",
    "--disable-site-isolation-trials",
    "--disable-features=SpareRendererForSitePerProcess,BackForwardCache",
    "--disable-background-timer-throttling",
    "--disable-sync",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-dev-shm-usage",
    "--no-proxy-server",
    "--blink-settings=primaryPointerType=4",  # gives it a mouse
]
# Chromium reads commands from file descriptor 3 and writes to 4. This connects those to the shell's stdin and stdout.
_CONNECT_PIPE = 'exec "$@" 3<&0 4>&1 </dev/null >&2'

_KEY_CODES = {"Enter": 13, "Escape": 27, "Tab": 9}
_SHIFT_MODIFIER = 8


class Browser:
    """A connection to Chromium, over which JSON messages end with a zero byte."""

    def __init__(self, process):
        self.events = []  # all that came while it waited for a result
        self._process = process
        self._buffer = b""
        self._last_id = 0

    def call(self, method, session=None, **params):
        """Sends a DevTools command, and returns its result."""
        self._last_id += 1
        command = {"id": self._last_id, "method": method, "params": params}
        if session:
            command["sessionId"] = session
        self._process.stdin.write(json.dumps(command).encode() + b"\0")
        self._process.stdin.flush()

        message = self._read_message()
        while message.get("id") != self._last_id:
            self.events.append(message)
            message = self._read_message()
        assert "error" not in message, message
        return message["result"]

    def wait_for_event(self):
        self.events.append(self._read_message())

    def _read_message(self):
        stdout = self._process.stdout
        while b"\0" not in self._buffer:
            readable, _, _ = select.select([stdout], [], [], TIMEOUT_SECONDS)
            assert readable, "the browser is silent"
            data = os.read(stdout.fileno(), 2**16)
            assert data, "the browser has ended"
            self._buffer += data

        message, _, self._buffer = self._buffer.partition(b"\0")
        return json.loads(message)


class Tab:
    """A new tab, which a test operates as a user would."""

    def __init__(self, browser):
        self._browser = browser
        self._target = browser.call("Target.createTarget", url="about:blank")["targetId"]
        self._session = browser.call("Target.attachToTarget", targetId=self._target, flatten=True)["sessionId"]
        for domain in ("Page", "Runtime", "Network", "Log"):
            self.call(f"{domain}.enable")

    def close(self):
        self._browser.call("Target.closeTarget", targetId=self._target)

    def call(self, method, **params):
        return self._browser.call(method, self._session, **params)

    def events(self, method):
        """Returns the parameters of this tab's events of one kind."""
        own_events = [event for event in self._browser.events if event.get("sessionId") == self._session]
        return [event["params"] for event in own_events if event["method"] == method]

    def evaluate(self, expression):
        """Returns the value of a JavaScript expression, in which `$` finds an element."""
        source = f"(($) => {expression})((selector) => document.querySelector(selector))"
        outcome = self.call("Runtime.evaluate", expression=source, returnByValue=True, awaitPromise=True)
        assert "exceptionDetails" not in outcome, outcome
        return outcome["result"].get("value")

    def wait_until(self, expression):
        assert self.evaluate(_POLL % (_WAIT_MS, expression)), expression

    def navigate(self, url):
        with self._loading(url):
            outcome = self.call("Page.navigate", url=url)
            assert "errorText" not in outcome, outcome

    def reload(self):
        with self._loading(self.evaluate("location.href")):
            self.call("Page.reload")

    @contextmanager
    def _loading(self, url):
        """Waits until a new document is in place. An expression that is sent before then may die with the old one."""

        def count_loads():
            return sum(event["frame"]["url"] == url for event in self.events("Page.frameNavigated"))

        num_loads = count_loads()
        yield
        while count_loads() == num_loads:
            self._browser.wait_for_event()

    def texts(self, selector):
        """Returns the visible text of each element that matches."""
        texts = self.evaluate(f"[...document.querySelectorAll({selector!r})].map((element) => element.innerText)")
        return [text.replace("\N{NO-BREAK SPACE}", " ") for text in texts]

    def click(self, selector, *, num_clicks=1):
        element = f"$({selector!r})"
        box = self.evaluate(f"({element}.scrollIntoViewIfNeeded(), {element}.getBoundingClientRect().toJSON())")
        center = {
            "x": box["x"] + box["width"] / 2,
            "y": box["y"] + box["height"] / 2,
        }
        for click_count in range(1, num_clicks + 1):
            for event_type in ("mousePressed", "mouseReleased"):
                self.call("Input.dispatchMouseEvent", type=event_type, button="left", clickCount=click_count, **center)

    def type(self, text):
        self.call("Input.insertText", text=text)

    def press(self, key, *, shift=False):
        fields = {
            "key": key,
            "windowsVirtualKeyCode": _KEY_CODES[key],
            "modifiers": _SHIFT_MODIFIER if shift else 0,
        }
        text = "\r" if key == "Enter" else ""
        self.call("Input.dispatchKeyEvent", type="keyDown", text=text, **fields)
        self.call("Input.dispatchKeyEvent", type="keyUp", **fields)


@contextmanager
def browser_process(profile_folder):
    flags = [*_FLAGS, f"--user-data-dir={profile_folder}"]
    if os.geteuid() == 0:
        flags.append("--no-sandbox")

    command = ["sh", "-c", _CONNECT_PIPE, "sh", CHROMIUM, *flags]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        try:
            yield Browser(process)
        finally:
            process.stdin.close()  # which ends it, with its children
            with suppress(subprocess.TimeoutExpired):
                process.wait(10)
            process.kill()

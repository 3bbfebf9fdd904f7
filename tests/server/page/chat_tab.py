"""A browser tab that knows the chat page."""

import json

from tests.server.page.browser import Tab

HAS_MODEL_NAME = "$('#model')?.textContent === 'tiny/model'"
BOX_HAS_FOCUS = "$('#message:focus')"
IS_PARSED = "!$('.parsing')"
MAX_PROBES = 100


class ChatTab(Tab):
    def visit(self, server, ready=f"{HAS_MODEL_NAME} && {BOX_HAS_FOCUS}"):
        self.navigate(f"{server.url}/")
        self.wait_until(ready)

    def reload(self):
        super().reload()
        self.wait_until(f"{HAS_MODEL_NAME} && {BOX_HAS_FOCUS} && {IS_PARSED}")

    def submit(self, text):
        self.type(text)
        self.press("Enter")

    def chat(self, text):
        """Sends a message, and waits until its request has ended."""
        self.submit(text)
        self.wait_until_idle()

    def regenerate(self, *, num_clicks=1):
        self.click(".assistant:last-child .again", num_clicks=num_clicks)

    def fill_setting(self, name, value):
        field = f"$('[name={name}]')"
        self.evaluate(f"({field}.focus(), {field}.select())")
        self.type(value)

    def block_api(self, *, is_blocked=True):
        """Returns once the page's own requests show the change, which the browser may apply after it has answered."""
        self.call("Network.setBlockedURLs", urls=["*/v1/*"] if is_blocked else [])
        for _ in range(MAX_PROBES):
            if self.evaluate("fetch('v1/models').then(() => false, () => true)") == is_blocked:
                return
        raise AssertionError("the browser has not changed which requests it blocks")

    def resize(self, *, width, height, mobile):
        self.call("Emulation.setDeviceMetricsOverride", width=width, height=height, deviceScaleFactor=1, mobile=mobile)

    def wait_until_idle(self):
        self.wait_until(f"$('#send').textContent === 'Send' && {IS_PARSED}")

    def wait_for_streamed_text(self, text):
        self.wait_until(f"$('[aria-busy] .text')?.textContent.includes({text!r})")

    @property
    def transcript(self):
        """The content of every message, the user's and the assistant's in turn."""
        return self.texts(".user, .text")

    @property
    def draft(self):
        return self.evaluate("$('#message').value")

    @property
    def error(self):
        return self.texts("#error")[0]

    @property
    def last_stats(self):
        return self.texts(".stats")[-1]

    @property
    def is_scrolled_to_end(self):
        return self.evaluate("$('main').scrollHeight - $('main').scrollTop - $('main').clientHeight < 2")

    @property
    def http_requests(self):
        return [event["request"] for event in self.events("Network.requestWillBeSent")]

    @property
    def chat_requests(self):
        """The body of each chat completion that the page has asked for."""
        posts = [request for request in self.http_requests if request["url"].endswith("/chat/completions")]
        return [json.loads(request["postData"]) for request in posts]

"""The chat page, in a real browser."""

import json
import re
from types import SimpleNamespace

import pytest

from longstride.frontend import output_processor
from longstride.server.common import generation
from longstride.server.loading import LoadingGate
from tests.frontend.agents import OutputScripter
from tests.frontend.images.pictures import data_url, encode, noise
from tests.server.page.browser import CHROMIUM, browser_process
from tests.server.page.chat_tab import BOX_HAS_FOCUS, HAS_MODEL_NAME, ChatTab
from tests.server.running import StepLimiter, server_thread
from tests.speculation.drafters import replace_proposals

API_KEY = "sesame-é"
LONG_SCRIPT = "</think>" + "7" * 999
TOO_LONG_MESSAGE = "7" * 3000


@pytest.fixture(scope="module")
def browser(tmp_path_factory):
    if not CHROMIUM:
        pytest.skip("needs chromium on the PATH")
    with browser_process(tmp_path_factory.mktemp("profile")) as browser:
        yield browser


@pytest.fixture
def tab(browser, agent, monkeypatch):
    """A blank tab, in which no script may throw."""
    monkeypatch.setattr(agent.bursts, "is_enabled", False)  # a braked engine would keep its burst
    tab = ChatTab(browser)
    tab.call("Storage.clearDataForOrigin", origin=agent.url, storageTypes="local_storage")
    yield tab
    tab.close()
    agent.wait_for_admitted(0)
    assert not tab.events("Runtime.exceptionThrown")


@pytest.fixture
def page(tab, agent):
    """A tab that shows the chat page."""
    tab.visit(agent)
    return tab


def abort_all(server):
    server.http.post("/abort_request", json={"abort_all": True})


def test_the_page_needs_no_key_and_forbids_other_sources(agent):
    policy = agent.http.get("/").headers["content-security-policy"]
    assert policy.startswith("default-src 'none';")
    assert not re.search("unsafe|http|data:|[*]", policy)
    assert agent.http.get("/page/index.html").status_code == 404


def test_a_chat_has_folded_reasoning_and_shows_markup_as_text(page, agent):
    markup = "<img src=x onerror=alert(1)>\né <script>1</script>"
    agent.director.set_output(f"<i>so</i></think>{markup}")
    page.chat("<b>one</b>")
    assert page.transcript == ["<b>one</b>", markup]
    assert page.texts(".reasoning") == [""]
    assert page.texts("summary") == ["Thought for 9 tokens"]
    assert re.fullmatch(r"\d+ tokens · [\d.]+ tokens/s", page.last_stats)

    page.click("summary")
    assert page.texts(".reasoning") == ["<i>so</i>"]
    assert not page.texts(":is(.user, .text, .reasoning) :not(p, br)")
    assert all(request["url"].startswith(agent.url) for request in page.http_requests)
    assert not page.events("Log.entryAdded")

    # The browser itself refuses to parse a string as markup.
    assert page.evaluate("(() => { try { $('.text').innerHTML = 'x'; } catch (error) { return error.name; } })()")

    page.click("#message")
    page.chat("two")
    agent.director.set_output("</think>other")
    page.regenerate()
    page.wait_until_idle()
    _, second_request, repeated_request = page.chat_requests
    assert page.texts(".text") == [markup, "other"]
    assert repeated_request == second_request
    assert [message["content"] for message in second_request["messages"]] == ["<b>one</b>", markup, "two"]


def test_pasted_and_dropped_images_are_sent_and_return_to_the_box_if_refused(page, agent, tmp_path):
    pasted, dropped = noise(4, 2), noise(2, 4)
    paste = """(() => {
        const clipboardData = new DataTransfer();
        clipboardData.items.add(new File([new Uint8Array(%s)], "a.png", {type: "image/png"}));
        $('#message').dispatchEvent(new ClipboardEvent("paste", {clipboardData, bubbles: true}));
    })()"""
    page.evaluate(paste % list(encode(pasted)))
    page.wait_until("$('#attachments canvas')?.height === 192")

    files = [tmp_path / "b.png", tmp_path / "<b>.txt"]
    for file in files:
        file.write_bytes(encode(dropped))
    drag = {"items": [], "files": list(map(str, files)), "dragOperationsMask": 1}
    for event_type in ("dragEnter", "dragOver", "drop"):
        page.call("Input.dispatchDragEvent", type=event_type, x=200, y=200, data=drag)
    page.wait_until("$('#error').textContent.includes('<b>.txt is not a PNG')")

    page.chat("what")
    [message] = page.chat_requests[0]["messages"]
    *image_parts, text_part = message["content"]
    assert [part["image_url"]["url"] for part in image_parts] == [data_url(pasted), data_url(dropped)]
    assert text_part == {"type": "text", "text": "what"}
    assert "reads only text" in page.error

    page.reload()
    assert page.draft == "what"
    assert len(page.texts("#attachments button")) == 2
    page.click("#attachments button")
    page.wait_until("$('#attachments canvas').height === 384 && $('#attachments').children.length === 1")


def test_markdown_is_shown_as_it_streams_and_a_code_block_can_be_copied(page, agent, browser, monkeypatch):
    agent.director.set_output("</think>**b** [l](http://localhost/) [j](javascript:a)\n```sh\n<i>\n```\n" + "7" * 50)
    brake = StepLimiter(agent.engine, monkeypatch)
    brake.max_steps = len(agent.director.tokens) - 10
    page.submit("one")
    page.wait_until("$('[aria-busy] strong')")

    brake.release()
    page.wait_until_idle()
    assert page.texts(".text p") == ["b l [j](javascript:a)", "7" * 50]
    assert page.evaluate("[$('.text a').href, $('.text a').rel]") == ["http://localhost/", "noopener noreferrer"]

    browser.call("Browser.grantPermissions", permissions=["clipboardReadWrite", "clipboardSanitizedWrite"])
    page.click(".code button")
    page.wait_until("$('.code button').textContent === 'Copied'")
    assert page.evaluate("navigator.clipboard.readText()") == "<i>"


def test_an_edit_replaces_what_follows_unless_it_fails(page, agent):
    agent.director.set_output("</think>a")
    page.chat("one")
    page.chat("two")
    page.click(".edit")
    page.type("!")

    page.block_api()
    page.click(".editor.open .primary")
    page.wait_until("$('#error').textContent")
    assert page.transcript == ["one", "a", "two", "a"]

    page.block_api(is_blocked=False)
    agent.director.set_output("</think>b")
    page.click(".editor.open .primary")
    page.wait_until_idle()
    assert page.transcript == ["one!", "b"]
    assert page.chat_requests[-1]["messages"] == [{"role": "user", "content": "one!"}]


def test_the_page_says_when_the_model_is_loading_and_then_shows_its_name(tab, agent, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(agent.server.http_server.recorder, "_app", LoadingGate(webui=True))
        tab.visit(agent, ready="$('#status')?.textContent.includes('loading')")
    tab.wait_until(f"{HAS_MODEL_NAME} && !$('#status').textContent")

    # A restart that the page has missed is noticed at the next message.
    tab.evaluate("$('#model').textContent = 'earlier'")
    agent.director.set_output("</think>a")
    tab.chat("one")
    assert tab.evaluate(HAS_MODEL_NAME)


def test_escape_the_stop_button_and_a_new_chat_each_end_a_stream(page, agent, monkeypatch):
    agent.director.set_output(LONG_SCRIPT)
    brake = StepLimiter(agent.engine, monkeypatch)
    ways_to_stop = [lambda: page.press("Escape"), lambda: page.click("#send")]
    for num_turns, stop in enumerate(ways_to_stop, start=1):
        page.submit("count")
        brake.max_steps += 20
        page.wait_for_streamed_text("77")
        assert "tokens/s" in page.last_stats
        assert page.texts("#send") == ["Stop"]

        stop()
        page.wait_until_idle()
        assert page.last_stats.endswith("stopped")
        assert len(page.texts("article")) == 2 * num_turns
        agent.wait_for_admitted(0)

    stopped_message = page.chat_requests[1]["messages"][1]
    assert stopped_message["content"] == page.texts(".text")[0]

    page.submit("more")
    agent.wait_for_admitted(1)
    page.click("#new")
    agent.wait_for_admitted(0)

    brake.release()
    agent.director.set_output("</think>fresh")
    page.chat("anew")
    assert page.transcript == ["anew", "fresh"]
    assert len(page.chat_requests[-1]["messages"]) == 1


def test_settings_reach_the_request_and_outlast_the_page(page, agent):
    page.click("#open-settings")
    for value in ("Be brief.", "0", "3"):
        page.type(value)
        page.press("Tab")
    page.evaluate("$('select').value = 'off'")
    page.click("dialog button")
    page.wait_until("localStorage.length")

    page.visit(agent)
    agent.director.set_output("12345")
    page.chat("hello")
    assert page.texts(".text") == ["123"]
    assert page.chat_requests[0]["temperature"] == 0
    assert "system:Be brief." in agent.director.prompt
    assert "cut off" in page.last_stats


def test_enter_sends_neither_with_shift_nor_while_composing(page, agent):
    agent.director.set_output("</think>a")
    page.press("Enter")
    page.type("one")
    page.press("Enter", shift=True)
    page.call("Input.imeSetComposition", text="にほん", selectionStart=3, selectionEnd=3)
    page.call("Input.dispatchKeyEvent", type="rawKeyDown", key="Enter", windowsVirtualKeyCode=13)
    assert not page.texts("article")

    page.chat("日本")
    assert page.texts(".user") == ["one\n日本"]


def test_an_error_is_plain_and_gives_the_message_back(page, agent):
    page.chat(TOO_LONG_MESSAGE)
    assert "maximum context length is 2048" in page.error
    assert "new chat" not in page.error
    assert not page.texts("article")
    assert page.draft == TOO_LONG_MESSAGE

    page.evaluate("$('#message').select()")
    agent.director.set_output("</think>a")
    page.chat("short")
    page.chat(TOO_LONG_MESSAGE)
    assert page.error.endswith("or start a new chat")
    assert page.texts(".user") == ["short"]

    page.block_api()
    page.chat("")
    assert "cannot be reached" in page.error


def test_a_message_that_fails_midway_keeps_its_text(page, agent, monkeypatch):
    agent.director.set_output(LONG_SCRIPT)
    brake = StepLimiter(agent.engine, monkeypatch)
    brake.max_steps = 20
    page.submit("count")
    page.wait_for_streamed_text("7")

    abort_all(agent)
    page.wait_until_idle()
    assert "aborted" in page.error
    assert page.texts(".text")[0].startswith("7")


def test_a_failed_regeneration_leaves_the_old_message(page, agent, monkeypatch):
    agent.director.set_output("</think>a")
    page.chat("one")
    page.chat("two")
    transcript = ["one", "a", "two", "a"]

    # It fails before its first token.
    page.block_api()
    for _ in range(2):
        page.regenerate()
        page.wait_until("$('#error').textContent")
        page.wait_until_idle()
    assert page.transcript == transcript
    assert page.draft == ""

    # It fails after some.
    page.block_api(is_blocked=False)
    agent.director.set_output(LONG_SCRIPT)
    brake = StepLimiter(agent.engine, monkeypatch)
    page.regenerate(num_clicks=2)
    agent.wait_for_admitted(1)
    assert page.transcript == transcript

    brake.max_steps = 20
    page.wait_for_streamed_text("7")
    abort_all(agent)
    page.wait_until_idle()
    assert page.transcript == transcript
    assert len(page.chat_requests) == 5


def test_a_reload_keeps_the_conversation_the_draft_and_an_unfinished_turn(page, agent, monkeypatch):
    agent.director.set_output("so</think>a")
    page.chat("one")
    page.type("two")
    first_turn = page.texts("article")
    page.reload()
    assert page.texts("article") == first_turn
    assert page.draft == "two"

    # A turn without a token becomes the draft again.
    agent.director.set_output(LONG_SCRIPT)
    brake = StepLimiter(agent.engine, monkeypatch)
    page.press("Enter")
    agent.wait_for_admitted(1)
    page.reload()
    assert page.texts("article") == first_turn
    assert page.draft == "two"

    # A turn with some tokens keeps them.
    agent.wait_for_admitted(0)
    page.press("Enter")
    brake.max_steps = 20
    page.wait_for_streamed_text("7")
    page.reload()
    assert page.texts(".user") == ["one", "two"]
    assert page.texts(".text")[1].startswith("7")
    assert page.last_stats.endswith("interrupted")

    restored_message = page.chat_requests[-1]["messages"][1]
    assert restored_message == {"role": "assistant", "content": "a", "reasoning_content": "so"}

    page.click("#new")
    page.reload()
    assert not page.texts("article")


def test_a_conversation_that_an_earlier_page_stored_is_restored_and_stored_alike(tab, agent):
    answer = {"content": "a", "reasoning": "so", "reasoningTokens": 2, "figures": ["4 tokens"], "note": "stopped"}
    stored = {"turns": [{"question": "one", "answer": answer}], "draft": "two"}
    store = f"sessionStorage['longstride.conversation'] = JSON.stringify({json.dumps(stored)})"
    tab.call("Page.addScriptToEvaluateOnNewDocument", source=store)
    tab.visit(agent)

    assert tab.transcript == ["one", "a"]
    assert tab.texts("summary") == ["Thought for 2 tokens"]
    assert tab.last_stats == "4 tokens · stopped"
    assert tab.draft == "two"

    tab.evaluate("(sessionStorage.clear(), window.onpagehide())")
    [turn] = json.loads(tab.evaluate("sessionStorage['longstride.conversation']"))["turns"]
    assert turn.items() >= stored["turns"][0].items()


def test_damaged_or_full_storage_leaves_the_page_working(tab, agent):
    break_storage = """
        sessionStorage.setItem('longstride.conversation', '{"turns": [');
        Storage.prototype.setItem = () => { throw new Error('full'); };
    """
    tab.call("Page.addScriptToEvaluateOnNewDocument", source=break_storage)
    tab.visit(agent)

    tab.click("#open-settings")
    tab.fill_setting("limit", "3")
    tab.press("Enter")
    tab.wait_until(BOX_HAS_FOCUS)

    agent.director.set_output("</think>12345")
    tab.chat("one")
    assert tab.chat_requests[0]["max_tokens"] == 3
    assert not tab.evaluate("$('#unsaved').hidden")


def test_a_tab_saves_only_the_settings_that_it_changed(page, agent, browser):
    page.click("#open-settings")

    other_tab = ChatTab(browser)
    other_tab.visit(agent)
    other_tab.click("#open-settings")
    other_tab.fill_setting("limit", "3")
    other_tab.press("Enter")
    other_tab.wait_until("localStorage.length")
    other_tab.close()

    page.call("Page.bringToFront")
    page.wait_until("localStorage.length")
    page.fill_setting("key", " sesame ")
    page.press("Enter")
    page.wait_until(BOX_HAS_FOCUS)
    assert page.evaluate("({...localStorage})") == {"longstride.limit": "3"}
    assert page.evaluate("sessionStorage['longstride.key']") == "sesame"


@pytest.mark.parametrize(("name", "value"), [("limit", "0"), ("temperature", "-1")])
def test_a_setting_out_of_range_is_refused_and_escape_discards_it(page, agent, name, value):
    page.click("#open-settings")
    page.fill_setting(name, value)
    page.press("Enter")
    assert page.evaluate("$('dialog').open")

    page.press("Escape")
    page.wait_until(BOX_HAS_FOCUS)
    agent.director.set_output("</think>a")
    page.chat("one")
    assert page.texts(".text") == ["a"]
    assert page.evaluate("localStorage.length") == 0

    page.click("#open-settings")
    assert page.evaluate(f"$('[name={name}]').value") == ""


def test_a_double_click_stops_once_and_sends_once(page, agent, monkeypatch):
    agent.director.set_output("</think>a")
    monkeypatch.setattr(generation, "KEEP_ALIVE_SECONDS", 0.005)
    brake = StepLimiter(agent.engine, monkeypatch)
    page.submit("one")
    agent.wait_for_admitted(1)
    page.click("#send", num_clicks=2)
    page.wait_until_idle()
    assert page.draft == "one"
    assert len(page.chat_requests) == 1

    agent.wait_for_admitted(0)
    page.click("#message")
    page.type("!")
    page.click("#send", num_clicks=2)
    agent.wait_for_admitted(1)
    brake.release()
    page.wait_until_idle()
    assert page.transcript == ["one!", "a"]
    assert len(page.chat_requests) == 2


def test_the_view_follows_a_stream_until_the_reader_scrolls_away(page, agent, monkeypatch):
    agent.director.set_output("</think>" + "7\n" * 300)
    brake = StepLimiter(agent.engine, monkeypatch)

    def stream_more():
        """It counts digits, since the line breaks leave the text whenever it is parsed as Markdown."""
        num_digits = "($('.text').textContent.match(/7/g) ?? []).length"
        wanted = page.evaluate(num_digits) + 5
        brake.max_steps += 20
        page.wait_until(f"{num_digits} >= {wanted}")

    # Neither a growing message box nor a shrinking window counts as scrolling away.
    page.submit("count\n" * 40)
    for _ in range(2):
        page.type("line")
        page.press("Enter", shift=True)
        stream_more()
        assert page.is_scrolled_to_end

    page.resize(width=320, height=300, mobile=False)
    stream_more()
    assert page.is_scrolled_to_end

    page.evaluate("$('main').scrollTop = 10")
    page.type("more\n")
    stream_more()
    assert page.evaluate("$('main').scrollTop") == 10


def test_a_page_of_another_origin_cannot_flush_the_cache(tab, agent, one_slot, monkeypatch):
    flushes = []
    monkeypatch.setattr(agent.engine, "flush_cache", lambda: flushes.append(True))

    def flush_from(origin):
        tab.navigate(f"{origin}/version")
        options = "{mode: 'no-cors', referrerPolicy: 'no-referrer'}"
        tab.evaluate(f"fetch('{agent.url}/flush_cache', {options}).then(() => 0)")

    flush_from(one_slot.url)
    assert len(flushes) == 0
    flush_from(agent.url)
    assert len(flushes) == 1


def test_the_page_fits_a_phone_and_has_a_dark_theme(page, agent):
    background = "getComputedStyle(document.body).backgroundColor"
    light_background = page.evaluate(background)
    page.resize(width=320, height=480, mobile=True)
    page.call("Emulation.setEmulatedMedia", features=[{"name": "prefers-color-scheme", "value": "dark"}])

    agent.director.set_output("</think>" + "7" * 400)
    page.type("8" * 300)
    page.click("#send")
    page.wait_until_idle()
    assert page.evaluate("document.documentElement.scrollWidth") <= 320
    assert page.evaluate("$('main').scrollWidth") <= 320
    assert page.evaluate("$('.again').getBoundingClientRect().bottom <= $('footer').getBoundingClientRect().top")
    assert page.evaluate(background) != light_background


def test_a_key_is_asked_for_and_the_stats_are_the_servers(tab, agent_folder, monkeypatch):
    options = {"speculative_num_draft_tokens": 4, "speculative_verify": "fixed"}
    with server_thread(agent_folder, api_keys=[API_KEY], context_length=256, **options) as server:
        tab.visit(server, ready="$('[name=key]:focus')")
        tab.submit("wrong")
        tab.wait_until("$('#error').textContent.includes('refused')")

        tab.evaluate("$('#open-settings').click()")
        tab.fill_setting("key", API_KEY)
        tab.press("Enter")
        tab.wait_until(HAS_MODEL_NAME)
        assert API_KEY not in tab.evaluate("JSON.stringify(localStorage)")

        # One token, and then three verify steps of four, each of which takes half a second by the front end's clock.
        director = OutputScripter(server.front_end)
        director.set_output("</think>" + "7" * 11)
        prompt_ids = server.front_end.inputs.encode_chat([{"role": "user", "content": "count"}])
        replace_proposals(server.engine, [prompt_ids + director.tokens], accuracy=1)
        clock = SimpleNamespace(monotonic=lambda: server.engine.speculator.num_rounds / 2)
        monkeypatch.setattr(output_processor, "time", clock)

        tab.chat("count")
        assert tab.texts(".stats") == ["13 tokens · 8.0 tokens/s · accept length 4.00"]
        assert server.http.get("/v1/models").status_code == 401

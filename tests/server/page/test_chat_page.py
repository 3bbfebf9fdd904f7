"""The chat page, in a real browser."""

import json
import re
from types import SimpleNamespace

import pytest

from longstride.frontend import output_processor
from longstride.server.common import generation
from tests.frontend.agents import Director
from tests.server.page.browser import CHROMIUM, Tab, browser_process
from tests.server.running import Brake, server_thread
from tests.speculation.drafters import steer

KEY = "sesame-é"
IDLE = "$('#send').textContent === 'Send'"
AT_END = "$('main').scrollHeight - $('main').scrollTop - $('main').clientHeight < 2"


@pytest.fixture(scope="module")
def browser(tmp_path_factory):
    if not CHROMIUM:
        pytest.skip("needs chromium on the PATH")
    with browser_process(tmp_path_factory.mktemp("profile")) as browser:
        yield browser


@pytest.fixture
def tab(browser, agent, monkeypatch):
    monkeypatch.setattr(agent.bursts, "is_enabled", False)  # a braked engine would keep its burst
    tab = Tab(browser)
    tab.call("Storage.clearDataForOrigin", origin=agent.url, storageTypes="local_storage")
    yield tab
    assert not tab.events("Runtime.exceptionThrown")
    browser.call("Target.closeTarget", targetId=tab.target)
    agent.wait_for_places(0)


@pytest.fixture
def page(tab, agent):
    visit(tab, agent)
    return tab


def visit(tab, server, ready="$('#model').textContent === 'tiny/model' && $('#message:focus')"):
    tab.call("Page.navigate", url=server.url)
    tab.wait(f"$('#model') && {ready}")


def say(tab, text):
    tab.type(text)
    tab.press("Enter")
    tab.wait(IDLE)


def reload(tab):
    tab.run("window.isOld = true")
    tab.call("Page.reload")
    tab.wait("!window.isOld && $('#model')?.textContent === 'tiny/model' && $('#message:focus')")


def fill(tab, name, value):
    tab.run(f"($('[name={name}]').focus(), $('[name={name}]').select())")
    tab.type(value)


def requests(tab):
    sent = (event["request"] for event in tab.events("Network.requestWillBeSent"))
    return [json.loads(request["postData"]) for request in sent if request["method"] == "POST"]


def test_the_page_needs_no_key_and_forbids_other_sources(agent):
    policy = agent.http.get("/").headers["content-security-policy"]
    assert policy.startswith("default-src 'none';") and not re.search("unsafe|http|data:|[*]", policy)
    assert agent.http.get("/page/index.html").status_code == 404


def test_a_chat_has_folded_reasoning_and_shows_markup_as_text(page, agent):
    markup = "<img src=x onerror=alert(1)>\n  **é** &amp; <script>1</script>"
    agent.director.says(f"<i>so</i></think>{markup}")
    say(page, "<b>one</b>")
    assert (page.text(".question"), page.text(".text"), page.text(".reasoning")) == (["<b>one</b>"], [markup], [""])
    assert page.text("summary") == ["Thought for 9 tokens"]
    page.click("summary")
    assert page.text(".reasoning") == ["<i>so</i>"] and not page.text(":is(.question, .text, .reasoning) *")
    assert re.fullmatch(r"\d+ tokens · [\d.]+ tokens/s", page.text(".figures")[0])
    assert all(each["request"]["url"].startswith(agent.url) for each in page.events("Network.requestWillBeSent"))
    assert not page.events("Log.entryAdded")
    assert page.run("(() => { try { $('.text').innerHTML = 'x'; } catch (error) { return error.name; } })()")

    page.click("#message")
    say(page, "two")
    agent.director.says("</think>other")
    page.click(".answer:last-child .again")
    page.wait(IDLE)
    assert page.text(".text") == [markup, "other"] and requests(page)[1] == requests(page)[2]
    assert [message["content"] for message in requests(page)[2]["messages"]] == ["<b>one</b>", markup, "two"]


def test_an_answer_streams_and_stops_and_a_new_chat_ends_it(page, agent, monkeypatch):
    agent.director.says("</think>" + "7" * 999)
    brake = Brake(agent.front_end.client.engine, monkeypatch)
    for leave, turns in [(lambda: page.press("Escape"), 2), (lambda: page.click("#send"), 4)]:
        page.type("count")
        page.press("Enter")
        brake.allowed += 20
        page.wait("$('[aria-busy] .text')?.textContent.includes('77')")
        assert "tokens/s" in page.text(".figures")[-1] and page.text("#send") == ["Stop"]
        leave()
        page.wait(IDLE)
        assert page.text(".figures")[-1].endswith("stopped") and len(page.text("article")) == turns
        agent.wait_for_places(0)
    assert requests(page)[1]["messages"][1]["content"] == page.text(".text")[0]
    page.type("more")
    page.press("Enter")
    agent.wait_for_places(1)
    page.click("#new")
    agent.wait_for_places(0)
    brake.release()
    agent.director.says("</think>fresh")
    say(page, "anew")
    assert page.text(".question, .text") == ["anew", "fresh"] and len(requests(page)[-1]["messages"]) == 1


def test_settings_reach_the_request_and_outlast_the_page(page, agent):
    page.click("#open-settings")
    for value in ("Be brief.", "0", "3"):
        page.type(value)
        page.press("Tab")
    page.run("$('select').value = 'off'")
    page.click("dialog button")
    page.wait("localStorage.length")
    visit(page, agent)
    agent.director.says("12345")
    say(page, "hello")
    assert (page.text(".text"), requests(page)[0]["temperature"]) == (["123"], 0)
    assert "system:Be brief." in agent.director.prompt and "cut off" in page.text(".figures")[0]


def test_enter_sends_neither_with_shift_nor_while_composing(page, agent):
    agent.director.says("</think>a")
    page.press("Enter")
    page.type("one")
    page.press("Enter", shift=True)
    page.call("Input.imeSetComposition", text="にほん", selectionStart=3, selectionEnd=3)
    page.call("Input.dispatchKeyEvent", type="rawKeyDown", key="Enter", windowsVirtualKeyCode=13)
    assert not page.text("article")
    say(page, "日本")
    assert page.text(".question") == ["one\n日本"]


def test_errors_are_plain_and_give_the_message_back(page, agent):
    say(page, "7" * 3000)
    assert "maximum context length is 2048" in page.text("#error")[0]
    assert not page.text("article") and page.run("$('#message').value") == "7" * 3000
    assert "new chat" not in page.text("#error")[0]
    page.run("$('#message').select()")
    agent.director.says("</think>a")
    say(page, "short")
    say(page, "7" * 3000)
    assert page.text("#error")[0].endswith("or start a new chat") and page.text(".question") == ["short"]
    page.call("Network.setBlockedURLs", urls=["*/v1/*"])
    say(page, "")
    assert "cannot be reached" in page.text("#error")[0]


def test_an_answer_that_fails_midway_keeps_its_text(page, agent, monkeypatch):
    agent.director.says("</think>" + "7" * 999)
    Brake(agent.front_end.client.engine, monkeypatch).allowed = 20
    page.type("count")
    page.press("Enter")
    page.wait("$('.text')?.textContent")
    agent.http.post("/abort_request", json={"abort_all": True})
    page.wait(IDLE)
    assert "aborted" in page.text("#error")[0] and page.text(".text")[0].startswith("7")


def test_again_removes_nothing_until_its_replacement_arrives(page, agent, monkeypatch):
    agent.director.says("</think>a")
    for question in ("one", "two"):
        say(page, question)
    finished = ["one", "a", "two", "a"]
    page.call("Network.setBlockedURLs", urls=["*/v1/*"])
    for _ in range(2):
        page.click(".answer:last-child .again")
        page.wait(f"{IDLE} && $('#error').textContent")
    assert page.text(".question, .text") == finished and not page.run("$('#message').value")

    page.call("Network.setBlockedURLs", urls=[])
    agent.director.says("</think>" + "7" * 999)
    brake = Brake(agent.front_end.client.engine, monkeypatch)
    page.click(".answer:last-child .again", counts=(1, 2))
    agent.wait_for_places(1)
    assert page.text(".question, .text") == finished
    brake.allowed = 20
    page.wait("$('[aria-busy] .text')?.textContent")
    agent.http.post("/abort_request", json={"abort_all": True})
    page.wait(IDLE)
    assert page.text(".question, .text") == finished and len(requests(page)) == 5


def test_a_reload_keeps_the_conversation_the_draft_and_an_unfinished_turn(page, agent, monkeypatch):
    agent.director.says("so</think>a")
    say(page, "one")
    page.type("two")
    shown = page.text("article")
    reload(page)
    assert page.text("article") == shown and page.run("$('#message').value") == "two"

    agent.director.says("</think>" + "7" * 999)
    brake = Brake(agent.front_end.client.engine, monkeypatch)
    page.press("Enter")
    agent.wait_for_places(1)
    reload(page)
    assert page.text("article") == shown and page.run("$('#message').value") == "two"

    agent.wait_for_places(0)
    page.press("Enter")
    brake.allowed = 20
    page.wait("$('[aria-busy] .text')?.textContent")
    reload(page)
    assert page.text(".question") == ["one", "two"] and page.text(".text")[1].startswith("7")
    assert page.text(".figures")[1].endswith("interrupted")
    assert requests(page)[-1]["messages"][1] == {"role": "assistant", "content": "a", "reasoning_content": "so"}

    page.click("#new")
    reload(page)
    assert not page.text("article")


def test_damaged_or_full_storage_leaves_the_page_working(tab, agent):
    script = """
        sessionStorage.setItem('longstride.conversation', '{"turns": [');
        Storage.prototype.setItem = () => { throw new Error('full'); };
    """
    tab.call("Page.enable")
    tab.call("Page.addScriptToEvaluateOnNewDocument", source=script)
    visit(tab, agent)
    tab.click("#open-settings")
    fill(tab, "limit", "3")
    tab.press("Enter")
    tab.wait("$('#message:focus')")
    agent.director.says("</think>12345")
    say(tab, "one")
    assert requests(tab)[0]["max_tokens"] == 3 and not tab.run("$('#unsaved').hidden")


def test_a_tab_saves_only_the_settings_that_it_changed(page, agent, browser):
    page.click("#open-settings")
    other = Tab(browser)
    visit(other, agent)
    other.click("#open-settings")
    fill(other, "limit", "3")
    other.press("Enter")
    other.wait("localStorage.length")
    browser.call("Target.closeTarget", targetId=other.target)
    page.call("Page.bringToFront")
    page.wait("localStorage.length")
    fill(page, "key", " sesame ")
    page.press("Enter")
    page.wait("$('#message:focus')")
    assert page.run("({...localStorage})") == {"longstride.limit": "3"}
    assert page.run("sessionStorage['longstride.key']") == "sesame"


@pytest.mark.parametrize(("name", "value"), [("limit", "0"), ("temperature", "-1")])
def test_a_setting_out_of_range_is_refused_and_esc_discards_it(page, agent, name, value):
    page.click("#open-settings")
    fill(page, name, value)
    page.press("Enter")
    assert page.run("$('dialog').open")
    page.press("Escape")
    page.wait("$('#message:focus')")
    agent.director.says("</think>a")
    say(page, "one")
    assert page.text(".text") == ["a"] and not page.run("localStorage.length")
    page.click("#open-settings")
    assert page.run(f"$('[name={name}]').value") == ""


def test_a_double_click_sends_once_and_stops_once(page, agent, monkeypatch):
    agent.director.says("</think>a")
    monkeypatch.setattr(generation, "KEEP_ALIVE_SECONDS", 0.005)
    brake = Brake(agent.front_end.client.engine, monkeypatch)
    page.type("one")
    page.press("Enter")
    agent.wait_for_places(1)
    page.click("#send", counts=(1, 2))
    page.wait(IDLE)
    assert page.run("$('#message').value") == "one" and len(requests(page)) == 1

    agent.wait_for_places(0)
    page.click("#message")
    page.type("!")
    page.click("#send", counts=(1, 2))
    agent.wait_for_places(1)
    brake.release()
    page.wait(IDLE)
    assert page.text(".question, .text") == ["one!", "a"] and len(requests(page)) == 2


def test_the_view_follows_an_answer_until_the_reader_scrolls_away(page, agent, monkeypatch):
    def grow():
        length = page.run("$('.text').textContent.length")
        brake.allowed += 20
        page.wait(f"$('.text').textContent.length > {length} + 10")

    agent.director.says("</think>" + "7\n" * 300)
    brake = Brake(agent.front_end.client.engine, monkeypatch)
    page.type("count\n" * 40)
    page.press("Enter")
    for _ in range(2):
        page.type("line")
        page.press("Enter", shift=True)
        grow()
        assert page.run(AT_END)
    page.call("Emulation.setDeviceMetricsOverride", width=320, height=300, deviceScaleFactor=1, mobile=False)
    grow()
    assert page.run(AT_END)
    page.run("$('main').scrollTop = 10")
    page.type("more\n")
    grow()
    assert page.run("$('main').scrollTop") == 10


def test_a_page_of_another_origin_cannot_flush_the_cache(tab, agent, one_slot, monkeypatch):
    flushes = []
    monkeypatch.setattr(agent.front_end.client.engine, "flush_cache", lambda: flushes.append(1))
    for origin, expected in ((one_slot.url, []), (agent.url, [1])):
        tab.call("Page.navigate", url=f"{origin}/version")
        tab.wait(f"location.origin === '{origin}'")
        tab.run(f"fetch('{agent.url}/flush_cache', {{mode: 'no-cors', referrerPolicy: 'no-referrer'}}).then(() => 0)")
        assert flushes == expected


def test_a_phone_in_the_dark(page, agent):
    light = page.run("getComputedStyle(document.body).backgroundColor")
    page.call("Emulation.setDeviceMetricsOverride", width=320, height=480, deviceScaleFactor=1, mobile=True)
    page.call("Emulation.setEmulatedMedia", features=[{"name": "prefers-color-scheme", "value": "dark"}])
    agent.director.says("</think>" + "7" * 400)
    page.type("8" * 300)
    page.click("#send")
    page.wait(IDLE)
    assert page.run("[document.documentElement, $('main')].map((e) => e.scrollWidth <= 320)") == [True, True]
    assert page.run("$('.again').getBoundingClientRect().bottom <= $('footer').getBoundingClientRect().top")
    assert page.run("getComputedStyle(document.body).backgroundColor") != light


def test_a_key_is_asked_for_and_the_figures_are_the_servers(tab, agent_folder, monkeypatch):
    fixed = {"speculative_num_draft_tokens": 4, "speculative_verify": "fixed"}
    with server_thread(agent_folder, api_keys=[KEY], context_length=256, **fixed) as keyed:
        visit(tab, keyed, "$('[name=key]:focus')")
        tab.type("wrong")
        tab.press("Enter")
        tab.wait("$('#error').textContent.includes('refused')")
        tab.run("($('#open-settings').click(), $('[name=key]').focus(), $('[name=key]').select())")
        tab.type(KEY)
        tab.press("Enter")
        tab.wait("$('#model').textContent === 'tiny/model'")
        assert KEY not in tab.run("JSON.stringify(localStorage)")

        # One token, and then three steps of four, each of which takes half a second by the pipeline's clock.
        director, engine = Director(keyed.front_end), keyed.front_end.client.engine
        director.says("</think>" + "7" * 11)
        prompt = keyed.front_end.inputs.encode_chat([{"role": "user", "content": "count"}])
        steer(engine, [prompt + director.tokens], 1)
        monkeypatch.setattr(output_processor, "time", SimpleNamespace(monotonic=lambda: engine.speculator.rounds / 2))
        say(tab, "count")
        assert tab.text(".figures") == ["13 tokens · 8.0 tokens/s · accept length 4.00"]
        assert keyed.http.get("/v1/models").status_code == 401

"""The tree from which the chat page builds a message."""

import json

import pytest

from longstride.server.chat_page import MAX_MARKDOWN_CHARACTERS
from longstride.server.markdown import parse_markdown


def element(tag, *children, **attributes):
    return {"tag": tag, "children": list(children), **attributes}


def test_lists_tables_and_an_unclosed_fence_become_elements():
    ordered_list, table, code = parse_markdown("3. `a`\n\n| b |\n|--:|\n\n```py\n<c>\n")
    assert ordered_list == element("ol", element("li", element("code", "a")), start=3)
    assert table == element("table", element("thead", element("tr", element("th", "b", align="right"))))
    assert code == element("pre", "<c>\n", language="py")


@pytest.mark.parametrize(
    "text",
    ["<script>a</script>", "[a](javascript:b)", "[a](data:image/png;base64,b)", "[a](/flush_cache)", "<vbscript:a>"],
)
def test_html_and_unsafe_links_stay_text(text):
    assert parse_markdown(text) == [element("p", text)]


def test_an_image_is_only_a_link():
    link = element("a", "a", href="http://localhost/b")
    assert parse_markdown("![a](http://localhost/b)") == [element("p", "!", link)]


def test_deep_emphasis_is_flattened_and_keeps_its_text():
    tree = json.dumps(parse_markdown("**" * 2000 + "middle" + "**" * 2000))
    assert "middle" in tree
    assert tree.count("strong") < 40


def test_the_route_refuses_a_text_that_is_too_long(one_slot):
    assert one_slot.http.post("/page/markdown", json={"text": "a"}).json() == {"blocks": [element("p", "a")]}
    assert one_slot.http.post("/page/markdown", json={"text": "a" * (MAX_MARKDOWN_CHARACTERS + 1)}).status_code == 400

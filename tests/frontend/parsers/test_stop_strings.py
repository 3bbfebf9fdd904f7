from hypothesis import given
from hypothesis import strategies as st

from longstride.frontend.parsers.stop_strings import StopStrings

STOP_STRING = st.text("abc", min_size=1, max_size=4)


def without_partial_stop(text, stops):
    for start in range(len(text)):
        if any(stop.startswith(text[start:]) for stop in stops):
            return text[:start]
    return text


@given(st.lists(st.text("abc", max_size=4), max_size=8), st.lists(STOP_STRING, max_size=3))
def test_exactly_the_text_that_cannot_be_part_of_a_stop_string_is_released(chunks, stops):
    matcher = StopStrings(stops)
    text = ""
    released = ""
    for chunk in chunks:
        text += chunk
        released += matcher.add(chunk)

        starts = [text.index(stop) for stop in stops if stop in text]
        assert (matcher.match is not None) == bool(starts)
        if starts:
            assert released == text[: min(starts)]
            return
        assert released == without_partial_stop(text, stops)
    assert released + matcher.flush() == text


@given(st.text("abc", max_size=6), st.text("abc", max_size=6), st.lists(STOP_STRING))
def test_a_stop_string_counts_only_if_it_ends_where_stopping_is_allowed(early, late, stops):
    matcher = StopStrings(stops, include_match=True)
    released = matcher.add(early, may_stop=False)
    released += matcher.add(late)
    released += matcher.flush()

    text = early + late
    spans = []
    for stop in stops:
        for start in range(len(text)):
            end = start + len(stop)
            if text.startswith(stop, start) and end > len(early):
                spans.append((start, end))

    _, first_end = min(spans, default=(0, len(text)))
    assert released == text[:first_end]
    assert (matcher.match is not None) == bool(spans)

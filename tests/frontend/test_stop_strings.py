from hypothesis import given
from hypothesis import strategies as st

from longstride.frontend.stop_strings import StopStrings


@given(st.lists(st.text("abc", max_size=4), max_size=8), st.lists(st.text("abc", min_size=1, max_size=4), max_size=3))
def test_releases_exactly_the_text_that_cannot_be_part_of_a_stop_string(pieces, stops):
    matcher, seen, released = StopStrings(stops), "", ""
    for piece in pieces:
        seen += piece
        released += matcher.add(piece)
        assert matcher.found == any(stop in seen for stop in stops)
        if matcher.found:
            assert released == seen[: min(seen.index(stop) for stop in stops if stop in seen)]
            return
        open_starts = [start for start in range(len(seen)) if any(stop.startswith(seen[start:]) for stop in stops)]
        assert released == seen[: min(open_starts, default=len(seen))]
    assert released + matcher.flush() == seen


@given(st.text("abc", max_size=6), st.text("abc", max_size=6), st.lists(st.text("abc", min_size=1, max_size=4)))
def test_a_stop_string_counts_only_if_it_ends_where_stopping_is_allowed(early, late, stops):
    matcher, whole = StopStrings(stops, include_match=True), early + late
    released = matcher.add(early, may_stop=False) + matcher.add(late) + matcher.flush()
    spans = [(at, at + len(stop)) for stop in stops for at in range(len(whole)) if whole.startswith(stop, at)]
    _, end = min((span for span in spans if span[1] > len(early)), default=(0, None))
    assert (released, matcher.found) == (whole[:end], end is not None)

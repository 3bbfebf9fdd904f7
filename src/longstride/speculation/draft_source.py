"""Where a verify row's draft tokens come from, which the host may decide before it has seen the row's anchor."""

from collections.abc import Sequence
from typing import NamedTuple

from longstride.speculation.drafters.base import DraftSamples


class DraftSource(NamedTuple):
    """The host's part in one verify row. `DraftingOps.prepare_verify_rows` turns it into draft tokens on the device.

    The *lookahead* is the text that the host expects, from the earliest position at which the anchor can lie. If the
    host has seen the anchor, it is that token and the draft tokens. If not, it is an n-gram match, or is empty.
    """

    num_drafts: int
    lookahead: list[int]
    num_model_drafts: int = 0  # on the device, from the draft step that is in flight

    def token_ids(self, latest_ids: Sequence[int], samples: DraftSamples | None) -> list[int]:
        """Returns the draft tokens that the device chose.

        `latest_ids` are the request's tokens from the lookahead's first position up to the anchor, and `samples` are
        those of the draft step that followed the anchor.
        """
        num_latest = len(latest_ids)
        draft_ids = self.lookahead[num_latest:]
        if self.num_model_drafts and list(latest_ids) != self.lookahead[:num_latest]:
            assert samples is not None
            draft_ids[: self.num_model_drafts] = samples["token"].tolist()
        return draft_ids[: self.num_drafts]


def lookahead_length(max_drafts: int) -> int:
    """Returns how many tokens reach across a row in flight that accepts all, and then across the next row's drafts."""
    return 2 * max_drafts + 1

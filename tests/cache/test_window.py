"""The pages of sliding-window layers, without tensors."""

import random

import pytest

from longstride.cache.window import WindowAllocator, WindowSpec
from longstride.kernels.layout import Row

NUM_SLOTS = 3
MAX_BATCH_TOKENS = 70
TABLE_WIDTH = 400


@pytest.mark.parametrize(("size", "page_size", "max_drafts"), [(1, 4, 0), (8, 4, 0), (9, 4, 3), (30, 16, 7), (5, 1, 2)])
def test_the_reserved_pages_suffice_and_no_visible_page_is_given_away(size, page_size, max_drafts):
    rng = random.Random(size)
    spec = WindowSpec(size, page_size)
    num_pages = NUM_SLOTS * spec.slot_pages(max_drafts) + spec.step_pages(MAX_BATCH_TOKENS)
    allocator = WindowAllocator(spec, num_pages, NUM_SLOTS, TABLE_WIDTH, max_drafts)
    table = {}  # the page at each slot and index
    owners = {}  # the slot and index that each page was last given to
    positions = [0] * NUM_SLOTS

    def record(run):
        for index, page in enumerate(run.pages, run.first_index):
            table[run.slot, index] = page
            owners[page] = (run.slot, index)

    for _ in range(600):
        rows = []
        tokens_left = MAX_BATCH_TOKENS
        for slot in rng.sample(range(NUM_SLOTS), rng.randint(1, NUM_SLOTS)):
            if positions[slot] > 250:
                positions[slot] = rng.randrange(9) * page_size
                record(allocator.start(slot, positions[slot]))
            length = min(rng.choice([1, 1 + max_drafts, rng.randint(1, MAX_BATCH_TOKENS)]), tokens_left)
            if length:
                rows.append(Row(slot, positions[slot], length, 0, 0, rng.randint(0, min(max_drafts, length - 1))))
                tokens_left -= length

        for run in allocator.allocate(rows):
            record(run)
        for row in rows:
            end = row.position + row.length
            for position in range(max(row.position + 1 - size, 0), end + spec.lookahead(max_drafts)):
                place = (row.slot, position // page_size)
                assert owners[table[place]] == place
            positions[row.slot] = end - rng.randint(0, row.num_drafts)

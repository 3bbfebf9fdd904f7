from longstride.cache.keys import page_keys, root_key

PAGE_SIZE = 4
TOKENS = list(range(13))


def test_keys_can_be_extended_and_a_partial_page_has_none():
    keys = page_keys(root_key("a"), TOKENS, PAGE_SIZE)
    assert len(keys) == 3
    assert keys[1:] == page_keys(keys[0], TOKENS[PAGE_SIZE:], PAGE_SIZE)


def test_a_key_depends_on_the_salt_and_on_every_token_so_far():
    keys = page_keys(root_key("a"), TOKENS, PAGE_SIZE)
    assert set(keys).isdisjoint(page_keys(root_key("b"), TOKENS, PAGE_SIZE))

    for position in range(12):
        tokens = TOKENS.copy()
        tokens[position] = 999
        changed = page_keys(root_key("a"), tokens, PAGE_SIZE)
        num_same = position // PAGE_SIZE
        assert changed[:num_same] == keys[:num_same]
        assert set(changed[num_same:]).isdisjoint(keys)

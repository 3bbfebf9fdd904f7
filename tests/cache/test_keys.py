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


def test_an_image_changes_the_keys_from_the_page_where_it_begins():
    def keys_with(images):
        return page_keys(root_key("a"), TOKENS, PAGE_SIZE, images)

    variants = [keys_with(images) for images in ({}, {5: b"cat"}, {5: b"dog"}, {6: b"cat"}, {5: b"cat", 7: b"dog"})]
    assert [len(set(keys)) for keys in zip(*variants, strict=True)] == [1, 5, 5]

    first, *rest = keys_with({1: b"cat", 5: b"dog"})
    assert rest == page_keys(first, TOKENS[PAGE_SIZE:], PAGE_SIZE, {-3: b"cat", 1: b"dog"})

"""Resolving a model's name."""

import pytest

from longstride.checkpoint.source import ModelSource
from longstride.errors import LongstrideError


@pytest.mark.parametrize("name", ["", "/no/such/folder", "./absent", "a/b/c", "https://127.0.0.1/a/b", __file__])
def test_a_path_that_is_not_a_folder_is_refused_without_asking_the_hub(name):
    with pytest.raises(LongstrideError, match="folder"):
        ModelSource(name)


def test_a_dangling_link_is_not_taken_for_an_absent_file(tmp_path):
    """This happens when a snapshot of the hub's cache is mounted without its blobs."""
    (tmp_path / "generation_config.json").symlink_to("../../blobs/0")
    with pytest.raises(LongstrideError, match=r"generation_config\.json is a link to \.\./\.\./blobs/0"):
        ModelSource(tmp_path).read_json("generation_config.json")

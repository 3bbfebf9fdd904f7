"""Finding GGUF files: split ones, and by type in a folder or on a hub."""

import shutil

import gguf
import numpy as np
import pytest

from longstride.checkpoint.source import ModelSource
from longstride.errors import LongstrideError
from tests.checkpoint.gguf.files import convert, write, write_pair
from tests.checkpoint.gguf.test_weights import JOBS
from tests.checkpoint.mock_hub import mock_hub
from tests.engines import answers, new_engine

REPO = "owner/Tiny-GGUF"


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    """A folder as quantisers publish them."""
    folder, file = write_pair(tmp_path_factory.mktemp("pair"), "llama", "Q8_0")
    (place := tmp_path_factory.mktemp("repo")).joinpath("BF16").mkdir()
    for name in ("Tiny-Q8_0", "Tiny-UD-Q8_0", "Tiny-UD-Q4_K_XL", "mmproj-BF16", "a.F16", "b.F16"):
        shutil.copy(file, place / f"{name}.gguf")
    convert(folder, place / "BF16/Tiny-BF16.gguf", "llama", "Q8_0", split_max_tensors=8, small_first_shard=True)
    return place


@pytest.fixture
def hub(files, tmp_path, monkeypatch):
    with mock_hub(tmp_path, monkeypatch) as server:
        server.publish(REPO, files)
        yield server


def found(name):
    (source := ModelSource(name)).json("config.json")
    return source.gguf.file.name


@pytest.mark.parametrize(
    ("choice", "name"),
    [
        ("q8_0", "Tiny-Q8_0.gguf"),
        ("UD-Q8_0", "Tiny-UD-Q8_0.gguf"),
        ("Q4_K_XL", "Tiny-UD-Q4_K_XL.gguf"),
        ("BF16", "Tiny-BF16-00001-of-00004.gguf"),
        ("b.F16.gguf", "b.F16.gguf"),
    ],
)
def test_a_type_picks_its_file_which_then_needs_no_network(files, hub, choice, name):
    assert found(f"{files}:{choice}") == found(f"{REPO}:{choice}") == name
    hub.asked.clear()
    assert found(f"{REPO}:{choice}") == name and not hub.asked


@pytest.mark.parametrize(
    ("choice", "cause"),
    [
        (":Q6_K", "no GGUF file of the type Q6_K; use one of BF16, F16, Q8_0, UD-Q4_K_XL, UD-Q8_0"),
        (":F16", "several files of the type F16: a.F16.gguf, b.F16.gguf; name one"),
        (":IQ4_XS", "IQ4_XS are not supported"),
        (":absent.gguf", "no absent.gguf"),
        ("/absent.gguf", "there is no file"),
        ("", "no config.json.*add a type such as :Q4_K_M"),
    ],
)
def test_a_choice_that_picks_nothing_is_explained(files, hub, choice, cause):
    for place in (files, REPO):
        with pytest.raises(LongstrideError, match=cause):
            ModelSource(f"{place}{choice}").require("config.json")


def test_a_mirror_without_listings_is_asked_for_the_usual_names(hub):
    hub.lists = False
    assert found(f"{REPO}:q8_0") == "Tiny-Q8_0.gguf"
    with pytest.raises(LongstrideError, match=r"did not list the files.*Tiny-Q6_K\.gguf.*:FILE\.gguf"):
        found(f"{REPO}:Q6_K")


def test_a_type_from_a_newer_commit_leaves_the_cached_one_usable(files, hub, tmp_path_factory):
    assert found(f"{REPO}:Q8_0") == "Tiny-Q8_0.gguf"
    newer = tmp_path_factory.mktemp("repo")
    shutil.copy(files / "Tiny-Q8_0.gguf", newer / "Tiny-Q6_K.gguf")
    hub.publish(REPO, newer)
    assert found(f"{REPO}:Q6_K") == "Tiny-Q6_K.gguf"
    hub.asked.clear()
    assert [found(f"{REPO}:{type}") for type in ("Q8_0", "Q6_K")] == ["Tiny-Q8_0.gguf", "Tiny-Q6_K.gguf"]
    assert not hub.asked


def test_any_part_of_a_split_file_gives_the_whole(files, hub):
    models = (files / "Tiny-Q8_0.gguf", files / "BF16/Tiny-BF16-00003-of-00004.gguf", f"{REPO}:BF16")
    whole, *split = (answers(new_engine(model), JOBS) for model in models)
    assert split == [whole, whole]


def test_a_part_that_is_missing_or_wrong_is_named(files, tmp_path):
    first, second, third, last = sorted(shutil.copytree(files / "BF16", tmp_path / "parts").iterdir())
    with pytest.raises(LongstrideError, match="one of 4 split files, but is not named so"):
        found(shutil.copy(first, tmp_path / "renamed.gguf"))
    shutil.copy(last, second)
    with pytest.raises(LongstrideError, match="have 18 tensors, and should have 21"):
        found(first)
    third.unlink()
    with pytest.raises(LongstrideError, match=f"lacks {third.name}, which is part 3 of 4"):
        found(first)


@pytest.mark.parametrize(("architecture", "cause"), [("gemma3", "architecture gemma3"), ("llama", "the type Q2_K")])
def test_a_refusal_comes_before_the_second_part_is_downloaded(hub, tmp_path_factory, architecture, cause):
    folder = tmp_path_factory.mktemp("repo")
    tensors = [(name, np.zeros((1, 84), np.uint8), gguf.GGMLQuantizationType.Q2_K) for name in "ab"]
    write(folder / "Big-Q4_K_XL.gguf", architecture, {}, tensors, split_max_tensors=1)
    hub.publish(REPO, folder)
    with pytest.raises(LongstrideError, match=cause):
        found(f"{REPO}:Q4_K_XL")
    assert "00001-of" in str(hub.asked) and "00002-of" not in str(hub.asked)

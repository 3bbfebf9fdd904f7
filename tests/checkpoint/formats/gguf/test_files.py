"""Finding GGUF files by their type, in a folder or on a hub, and joining split ones."""

import shutil

import gguf
import numpy as np
import pytest

from longstride.checkpoint.source import ModelSource, Role
from longstride.errors import LongstrideError
from tests.checkpoint.formats.gguf.cases import JOBS
from tests.checkpoint.formats.gguf.converter import GgufTensor, convert, write_gguf, write_pair
from tests.engines import completions, new_engine

REPO = "owner/Tiny-GGUF"
SIDE_FILES = ("mmproj-BF16", "dflash-Tiny-Q8_0", "dspark-Tiny-Q4_K_M", "imatrix_unsloth")


@pytest.fixture(scope="module")
def repo_folder(tmp_path_factory):
    """A folder with several GGUF files of one model, as they are published."""
    checkpoint, file = write_pair(tmp_path_factory.mktemp("pair"), "llama", "Q8_0")
    folder = tmp_path_factory.mktemp("repo")
    for name in ("Tiny-Q8_0", "Tiny-UD-Q8_0", "Tiny-UD-Q4_K_XL", "a.F16", "b.F16", *SIDE_FILES):
        shutil.copy(file, folder / f"{name}.gguf")

    (folder / "BF16").mkdir()
    convert(checkpoint, folder / "BF16/Tiny-BF16.gguf", "llama", "Q8_0", split_max_tensors=8, small_first_shard=True)
    return folder


@pytest.fixture
def hub(hub, repo_folder):
    hub.publish(REPO, repo_folder)
    return hub


def resolve(model, role=Role.MODEL):
    """Opens all parts of a model, and returns the name of its first file."""
    source = ModelSource(model, role=role)
    source.gguf.open_checkpoint()
    return source.gguf.file.name


@pytest.mark.parametrize(
    ("selector", "expected"),
    [
        ("q8_0", "Tiny-Q8_0.gguf"),
        ("UD-Q8_0", "Tiny-UD-Q8_0.gguf"),
        ("Q4_K_XL", "Tiny-UD-Q4_K_XL.gguf"),
        ("BF16", "Tiny-BF16-00001-of-00004.gguf"),
        ("b.F16.gguf", "b.F16.gguf"),
    ],
)
def test_a_type_selects_its_file_which_then_needs_no_network(repo_folder, hub, selector, expected):
    assert resolve(f"{repo_folder}:{selector}") == expected
    assert resolve(f"{REPO}:{selector}") == expected

    hub.requested_paths.clear()
    assert resolve(f"{REPO}:{selector}") == expected
    assert not hub.requested_paths


@pytest.mark.parametrize(
    ("suffix", "cause"),
    [
        (":Q6_K", "no GGUF file of the type Q6_K; use one of BF16, F16, Q8_0, UD-Q4_K_XL, UD-Q8_0"),
        (":F16", "several files of the type F16: a.F16.gguf, b.F16.gguf; name one"),
        (":IQ1_S", "IQ1_S are not supported"),
        (":absent.gguf", "no absent.gguf"),
        ("/absent.gguf", "there is no file"),
    ],
)
def test_a_name_that_selects_no_single_file_is_explained(repo_folder, hub, suffix, cause):
    for repository in (repo_folder, REPO):
        with pytest.raises(LongstrideError, match=cause):
            ModelSource(f"{repository}{suffix}").require("config.json")


@pytest.mark.parametrize(
    ("names", "role", "expected"),
    [
        (["A-BF16", "A-Q8_0", "A-UD-Q4_K_M", *SIDE_FILES], Role.MODEL, "A-UD-Q4_K_M"),
        (["A-BF16", "A-Q8_0", *SIDE_FILES], Role.MODEL, "A-Q8_0"),
        (["z-Q5_0", "z-Q6_K", *SIDE_FILES], Role.MODEL, "z-Q5_0"),
        (["A-Q4_K_M", "dflash-A-Q8_0"], Role.DRAFTER, "dflash-A-Q8_0"),
        (["A-DFlash-Q8_0"], Role.DRAFTER, "A-DFlash-Q8_0"),
    ],
)
def test_a_repository_alone_gives_llama_cpps_default(repo_folder, hub, tmp_path, names, role, expected):
    folder = tmp_path / "A-GGUF"
    folder.mkdir()
    (folder / "config.json").write_text("{}")  # many GGUF repositories have one
    for name in names:
        shutil.copy(repo_folder / "Tiny-Q8_0.gguf", folder / f"{name}.gguf")
    hub.publish(REPO, folder)
    resolve(f"{REPO}:{names[0]}.gguf")  # another cached file does not change the choice

    assert resolve(folder, role) == f"{expected}.gguf"
    assert resolve(REPO, role) == f"{expected}.gguf"

    hub.requested_paths.clear()
    assert resolve(REPO, role) == f"{expected}.gguf"
    assert not hub.requested_paths


def test_a_repository_is_not_taken_for_gguf_without_a_sign(repo_folder, hub, model_copy):
    with pytest.raises(LongstrideError, match=r"no config\.json.*add a type such as :Q4_K_M"):
        ModelSource(repo_folder).require("config.json")
    assert ModelSource(REPO, role=Role.TOKENIZER).gguf is None

    shutil.copy(repo_folder / "Tiny-Q8_0.gguf", model_copy)
    hub.publish("owner/both-GGUF", model_copy)
    assert ModelSource("owner/both-GGUF").gguf is None


def test_a_mirror_without_listings_is_asked_for_the_usual_names(hub):
    hub.serves_listings = False

    assert resolve(f"{REPO}:q8_0") == "Tiny-Q8_0.gguf"
    with pytest.raises(LongstrideError, match=r"did not list the files.*Tiny-Q6_K\.gguf.*:FILE\.gguf"):
        resolve(f"{REPO}:Q6_K")


def test_a_type_from_a_newer_commit_leaves_the_cached_one_usable(repo_folder, hub, tmp_path_factory):
    assert resolve(f"{REPO}:Q8_0") == "Tiny-Q8_0.gguf"

    newer_commit = tmp_path_factory.mktemp("repo")
    shutil.copy(repo_folder / "Tiny-Q8_0.gguf", newer_commit / "Tiny-Q6_K.gguf")
    hub.publish(REPO, newer_commit)
    assert resolve(f"{REPO}:Q6_K") == "Tiny-Q6_K.gguf"

    hub.requested_paths.clear()
    assert resolve(f"{REPO}:Q8_0") == "Tiny-Q8_0.gguf"
    assert resolve(f"{REPO}:Q6_K") == "Tiny-Q6_K.gguf"
    assert not hub.requested_paths


def test_any_part_of_a_split_file_gives_the_whole_model(repo_folder, hub):
    expected = completions(new_engine(repo_folder / "Tiny-Q8_0.gguf"), JOBS)

    for model in (repo_folder / "BF16/Tiny-BF16-00003-of-00004.gguf", f"{REPO}:BF16"):
        assert completions(new_engine(model), JOBS) == expected


def test_a_part_that_is_misnamed_wrong_or_missing_is_named(repo_folder, tmp_path):
    parts_folder = shutil.copytree(repo_folder / "BF16", tmp_path / "parts")
    first, second, third, last = sorted(parts_folder.iterdir())

    renamed = shutil.copy(first, tmp_path / "renamed.gguf")
    with pytest.raises(LongstrideError, match="one of 4 split files, but is not named so"):
        resolve(renamed)

    shutil.copy(last, second)
    with pytest.raises(LongstrideError, match="have 18 tensors, and should have 21"):
        resolve(first)

    third.unlink()
    with pytest.raises(LongstrideError, match=f"lacks {third.name}, which is part 3 of 4"):
        resolve(first)


@pytest.mark.parametrize(("architecture", "cause"), [("gemma3", "architecture gemma3"), ("llama", "the type IQ1_S")])
def test_an_unsupported_model_is_refused_before_its_second_part_is_downloaded(
    hub, tmp_path_factory, architecture, cause
):
    folder = tmp_path_factory.mktemp("repo")
    iq1_block = np.zeros((1, 50), np.uint8)
    tensors = [GgufTensor(name, iq1_block, gguf.GGMLQuantizationType.IQ1_S) for name in "ab"]
    write_gguf(folder / "Big-Q4_K_XL.gguf", architecture, {}, tensors, split_max_tensors=1)
    hub.publish(REPO, folder)

    with pytest.raises(LongstrideError, match=cause):
        resolve(f"{REPO}:Q4_K_XL")

    assert any("00001-of" in path for path in hub.requested_paths)
    assert not any("00002-of" in path for path in hub.requested_paths)

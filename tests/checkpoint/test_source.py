import httpx
import huggingface_hub
import pytest
from huggingface_hub import errors

from longstride.checkpoint.source import ModelSource
from longstride.checkpoint.tensors import INDEX, SINGLE, find_files
from longstride.errors import LongstrideError
from tests.checkpoints import SMOLLM, edit_json

RESPONSE = httpx.Response(404, request=httpx.Request("GET", "http://127.0.0.1/"))


def failing(error):
    def download(*args, **kwargs):
        raise error

    return download


@pytest.mark.parametrize("name", ["", "/no/such/folder", "./absent", "a/b/c", "https://127.0.0.1/a/b", __file__])
def test_a_path_that_is_no_folder_is_refused_without_the_hub(name):
    with pytest.raises(LongstrideError, match="folder"):
        ModelSource(name)


@pytest.mark.parametrize(
    ("error", "cause"),
    [
        (errors.RepositoryNotFoundError("", response=RESPONSE), "neither a folder nor a model on the hub"),
        (errors.GatedRepoError("", response=RESPONSE), "gated.*HF_TOKEN"),
        (errors.RevisionNotFoundError("", response=RESPONSE), "has no revision"),
        (errors.LocalEntryNotFoundError(""), r"could not download config\.json.*network"),
        (OSError("No space left on device\nmore"), r"config\.json.*No space left on device\).*try again"),
    ],
)
def test_a_failed_download_names_its_cause(monkeypatch, error, cause):
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", failing(error))
    with pytest.raises(LongstrideError, match=cause):
        ModelSource("nobody/nothing").require("config.json")


@pytest.mark.hub
def test_a_cached_file_needs_no_network(monkeypatch):
    config = ModelSource(SMOLLM).json("config.json")
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", failing(AssertionError("asked the hub")))
    assert ModelSource(SMOLLM).json("config.json") == config
    assert config["hidden_size"] == 576
    assert ModelSource(SMOLLM).find("absent.json", download=False) is None


def test_a_link_to_nothing_is_not_taken_for_an_absent_file(tmp_path):
    """As in a snapshot that is mounted without its blobs."""
    (tmp_path / "generation_config.json").symlink_to("../../blobs/0")
    with pytest.raises(LongstrideError, match=r"generation_config\.json is a link to \.\./\.\./blobs/0"):
        ModelSource(tmp_path).json("generation_config.json")


@pytest.mark.parametrize(
    ("listed", "loaded"),
    [
        (["model-00001-of-00002.safetensors"], [SINGLE]),
        ([SINGLE, "mtp.safetensors", "gone.safetensors"], [SINGLE, "mtp.safetensors"]),
    ],
)
def test_a_stale_index_beside_a_single_file_loads(tmp_path, listed, loaded):
    for name in (SINGLE, "mtp.safetensors"):
        (tmp_path / name).touch()
    edit_json(tmp_path / INDEX, weight_map=dict(enumerate(listed)))
    assert [file.name for file in find_files(ModelSource(tmp_path))] == loaded

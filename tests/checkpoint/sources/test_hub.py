"""A start-up takes all its files from one commit, and never takes a fault of the hub for an absent file."""

import json
from unittest import mock

import httpx
import huggingface_hub
import pytest
from huggingface_hub import errors

from longstride.checkpoint.config import ModelConfig
from longstride.checkpoint.source import ModelSource
from longstride.config.options import EngineOptions
from longstride.errors import LongstrideError
from longstride.speculation.drafters.select import DrafterChoice
from longstride.startup.model_files import ModelFiles
from tests.checkpoint.sources.mock_hub import DROP_CONNECTION
from tests.checkpoints import SMOLLM

REPO = "owner/model"
USUAL_FILES = ["config.json", "tokenizer_config.json", "generation_config.json", "model.safetensors"]
ALL_FILES = [*USUAL_FILES, "chat_template.jinja", "special_tokens_map.json"]
FIRST_COMMIT = dict.fromkeys(USUAL_FILES, "one")
RESPONSE_404 = httpx.Response(404, request=httpx.Request("GET", "http://127.0.0.1/"))


@pytest.fixture
def publish(hub, tmp_path_factory):
    """Publishes a commit whose files all have the same content."""

    def publish(content, files=USUAL_FILES, repo=REPO):
        folder = tmp_path_factory.mktemp("commit")
        for file in files:
            (folder / file).write_text(content)
        return hub.publish(repo, folder)

    return publish


def start_up(source=None):
    """Looks for every file, as a start-up does, and returns the content of those that are found."""
    source = source or ModelSource(REPO)
    paths = {file: source.find(file) for file in ALL_FILES}
    return {file: path.read_text() for file, path in paths.items() if path}


@pytest.mark.parametrize("fault", [503, 403, 429, DROP_CONNECTION])
@pytest.mark.parametrize("file", ["tokenizer_config.json", "generation_config.json", "chat_template.jinja"])
def test_a_fault_is_an_error_that_names_the_file_and_is_not_remembered(hub, publish, file, fault):
    publish("one", ALL_FILES)
    hub.faults[file] = fault
    cause = f"could not download {file}.*{fault or ''}"

    with pytest.raises(LongstrideError, match=cause):
        start_up()
    with pytest.raises(LongstrideError, match=cause):  # now with a part of the commit in the cache
        start_up()

    hub.faults.clear()
    assert start_up() == dict.fromkeys(ALL_FILES, "one")


@pytest.mark.parametrize("absent_status", [404, 403])
def test_a_second_start_up_makes_no_request_even_if_the_hub_has_changed(hub, publish, absent_status):
    hub.absent_status = absent_status
    publish("one")
    assert start_up() == FIRST_COMMIT

    publish("two", ALL_FILES)
    hub.requested_paths.clear()

    assert start_up() == FIRST_COMMIT
    assert not hub.requested_paths


def test_a_new_commit_during_a_start_up_or_after_half_of_one_changes_nothing(publish, tmp_path):
    first_hash = publish("one")
    source = ModelSource(REPO)
    source.require("config.json")

    publish("two", ALL_FILES)

    assert start_up() == FIRST_COMMIT
    assert start_up(source) == FIRST_COMMIT
    assert (tmp_path / "cache/models--owner--model/refs/main").read_text() == first_hash


def test_a_worker_keeps_the_drivers_commit_when_another_program_moves_the_branch(publish):
    publish("one")
    driver_source = ModelSource(REPO)
    driver_source.require("config.json")

    publish("two")
    huggingface_hub.hf_hub_download(REPO, "config.json")

    received_commits = json.loads(json.dumps(driver_source.commits))
    assert start_up(ModelSource(REPO, commits=received_commits)) == FIRST_COMMIT
    assert start_up() == dict.fromkeys(USUAL_FILES, "two")


@pytest.mark.parametrize("fault", [503, 404, DROP_CONNECTION])  # 404 if the repository's history was rewritten
def test_another_programs_cache_serves_without_the_hub_only_if_it_is_complete(hub, publish, fault):
    publish("one")
    for file in ("config.json", "tokenizer_config.json", "model.safetensors"):
        huggingface_hub.hf_hub_download(REPO, file)
    hub.faults["*"] = fault
    with pytest.raises(LongstrideError, match=r"generation_config\.json of owner/model is not in the cache"):
        start_up()

    hub.faults.clear()
    huggingface_hub.hf_hub_download(REPO, "generation_config.json")
    hub.faults["*"] = fault
    assert start_up() == FIRST_COMMIT


def test_a_cached_listing_tells_which_files_an_offline_start_up_lacks(publish, monkeypatch):
    publish("one", [*USUAL_FILES, "chat_template.jinja"])
    huggingface_hub.snapshot_download(REPO, ignore_patterns="*.jinja")
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)

    assert ModelSource(REPO).find("tokenizer.json") is None
    with pytest.raises(LongstrideError, match=r"chat_template\.jinja .* not in the cache.*HF_HUB_OFFLINE"):
        start_up()


def test_the_tokenizer_and_the_drafter_go_to_the_download_dir(publish, tmp_path):
    commits = {
        f"{REPO}@main": publish("{}"),
        "owner/tokenizer@main": publish("{}", ["tokenizer.json"], "owner/tokenizer"),
        "owner/drafter@main": publish('{"architectures": ["DFlashDraftModel"]}', ["config.json"], "owner/drafter"),
    }
    options = EngineOptions(download_dir=str(tmp_path / "downloads"), tokenizer_path="owner/tokenizer")

    source = ModelFiles(REPO, options)
    DrafterChoice(ModelConfig.read(source), "auto", "owner/drafter", None, "auto", mixed=False)

    assert source.commits == commits
    assert len(list(tmp_path.glob("downloads/models--*"))) == 3
    assert not (tmp_path / "cache").exists()


@pytest.mark.parametrize(
    ("error", "cause"),
    [
        (errors.RepositoryNotFoundError("", response=RESPONSE_404), "neither a folder nor a model on the hub"),
        (errors.GatedRepoError("", response=RESPONSE_404), "gated.*HF_TOKEN"),
        (errors.RevisionNotFoundError("", response=RESPONSE_404), "has no revision"),
        (errors.LocalEntryNotFoundError(""), r"could not download config\.json.*network"),
        (OSError("No space left on device\nmore"), r"config\.json.*No space left on device\).*try again"),
    ],
)
def test_a_failed_download_names_its_cause(monkeypatch, error, cause):
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", mock.Mock(side_effect=error))
    with pytest.raises(LongstrideError, match=cause):
        ModelSource("nobody/nothing").require("config.json")


@pytest.mark.hub
def test_a_cached_file_of_a_real_model_needs_no_network(monkeypatch):
    config = ModelSource(SMOLLM).read_json("config.json")
    assert config["hidden_size"] == 576

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", mock.Mock(side_effect=AssertionError("asked the hub")))

    assert ModelSource(SMOLLM).read_json("config.json") == config
    assert ModelSource(SMOLLM).find("absent.json", download=False) is None

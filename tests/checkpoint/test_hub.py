"""A start takes all its files from one commit, and takes no fault of the hub for an absent file."""

import json

import huggingface_hub
import pytest

from longstride.checkpoint.config import ModelConfig
from longstride.checkpoint.source import ModelSource
from longstride.config.options import EngineOptions
from longstride.errors import LongstrideError
from longstride.speculation.drafters.select import DrafterChoice
from longstride.startup.model_files import ModelFiles
from tests.checkpoint.mock_hub import DROP, mock_hub

REPO = "owner/model"
STORED = ["config.json", "tokenizer_config.json", "generation_config.json", "model.safetensors"]
ASKED = [*STORED, "chat_template.jinja", "special_tokens_map.json"]


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with mock_hub(tmp_path / "cache", monkeypatch) as server:
        yield server


@pytest.fixture
def publish(hub, tmp_path_factory):
    def publish(content, names=STORED, repo=REPO):
        folder = tmp_path_factory.mktemp("commit")
        for name in names:
            (folder / name).write_text(content)
        return hub.publish(repo, folder)

    return publish


def start(source=None):
    """The content of each file that a start finds."""
    source = source or ModelSource(REPO)
    return {name: path.read_text() for name in ASKED if (path := source.find(name))}


@pytest.mark.parametrize("fault", [503, 403, 429, DROP])
@pytest.mark.parametrize("file", ["tokenizer_config.json", "generation_config.json", "chat_template.jinja"])
def test_a_fault_is_an_error_that_names_the_file_and_is_not_remembered(hub, publish, file, fault):
    publish("one", ASKED)
    hub.faults[file] = fault
    for _ in ("from an empty cache", "from a part of the commit"):
        with pytest.raises(LongstrideError, match=f"could not download {file}.*{fault or ''}"):
            start()
    hub.faults.clear()
    assert start() == dict.fromkeys(ASKED, "one")


@pytest.mark.parametrize("absent", [404, 403])
def test_a_second_start_asks_nothing_whatever_the_hub_has_by_then(hub, publish, absent):
    hub.absent = absent
    publish("one")
    assert start() == dict.fromkeys(STORED, "one")
    publish("two", ASKED)
    hub.asked.clear()
    assert start() == dict.fromkeys(STORED, "one")
    assert not hub.asked


def test_a_commit_during_a_start_or_after_half_of_one_changes_nothing(hub, publish, tmp_path):
    first = publish("one")
    source = ModelSource(REPO)
    source.require("config.json")
    publish("two", ASKED)
    assert start() == start(source) == dict.fromkeys(STORED, "one")
    assert (tmp_path / "cache/models--owner--model/refs/main").read_text() == first


def test_another_rank_keeps_the_commit_when_another_program_moves_the_branch(publish):
    publish("one")
    source = ModelSource(REPO)
    source.require("config.json")
    publish("two")
    huggingface_hub.hf_hub_download(REPO, "config.json")
    assert start(ModelSource(REPO, commits=json.loads(json.dumps(source.commits)))) == dict.fromkeys(STORED, "one")
    assert start() == dict.fromkeys(STORED, "two")


@pytest.mark.parametrize("fault", [503, 404, DROP])  # 404 where the repository's history was rewritten
def test_a_cache_from_another_program_serves_without_the_hub_only_if_it_is_complete(hub, publish, fault):
    publish("one")
    for name in ("config.json", "tokenizer_config.json", "model.safetensors"):
        huggingface_hub.hf_hub_download(REPO, name)
    hub.faults["*"] = fault
    with pytest.raises(LongstrideError, match=r"generation_config\.json of owner/model is not in the cache"):
        start()
    hub.faults.clear()
    huggingface_hub.hf_hub_download(REPO, "generation_config.json")
    hub.faults["*"] = fault
    assert start() == dict.fromkeys(STORED, "one")


def test_a_cached_listing_says_which_files_an_offline_start_lacks(hub, publish, monkeypatch):
    publish("one", [*STORED, "chat_template.jinja"])
    huggingface_hub.snapshot_download(REPO, ignore_patterns="*.jinja")
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    assert ModelSource(REPO).find("tokenizer.json") is None
    with pytest.raises(LongstrideError, match=r"chat_template\.jinja .* not in the cache.*HF_HUB_OFFLINE"):
        start()


def test_the_tokenizer_and_the_drafter_go_to_the_download_dir(publish, tmp_path):
    commits = {
        f"{REPO}@main": publish("{}"),
        "owner/tokenizer@main": publish("{}", ["tokenizer.json"], "owner/tokenizer"),
        "owner/drafter@main": publish('{"architectures": ["DFlashDraftModel"]}', ["config.json"], "owner/drafter"),
    }
    files = ModelFiles(REPO, EngineOptions(download_dir=str(tmp_path / "own"), tokenizer_path="owner/tokenizer"))
    DrafterChoice(ModelConfig.read(files), "auto", "owner/drafter", None, "auto", mixed=False)
    assert files.commits == commits
    assert len(list(tmp_path.glob("own/models--*"))) == 3
    assert not (tmp_path / "cache").exists()

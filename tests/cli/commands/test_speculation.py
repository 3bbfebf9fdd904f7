"""The speculation flags and keywords choose the same drafter, in a real engine."""

import gc
import json

import pytest

from longstride import LLM, LongstrideError
from longstride.cli import main
from longstride.config.fields import to_flag
from tests.checkpoints import edit_json
from tests.speculation.drafters import write_drafter, write_target_and_drafter

SMALL = {"context_length": 64, "threads": 1, "max_running_requests": 2}
CONFIG = {"method": "dspark", "model": "dspark", "num_speculative_tokens": 2, "enable_adaptive_verification": False}
SGLANG_MTP = {"speculative_algo": "NEXTN", "speculative_num_steps": 3, "speculative_eagle_topk": 1}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Writes a target model with an MTP layer, and draft models beside it."""
    folder = tmp_path_factory.mktemp("model")
    write_target_and_drafter(folder, "nextn")
    for name, layout in [("dflash", "dflash-early"), ("dspark", "dspark-rnn"), ("misfit", "dflash-early")]:
        write_drafter(folder / name, layout)
    edit_json(folder / "misfit/config.json", hidden_size=128)
    yield folder
    gc.unfreeze()


@pytest.fixture(autouse=True)
def work_in_the_models_folder(folder, monkeypatch):
    monkeypatch.chdir(folder)


def to_argv(keywords):
    argv = []
    for name, value in (SMALL | keywords).items():
        argv += [to_flag(name), str(value)]
    return argv


def speculation_of(engine):
    """Returns an engine's algorithm, its number of draft tokens and whether it verifies adaptively, or None."""
    speculator = engine.speculator
    if speculator is None:
        return None
    return (speculator.drafter.algorithm, speculator.drafter.num_drafts, speculator.policy.adaptive)


def speculation_of_llm(keywords):
    llm = LLM(".", **SMALL, **keywords)
    return speculation_of(llm._front_end.client.engine)


@pytest.fixture
def speculation_of_server(monkeypatch):
    """Loads what a `serve` line asks for, and returns its engine's speculation."""

    def run(argv):
        recorded = []

        def record(front_end, listener, settings):
            recorded.append(speculation_of(front_end.client.engine))

        monkeypatch.setattr("longstride.server.lifecycle.serve", record)
        assert main(["serve", ".", "--port", "0", *argv]) == 0
        return recorded[0]

    return run


@pytest.mark.parametrize(
    ("keywords", "expected"),
    [
        ({"speculative_algorithm": "none"}, None),
        ({"speculative_algorithm": "nGram", "speculative_num_draft_tokens": 5}, ("NGRAM", 4, True)),
        ({"speculative_algorithm": "AUTO", "spec_tokens": 2, "speculative_verify": "fixed"}, ("NEXTN", 2, False)),
        (SGLANG_MTP | {"speculative_num_draft_tokens": 4}, ("NEXTN", 3, True)),
        ({"speculative_draft_model_path": "dflash"}, ("DFLASH", 5, True)),
        ({"speculative_draft_model": "dflash", "speculative_dflash_block_size": 4}, ("DFLASH", 3, True)),
        ({"spec_method": "dspark", "spec_model": "dspark", "speculative_dspark_block_size": 4}, ("DSPARK", 4, True)),
        ({"speculative_config": json.dumps(CONFIG)}, ("DSPARK", 2, False)),
    ],
)
def test_each_spelling_works_as_a_flag_and_as_a_keyword(speculation_of_server, keywords, expected):
    assert speculation_of_server(to_argv(keywords)) == expected
    assert speculation_of_llm(keywords) == expected


def test_vllms_config_works_as_a_dict_and_after_its_short_flag(speculation_of_server):
    expected = ("DSPARK", 2, False)
    text = json.dumps(CONFIG)

    assert speculation_of_llm({"speculative_config": CONFIG}) == expected
    assert speculation_of_server([*to_argv({}), "-sc", text]) == expected
    assert speculation_of_server([*to_argv({}), f"-sc={text}"]) == expected


@pytest.mark.parametrize(
    ("keywords", "cause"),
    [
        ({"speculative_eagle_topk": 4}, "--speculative-eagle-topk 4 asks for a tree"),
        ({"speculative_draft_model_path": "misfit"}, "hidden_size is 128 and the target's 64"),
        ({"speculative_verify": "always"}, "one of adaptive, fixed"),
    ],
)
def test_the_library_and_the_server_give_the_same_one_line_error(capsys, keywords, cause):
    with pytest.raises(LongstrideError, match=cause) as raised:
        LLM(".", **SMALL, **keywords)

    assert main(["serve", ".", "--port", "0", *to_argv(keywords)]) == 1
    assert capsys.readouterr().err.splitlines() == [f"error: {raised.value}"]


@pytest.mark.parametrize(
    ("keywords", "has_notice"),
    [({}, False), ({"speculative_algorithm": "none"}, False), ({"speculative_config": json.dumps(CONFIG)}, True)],
)
def test_bench_step_never_speculates(monkeypatch, caplog, keywords, has_notice):
    recorded = []

    def record(engine, **sizes):
        recorded.append(speculation_of(engine))
        return []

    monkeypatch.setattr("longstride.bench.step.measure_steps", record)
    assert main(["bench", "step", ".", *to_argv(keywords)]) == 0
    assert recorded == [None]
    assert ("speculation flags are ignored" in caplog.text) == has_notice

import gc
import json
import shlex

import pytest

from longstride import LLM, LongstrideError
from longstride.cli import main
from tests.checkpoints import edit_json
from tests.speculation.drafters import write_drafter, write_pair

SMALL = {"context_length": 64, "threads": 1, "max_running_requests": 2}
CONFIG = {"method": "dspark", "model": "dspark", "num_speculative_tokens": 2, "enable_adaptive_verification": False}
SGLANG_MTP = {"speculative_algo": "NEXTN", "speculative_num_steps": 3, "speculative_eagle_topk": 1}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """A target with an MTP layer, and drafters beside it."""
    folder = tmp_path_factory.mktemp("model")
    write_pair(folder, "nextn")
    for name, layout in [("dflash", "dflash-early"), ("dspark", "dspark-rnn"), ("misfit", "dflash-early")]:
        write_drafter(folder / name, layout)
    edit_json(folder / "misfit/config.json", hidden_size=128)
    yield folder
    gc.unfreeze()


@pytest.fixture(autouse=True)
def beside_the_drafters(folder, monkeypatch):
    monkeypatch.chdir(folder)


def flags(keywords):
    return [word for name, value in (SMALL | keywords).items() for word in (f"--{name.replace('_', '-')}", str(value))]


def chosen(engine):
    speculator = engine.speculator
    return speculator and (speculator.drafter.algorithm, speculator.drafter.num_drafts, speculator.policy.adaptive)


@pytest.fixture
def serve(monkeypatch):
    """What a `serve` line speculates with."""

    def run(words):
        seen = []
        monkeypatch.setattr(
            "longstride.server.lifecycle.serve", lambda made, *_: seen.append(chosen(made.client.engine))
        )
        assert main(["serve", ".", "--port", "0", *words]) == 0
        return seen[0]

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
def test_each_spelling_as_a_flag_and_as_a_keyword(serve, keywords, expected):
    assert serve(flags(keywords)) == chosen(LLM(".", **SMALL | keywords)._front_end.client.engine) == expected


def test_vllms_short_flag_and_its_config_as_a_dict(serve):
    expected = chosen(LLM(".", speculative_config=CONFIG, **SMALL)._front_end.client.engine)
    assert expected == ("DSPARK", 2, False)
    for joint in " =":
        assert serve(flags({}) + shlex.split(f"-sc{joint}'{json.dumps(CONFIG)}'")) == expected


@pytest.mark.parametrize(
    ("keywords", "complaint"),
    [
        ({"speculative_eagle_topk": 4}, "--speculative-eagle-topk 4 asks for a tree"),
        ({"speculative_draft_model_path": "misfit"}, "hidden_size is 128 and the target's 64"),
        ({"speculative_verify": "always"}, "one of adaptive, fixed"),
    ],
)
def test_a_refusal_is_one_line(capsys, keywords, complaint):
    with pytest.raises(LongstrideError, match=complaint) as refusal:
        LLM(".", **SMALL | keywords)
    assert main(["serve", ".", "--port", "0", *flags(keywords)]) == 1
    assert capsys.readouterr().err.splitlines() == [f"error: {refusal.value}"]


@pytest.mark.parametrize(
    ("keywords", "notice"),
    [({}, False), ({"speculative_algorithm": "none"}, False), ({"speculative_config": json.dumps(CONFIG)}, True)],
)
def test_bench_step_never_speculates(monkeypatch, caplog, keywords, notice):
    seen = []
    monkeypatch.setattr("longstride.bench.step.measure_steps", lambda engine, **_: seen.append(chosen(engine)) or [])
    assert main(["bench", "step", ".", *flags(keywords)]) == 0
    assert seen == [None]
    assert ("speculation flags are ignored" in caplog.text) == notice

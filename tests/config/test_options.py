"""Engine options are validated all at once, take other servers' spellings, and are plain data."""

import json
import pickle
from dataclasses import asdict, replace
from pathlib import Path
from types import MappingProxyType

import pytest

from longstride import LongstrideError
from longstride.config.fields import list_options, to_flag
from longstride.config.options import TOPICS, EngineOptions

OPTION_NAMES = [option.name for option in list_options(EngineOptions)]


def test_every_option_belongs_to_exactly_one_topic():
    names = []
    for options_type in TOPICS.values():
        names += [option.name for option in list_options(options_type)]
    assert sorted(names) == sorted(OPTION_NAMES)


@pytest.mark.parametrize("name", OPTION_NAMES)
def test_a_value_of_the_wrong_type_gives_one_line_that_names_its_flag(name):
    with pytest.raises(LongstrideError, match=rf"\A{to_flag(name)} must be .*\Z"):
        EngineOptions(**{name: object()})


@pytest.mark.parametrize(
    ("name", "value", "expected"),
    [
        ("threads", True, "a positive integer"),
        ("threads", 2.0, "a positive integer"),
        ("tp_size", None, "a positive integer"),
        ("random_seed", -2, "0 or a positive integer"),
        ("mem_fraction_static", float("nan"), "above 0 and at most 1"),
        ("enforce_eager", 1, "true or false"),
        ("cudagraph_capture_sizes", [1, True], "a list of positive integers"),
        ("revision", 7, "a string"),
        ("dcp_comm_backend", "ring", "one of a2a, ag_rs"),
    ],
)
def test_an_error_says_what_was_expected_and_what_was_given(name, value, expected):
    with pytest.raises(LongstrideError) as raised:
        EngineOptions(**{name: value})
    assert str(raised.value) == f"{to_flag(name)} must be {expected}, not {value!r}"


def test_wrong_keywords_values_and_combinations_are_reported_together():
    keywords = {"lora_init_without_apply": True, "colour": 1, "dtype": "int3", "threads": 0, "dcp_size": 2}
    with pytest.raises(LongstrideError) as raised:
        EngineOptions.from_keywords(keywords)

    subjects = [line.split()[0] for line in str(raised.value).splitlines()]
    assert subjects == ["--lora-init-without-apply", "unknown", "--dtype", "--threads", "--dcp-size"]
    assert "unknown option colour" in str(raised.value)


def test_keywords_are_treated_as_flags_are(caplog):
    keywords = {"tensor_parallel_size": 1, "trust_remote_code": True, "enable_prefix_caching": False, "dtype": "half"}
    assert EngineOptions.from_keywords(keywords) == EngineOptions(disable_radix_cache=True, dtype="float16")
    assert len(caplog.messages) == 1

    with pytest.raises(LongstrideError, match="only `longstride serve` runs replicas"):
        EngineOptions.from_keywords({"dp_size": 2})


def test_a_switch_that_stands_for_a_value_is_a_keyword_too():
    assert EngineOptions.from_keywords({"cpu_moe": True}) == EngineOptions(cpu_moe_layers=999)
    assert EngineOptions.from_keywords({"cpu_moe": False}) == EngineOptions()


def test_options_become_plain_data_that_rebuilds_them():
    options = EngineOptions(
        download_dir=Path("models"),
        cudagraph_capture_sizes=range(1, 4),
        json_model_override_args=MappingProxyType({"rope_theta": 1e6}),
        context_length="2K",
        mem_fraction_static=1,
        speculative_config='{"method": "mtp", "num_speculative_tokens": 2}',
    )
    assert options.download_dir == "models"
    assert options.cudagraph_capture_sizes == [1, 2, 3]
    assert options.context_length == 2048
    assert options.speculative_algorithm == "NEXTN"

    sent = json.dumps(asdict(options))
    assert EngineOptions(**json.loads(sent)) == options
    assert pickle.loads(pickle.dumps(options)) == options


def test_a_changed_copy_is_validated_too():
    with pytest.raises(LongstrideError, match="--threads"):
        replace(EngineOptions(), threads=0)


def test_turning_speculation_off_resets_only_its_own_options():
    options = EngineOptions(threads=3, speculative_draft_model_path="drafter", speculative_num_steps=2)
    assert options.without_speculation() == EngineOptions(threads=3, speculative_algorithm="NONE")

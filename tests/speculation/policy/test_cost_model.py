"""The cost model's file in the user's cache."""

import io

import numpy as np
import pytest

from longstride.speculation.policy.cost_model import CostModel, Load, StepTiming

IDENTITY = "this machine"


def time_a_step_and_save(costs):
    costs.record(StepTiming(Load(8, 8000), num_drafts=0, draft_context_len=0, seconds=0.01))
    costs.save()


def npy_bytes(array):
    buffer = io.BytesIO()
    np.save(buffer, array)
    return buffer.getvalue()


@pytest.fixture
def saved_file(tmp_path, monkeypatch):
    monkeypatch.setenv("LONGSTRIDE_CACHE", str(tmp_path))
    time_a_step_and_save(CostModel(IDENTITY))
    [file] = (tmp_path / "costs").iterdir()
    return file


def test_a_damaged_file_is_ignored_and_replaced(saved_file):
    intact = saved_file.read_bytes()
    array = np.load(saved_file)
    damaged_contents = [
        b"",
        b"text",
        intact[:200],
        intact[:-1000] + bytes(1000),
        intact[:500] + b"\xff" * 8 + intact[508:],
        npy_bytes(np.ones((3, 3))),
        npy_bytes(array * np.nan),
        npy_bytes(array * -1),
        npy_bytes(array.astype(str)),
    ]
    for contents in damaged_contents:
        saved_file.write_bytes(contents)
        costs = CostModel(IDENTITY)
        assert not costs.has_timings
        time_a_step_and_save(costs)
        assert CostModel(IDENTITY).has_timings


def test_costs_that_cannot_be_saved_leave_nothing_behind(saved_file):
    costs = CostModel(IDENTITY)
    saved_file.unlink()
    saved_file.mkdir()
    time_a_step_and_save(costs)
    assert list(saved_file.parent.iterdir()) == [saved_file]
    assert not CostModel(IDENTITY).has_timings

"""What the routes tell the scheduler."""

import pytest


@pytest.mark.parametrize(
    ("route", "body"),
    [
        ("/v1/completions", {"prompt": [5, 6], "n": 3, "max_tokens": 1}),
        ("/v1/completions", {"prompt": [[5], [6], [7]], "max_tokens": 1}),
        ("/generate", {"input_ids": [[5], [6], [7]], "sampling_params": {"max_new_tokens": 1}}),
    ],
)
def test_the_outputs_of_a_call_are_one_group_with_its_priority(one_slot, monkeypatch, route, body):
    added = []
    add = one_slot.engine.scheduler.add

    def recording_add(request):
        add(request)
        added.append(request)

    monkeypatch.setattr(one_slot.engine.scheduler, "add", recording_add)
    assert one_slot.http.post(route, json=body | {"priority": -3}).status_code == 200
    assert [request.group_id for request in added] == [added[0].request_id] * 3
    assert [request.priority for request in added] == [-3] * 3


def test_a_priority_out_of_range_is_refused(one_slot):
    response = one_slot.http.post("/v1/completions", json={"prompt": [5], "priority": 2**63})
    assert response.status_code == 400
    assert "priority" in response.text

"""The checks that run before weights are downloaded."""

from tests.checkpoint.helpers import assert_refused
from tests.checkpoints import edit_json


def test_an_unsupported_quantization_is_refused_before_any_weight_is_requested(model_copy, hub):
    edit_json(model_copy / "config.json", quantization_config={"quant_method": "hqq"})
    hub.publish("owner/model", model_copy)

    assert_refused("owner/model", "quant_method hqq, which is not supported")

    assert any(path.endswith("config.json") for path in hub.requested_paths)
    assert not any("safetensors" in path for path in hub.requested_paths)

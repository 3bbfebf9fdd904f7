import pytest

from longstride.platform import gpu_probe


@pytest.mark.parametrize(
    ("device", "torch_version", "has_driver", "visible_devices", "expected"),
    [
        ("cpu", "2.13.0", True, None, False),
        ("cuda", "2.13.0+cpu", False, None, True),
        ("auto", "2.13.0", True, None, True),
        ("auto", "2.13.0+cu130", True, "1", True),
        ("auto", "2.13.0", True, "", False),
        ("auto", "2.13.0", False, None, False),
        ("auto", "2.13.0+cpu", True, None, False),
        ("auto", "2.13.0+xpu", False, None, True),
    ],
)
def test_a_gpu_is_expected_by_the_flag_the_torch_build_and_the_driver(
    monkeypatch, tmp_path, device, torch_version, has_driver, visible_devices, expected
):
    driver_file = tmp_path / "driver"
    if has_driver:
        driver_file.touch()
    monkeypatch.setattr(gpu_probe, "_DRIVER_FILES", [driver_file])
    monkeypatch.setattr(gpu_probe, "version", lambda name: torch_version)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    if visible_devices is not None:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible_devices)

    assert gpu_probe.expects_gpu(device) is expected

"""Guesses whether a model will run on a GPU, without the seconds that importing torch takes."""

import os
from importlib.metadata import version

_DRIVER_FILES = ("/dev/nvidiactl", "/dev/kfd", "/dev/dxg")  # NVIDIA's, AMD's, and that of any GPU under WSL
_NO_VISIBLE_DEVICES = ("", "-1")


def expects_gpu(device: str) -> bool:
    """Returns whether a value of --device probably means a GPU. Use it only where a wrong guess costs mere speed."""
    if device != "auto":
        return device != "cpu"

    _, _, torch_build = version("torch").partition("+")
    if torch_build in ("cpu", "xpu"):
        return torch_build == "xpu"
    if os.environ.get("CUDA_VISIBLE_DEVICES") in _NO_VISIBLE_DEVICES:
        return False
    return any(os.path.exists(path) for path in _DRIVER_FILES)

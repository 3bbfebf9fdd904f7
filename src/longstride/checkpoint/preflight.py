"""Checks that run before a model's weights are downloaded, so that a model that cannot be served fails at once.

They may read the small files, but no weights. A GGUF model has no small files, so `formats.gguf` checks the name of
its type before the first download, and each part's header before the next.
"""

from longstride.checkpoint.quantization import Quantization


def check_before_download(quantization: Quantization) -> None:
    """Raises if the config shows that the weights cannot be loaded.

    Weights that are already on this machine skip this, because the dry run can then name the tensor at fault.
    """
    quantization.check_supported()

"""Describes a checkpoint before its weights are downloaded, so that a model that cannot be served fails at once.

The small files and the headers of the weight files are enough for a dry run, which finds an unsupported tensor and adds
up the memory. Only what needs a tensor's values, such as a scale that is not finite, is found after the download.
"""

from longstride.checkpoint.checkpoint import Checkpoint
from longstride.checkpoint.config import ModelConfig
from longstride.checkpoint.formats.safetensors.checkpoint import SafetensorsCheckpoint
from longstride.checkpoint.formats.safetensors.files import SafetensorsIndex, find_weight_files, has_local_weights
from longstride.checkpoint.quantization import read_quantization
from longstride.checkpoint.source import ModelSource
from longstride.checkpoint.sources.base import RemoteFile


def preview_checkpoint(
    source: ModelSource, config: ModelConfig, load_format: str, error_prefix: str = ""
) -> Checkpoint | None:
    """Returns the checkpoint as its headers describe it, or None if there is nothing to download."""
    if load_format == "dummy":
        return None
    if source.gguf:
        return source.gguf.preview_checkpoint(error_prefix)

    # Local weights skip this check, because the dry run can then name the tensor at fault at no cost.
    quantization = read_quantization(source, config)
    if not has_local_weights(source):
        quantization.check_supported()

    files = find_weight_files(source, download=False)
    if not any(isinstance(file, RemoteFile) for file in files):
        return None
    return SafetensorsCheckpoint(SafetensorsIndex(files, error_prefix), quantization)

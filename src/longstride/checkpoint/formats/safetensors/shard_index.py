"""The index of a model that is stored in several safetensors files. A front end reads it too, and so without torch."""

from longstride.checkpoint.sources.base import FileSource

INDEX_FILE = "model.safetensors.index.json"


def read_shard_names(source: FileSource) -> list[str]:
    """Returns the files that the index lists, if there is one."""
    weight_map = source.read_json(INDEX_FILE).get("weight_map")
    if not isinstance(weight_map, dict):
        return []
    return sorted({str(file) for file in weight_map.values()})

"""The events as they are sent, with the format's names and order of fields. It calls a page a block."""

from msgspec import Struct

DEVICE_MEDIUM = "GPU"  # the format's name for the memory that steps read, even on a CPU


class _Event(Struct, tag=True, array_like=True, kw_only=True):
    """An event is an array that begins with the name of its class."""


class BlockStored(_Event, kw_only=True):
    """Consecutive pages of one prefix have entered the cache."""

    block_hashes: list[int]
    parent_block_hash: int | None
    token_ids: list[int]
    block_size: int
    lora_id: None = None
    medium: str = DEVICE_MEDIUM
    lora_name: str | None = None
    extra_keys: list[list[str] | None] | None = None  # for each page, the digests of the images that begin in it


class BlockRemoved(_Event, kw_only=True):
    block_hashes: list[int]
    medium: str = DEVICE_MEDIUM


class AllBlocksCleared(_Event):
    """The cache is empty."""


KVEvent = BlockStored | BlockRemoved | AllBlocksCleared


class EventBatch(Struct, array_like=True):
    ts: float  # Unix time
    events: list[KVEvent]
    data_parallel_rank: int


def block_hash(page_key: bytes) -> int:
    """Returns 63 bits of a key, which suit readers of vLLM's unsigned hashes and of SGLang's signed ones."""
    return int.from_bytes(page_key[:8]) >> 1

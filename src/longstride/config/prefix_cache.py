"""The options that keep evicted prefixes in host memory and on disk, and that tell routers what is cached."""

from dataclasses import dataclass
from typing import Annotated

from longstride.config.fields import JsonObject, option
from longstride.config.kv_events import parse_kv_events_config
from longstride.config.validation import Rule
from longstride.errors import LongstrideError

_GIB = 2**30
_MIB = 2**20
_MAX_GIB = 2**30

_HostSize = Annotated[float, Rule("0 or a positive number of GiB", ge=0, le=_MAX_GIB)]
_DiskSize = Annotated[float, Rule("a positive number of GiB", gt=0, le=_MAX_GIB)]
_Mebibytes = Annotated[int, Rule("a number of MiB, or -1", ge=-1)]
_Folder = Annotated[str, Rule("a folder's path", min_length=1)]


@dataclass(frozen=True, kw_only=True)
class PrefixCacheOptions:
    """Sizes the host cache and the disk cache, which hold prefixes that the device has no room for."""

    prefix_cache_host_gb: _HostSize | None = option(
        None,
        "The GiB of host memory for evicted prefixes, shared by a host's ranks. 0 turns the host cache off. "
        "Default: a quarter of the free memory with a GPU, and 0 on a CPU.",
        aliases=("kv_offloading_size", "hicache_size"),
    )
    cache_ram: _Mebibytes | None = option(
        None,
        "--prefix-cache-host-gb in MiB, as llama-server gives it. -1 is the default.",
    )
    prefix_cache_dir: _Folder | None = option(
        None,
        "Also keep prefixes in this folder, where they outlast a restart. It is always safe to delete.",
    )
    prefix_cache_disk_gb: _DiskSize | None = option(
        None,
        "The GiB that --prefix-cache-dir may hold. Default: 100, or half of the room on its disk if that is less.",
    )
    kv_events_config: JsonObject | None = option(
        None,
        "Publish the cache's changes over ZeroMQ, for routers. {} listens on tcp://127.0.0.1:5557.",
    )

    @property
    def host_cache_bytes(self) -> int | None:
        """The size that was asked for, if any."""
        if self.prefix_cache_host_gb is not None:
            return int(self.prefix_cache_host_gb * _GIB)
        if self.cache_ram is None or self.cache_ram < 0:
            return None
        return self.cache_ram * _MIB

    @property
    def disk_cache_bytes(self) -> int | None:
        """The size that was asked for, if any."""
        if self.prefix_cache_disk_gb is None:
            return None
        return int(self.prefix_cache_disk_gb * _GIB)

    @property
    def publishes_kv_events(self) -> bool:
        return parse_kv_events_config(self.kv_events_config) is not None

    def _check_kv_events(self) -> None:
        parse_kv_events_config(self.kv_events_config)

    def _check_cache_sizes(self) -> None:
        if self.prefix_cache_host_gb is not None and self.cache_ram is not None:
            raise LongstrideError("--cache-ram and --prefix-cache-host-gb both size the host cache; give only one")
        if self.prefix_cache_disk_gb is not None and self.prefix_cache_dir is None:
            raise LongstrideError("--prefix-cache-disk-gb sizes the disk cache, which is off; add --prefix-cache-dir")

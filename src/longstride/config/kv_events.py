"""The value of --kv-events-config, under the keys that vLLM and SGLang give it."""

import re
from dataclasses import dataclass, fields
from typing import Annotated, Any, Literal

from longstride.config.fields import PositiveInt
from longstride.config.validation import FieldValidator, Rule
from longstride.errors import LongstrideError

_FLAG = "--kv-events-config"
_LOOPBACK_ENDPOINT = "tcp://127.0.0.1:5557"
_TCP_ENDPOINT = re.compile(r"tcp://(?P<host>\S+):(?P<port>\d+)")
_WILDCARD_HOSTS = ("*", "0.0.0.0", "[::]")
_MAX_PORT = 65535

_Endpoint = Annotated[str, Rule("like tcp://HOST:PORT or ipc://PATH", pattern=r"^(tcp://\S+:[0-9]{1,5}|ipc://.+)$")]
_Count = Annotated[int, Rule("a positive integer of up to 10**9", gt=0, le=10**9)]


@dataclass(frozen=True, kw_only=True)
class KVEventsConfig:
    """Says where KV events are published."""

    enable_kv_cache_events: bool = True
    publisher: Literal["zmq", "null"] = "zmq"
    endpoint: _Endpoint | None = None
    bind: bool | None = None
    replay_endpoint: _Endpoint | None = None
    topic: str = ""
    buffer_steps: _Count = 10_000  # the messages that can be replayed
    hwm: _Count = 100_000  # the messages that may wait for a slow subscriber
    max_queue_size: PositiveInt = 100_000  # it has no effect, since publishing never waits

    @property
    def binds(self) -> bool:
        """As in vLLM, the publisher connects to a TCP endpoint that names a host, and listens on any other."""
        if self.bind is not None:
            return self.bind
        tcp = _TCP_ENDPOINT.fullmatch(self.endpoint or "")
        return tcp is None or tcp["host"] in _WILDCARD_HOSTS

    def endpoint_for(self, dp_rank: int) -> str:
        return _offset_endpoint(self.endpoint or _LOOPBACK_ENDPOINT, dp_rank)

    def replay_endpoint_for(self, dp_rank: int) -> str | None:
        return _offset_endpoint(self.replay_endpoint, dp_rank) if self.replay_endpoint else None


_VALIDATOR = FieldValidator(KVEventsConfig, LongstrideError)
_KEYS = [field.name for field in fields(KVEventsConfig)]


def parse_kv_events_config(given: dict[str, Any] | None) -> KVEventsConfig | None:
    """Returns None if events are off."""
    if given is None:
        return None

    values = {}
    for key, value in given.items():
        if key not in _KEYS:
            raise LongstrideError(f"{_FLAG} has no key {key!r}; its keys are {', '.join(_KEYS)}")
        if value is not None:
            values[key] = _VALIDATOR.validate(key, value, label=f"{_FLAG}'s {key}")

    config = KVEventsConfig(**values)
    return config if config.enable_kv_cache_events and config.publisher == "zmq" else None


def _offset_endpoint(endpoint: str, dp_rank: int) -> str:
    """Each replica has the next port, or a suffix after the path."""
    tcp = _TCP_ENDPOINT.fullmatch(endpoint)
    if tcp is None:
        return f"{endpoint}_dp{dp_rank}" if dp_rank else endpoint

    port = int(tcp["port"]) + dp_rank
    if not dp_rank < port <= _MAX_PORT:
        raise LongstrideError(f"{_FLAG} has {endpoint}; give every replica a port from 1 to {_MAX_PORT}")
    return f"tcp://{tcp['host']}:{port}"

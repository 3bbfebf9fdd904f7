"""The options that say which LoRA adapters an engine serves, and how much room it keeps for them."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated

from longstride.config.fields import PositiveInt, option
from longstride.config.validation import Rule
from longstride.errors import LongstrideError

DEFAULT_MAX_LORAS = 8
DEFAULT_MAX_LORA_RANK = 16

NamedPaths = Annotated[Sequence[str], Rule("a list of NAME=PATH", validate_as=list[str], strict=False)]


@dataclass(frozen=True, kw_only=True)
class LoraOptions:
    """An engine takes adapters if any of the first three is given."""

    enable_lora: bool = option(False, "Keep room for LoRA adapters. The next two options imply it.")
    lora_modules: NamedPaths | None = option(
        None,
        "Adapters to serve, each as NAME=PATH, where PATH is a PEFT folder or a hub name.",
        aliases=("lora_paths",),
    )
    allowed_lora_path: str | None = option(
        None,
        "The folder from which clients may load adapters while the server runs. Default: none.",
    )
    max_loras: PositiveInt | None = option(
        None,
        f"The most adapters in one step; requests for others wait. Default: {DEFAULT_MAX_LORAS}.",
        aliases=("max_loras_per_batch",),
    )
    max_lora_rank: PositiveInt | None = option(
        None,
        f"The highest rank of an adapter. Default: {DEFAULT_MAX_LORA_RANK}, or more if one of --lora-modules needs it.",
    )

    @property
    def serves_adapters(self) -> bool:
        return bool(self.enable_lora or self.lora_modules or self.allowed_lora_path)

    @property
    def adapter_paths(self) -> dict[str, str]:
        """The adapters of --lora-modules, by name."""
        paths: dict[str, str] = {}
        for entry in self.lora_modules or ():
            name, path = _parse_entry(entry)
            if name in paths:
                raise LongstrideError(f"--lora-modules names {name} twice; give each adapter a name of its own")
            paths[name] = path
        return paths

    def _check_lora_modules(self) -> None:
        _ = self.adapter_paths


def _parse_entry(entry: str) -> tuple[str, str]:
    """Reads NAME=PATH, a path that is its own name, or vLLM's or SGLang's JSON object."""
    name: object
    path: object
    if entry.lstrip().startswith("{"):
        try:
            fields = json.loads(entry)
        except ValueError as error:
            raise LongstrideError(f"an entry of --lora-modules is not JSON ({error}); quote it") from None
        name = fields.get("name", fields.get("lora_name"))
        path = fields.get("path", fields.get("lora_path"))
    elif "=" in entry:
        name, _, path = entry.partition("=")
    else:
        name = entry
        path = entry

    if not (isinstance(name, str) and isinstance(path, str) and name and path):
        raise LongstrideError(f"{entry!r} in --lora-modules lacks a name or a path; write NAME=PATH")
    return name, path

"""Longstride: a fast, bit-exact inference engine for hybrid language models."""

import importlib
from typing import TYPE_CHECKING

from longstride.errors import LongstrideError

__all__ = ["LLM", "AsyncLLM", "LoRARequest", "LongstrideError", "SamplingParams"]

if TYPE_CHECKING:
    from longstride.config.sampling_params import SamplingParams
    from longstride.llm.api import LLM
    from longstride.llm.async_api import AsyncLLM
    from longstride.llm.lora import LoRARequest

    __version__: str
else:
    # Importing torch takes seconds, which `longstride --help` should not wait for.
    _MODULE_OF = {
        "AsyncLLM": "longstride.llm.async_api",
        "LLM": "longstride.llm.api",
        "LoRARequest": "longstride.llm.lora",
        "SamplingParams": "longstride.config.sampling_params",
    }

    def __getattr__(name):
        if name == "__version__":
            return importlib.import_module("importlib.metadata").version(__name__)
        if name not in _MODULE_OF:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(importlib.import_module(_MODULE_OF[name]), name)

    def __dir__():
        return [*globals(), *_MODULE_OF]

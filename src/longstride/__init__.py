"""Longstride: a fast, bit-exact inference engine for hybrid language models."""

import importlib
from typing import TYPE_CHECKING

from longstride.errors import LongstrideError

__all__ = [
    "LLM",
    "AsyncEngineArgs",
    "AsyncLLM",
    "CompletionOutput",
    "EngineArgs",
    "LLMEngine",
    "LoRARequest",
    "LongstrideError",
    "PoolingParams",
    "RequestOutput",
    "RequestOutputKind",
    "SamplingParams",
    "StructuredOutputsParams",
]

if TYPE_CHECKING:
    from longstride.config.sampling_params import RequestOutputKind, SamplingParams
    from longstride.config.structured_outputs import StructuredOutputsParams
    from longstride.llm.api import LLM
    from longstride.llm.async_api import AsyncLLM
    from longstride.llm.engine_args import AsyncEngineArgs, EngineArgs
    from longstride.llm.lora import LoRARequest
    from longstride.llm.pooling import PoolingParams
    from longstride.llm.results import CompletionOutput, RequestOutput
    from longstride.llm.step_api import LLMEngine

    __version__: str
else:
    # Importing torch takes seconds, which `longstride --help` should not wait for.
    _MODULE_OF = {
        "AsyncEngineArgs": "longstride.llm.engine_args",
        "AsyncLLM": "longstride.llm.async_api",
        "CompletionOutput": "longstride.llm.results",
        "EngineArgs": "longstride.llm.engine_args",
        "LLM": "longstride.llm.api",
        "LLMEngine": "longstride.llm.step_api",
        "LoRARequest": "longstride.llm.lora",
        "PoolingParams": "longstride.llm.pooling",
        "RequestOutput": "longstride.llm.results",
        "RequestOutputKind": "longstride.config.sampling_params",
        "SamplingParams": "longstride.config.sampling_params",
        "StructuredOutputsParams": "longstride.config.structured_outputs",
    }

    def __getattr__(name):
        if name == "__version__":
            return importlib.import_module("importlib.metadata").version(__name__)
        if name not in _MODULE_OF:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(importlib.import_module(_MODULE_OF[name]), name)

    def __dir__():
        return [*globals(), *_MODULE_OF]

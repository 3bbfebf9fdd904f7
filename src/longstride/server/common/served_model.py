"""What the routes and the response formatters need to know of the model that is served."""

from copy import copy
from typing import Self

from longstride.errors import ModelNotFoundError, RequestError
from longstride.frontend.front_end import FrontEnd
from longstride.frontend.lora.registry import NamedAdapter
from longstride.server.async_engine import AsyncEngine


class ServedModel:
    """Holds the model's name, the parts of the front end that any thread may use, and the engine."""

    def __init__(self, names: tuple[str, ...], front_end: FrontEnd, engine: AsyncEngine) -> None:
        self.name = names[0]  # responses carry it, whichever of the names the request gave
        self.base_names = names
        self.info = front_end.info
        self.tokenizer = front_end.tokenizer
        self.inputs = front_end.inputs
        self.adapters = front_end.adapters
        self.pooling = front_end.pooling
        self.engine = engine
        self._checks_names = front_end.takes_named_adapters

        for name in names:
            if self.adapters.find(name):
                raise RequestError(f"{name} names both the model and an adapter; rename one in --lora-modules")

    @property
    def is_speculative(self) -> bool:
        return self.info.speculative_algorithm is not None

    def select(self, model: object, lora_path: str | None = None) -> Self:
        """Returns the model that a request's fields ask for: this one, or one with an adapter's name and inputs."""
        named = self.find_adapter(model, lora_path)
        if named is None:
            return self
        adapted = copy(self)
        adapted.name = named.name
        adapted.inputs = self.inputs.with_adapter(named.adapter)
        return adapted

    def find_adapter(self, model: object, lora_path: str | None) -> NamedAdapter | None:
        """SGLang's `lora_path` holds an adapter's name."""
        by_model = self._find_by_model(model)
        if not lora_path:
            return by_model
        if by_model and by_model.name != lora_path:
            raise RequestError("model and lora_path name different adapters; give one")
        return self.adapters.require(lora_path)

    def _find_by_model(self, model: object) -> NamedAdapter | None:
        """A server with no adapters takes any name. With them, a misspelt name must not get the base model."""
        if not self._checks_names or not model or model in self.base_names:
            return None

        if isinstance(model, str):
            after_base_name = [model.removeprefix(f"{name}:") for name in self.base_names]  # as SGLang writes it
            for name in (model, *after_base_name):
                named = self.adapters.find(name)
                if named:
                    return named
        raise ModelNotFoundError("this server has no model or adapter of that name; /v1/models lists those that it has")

"""What the routes and the response formatters need to know of the model that is served."""

from longstride.frontend.front_end import FrontEnd
from longstride.server.async_engine import AsyncEngine


class ServedModel:
    """Holds the model's name, the parts of the front end that any thread may use, and the engine."""

    def __init__(self, name: str, front_end: FrontEnd, engine: AsyncEngine) -> None:
        self.name = name  # responses carry it, whichever name the request gave
        self.info = front_end.info
        self.tokenizer = front_end.tokenizer
        self.inputs = front_end.inputs
        self.engine = engine

    @property
    def is_speculative(self) -> bool:
        return self.info.speculative_algorithm is not None

"""What differs between the families of vision models: how a picture is resized, and which tokens stand for it."""

from dataclasses import dataclass
from typing import Protocol

from PIL import Image


@dataclass(frozen=True)
class ResizedImage:
    """A picture as a model takes it."""

    tiles: list[Image.Image]  # each is one input of the vision tower
    token_ids: list[int]  # they replace the image token in a prompt, and hold a run of that token for each tile


class ImageFamily(Protocol):
    @property
    def placeholder(self) -> str:
        """What the family's chat templates write for an image. It holds the image token once."""

    def resize(self, image: Image.Image) -> ResizedImage: ...

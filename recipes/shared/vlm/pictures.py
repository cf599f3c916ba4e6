"""How a model family takes pictures: their size, the text that stands for them, and the tower's inputs."""

import math
from abc import ABC, abstractmethod
from typing import Any

from PIL import Image

from common.errors import UserError
from recipes.shared.images import decode_image, lay_on_white, load_image
from recipes.shared.media_paths import PictureFile
from recipes.shared.qwen_tower import TowerInputs

IS_RESIZED = "plainloop_resized"  # a key of `Image.info`, so that no picture goes through a resize rule twice
NARROW_RATIO = 100  # resize rules are asked about anything narrower, since some refuse it
PADDED_RATIO, LONGEST_PADDED_SIDE = 50, 8192
NO_GROUNDING = "it has `objects`, but this model family has no way to write boxes. Write them into the text yourself."


class PictureFormat(ABC):
    """A family needs only `image_text` and `tower_inputs`. With `resize` and `pixel_bounds`, its pictures can shrink.

    `most_pixels` is a tighter bound than the family's, for the pictures of a sample that would not fit otherwise.
    """

    image_mark: str  # what the chat template writes for a picture
    image_token_id: int  # the token whose embedding a picture's vectors replace
    can_see = True
    upright = True  # whether a camera's recorded rotation is applied
    on_white = True  # whether transparency is laid on white
    pixel_bounds: tuple[int, int] | None = None  # the least and the most area after resizing

    @property
    def extra_length(self) -> int:
        """Added to the default of --seq-length, for a family whose pictures are large and cannot shrink."""
        return 0

    @abstractmethod
    def image_text(self, height: int, width: int, most_pixels: int | None = None) -> str:
        """What replaces `image_mark` for a file of this size. Raises a ValueError for a shape that it cannot take."""

    @abstractmethod
    def tower_inputs(self, images: list[Any]) -> tuple[TowerInputs, int]:
        """The tower's keyword arguments, and how many vectors it will give for them.

        A family that takes video gets its clips among them. With no images: a small blank one, for a rank that must
        run the tower with its peers.
        """

    def resize(self, image: Image.Image, most_pixels: int | None) -> Image.Image:
        """The family's own resizing, pixel for pixel. Call it through `resized`."""
        return image

    def resized(self, image: Image.Image, most_pixels: int | None = None) -> Image.Image:
        if not image.info.get(IS_RESIZED):
            image = self.resize(self._padded(image), most_pixels).copy()
            image.info[IS_RESIZED] = True
        return image

    def load_picture(self, path: PictureFile, most_pixels: int | None = None) -> Image.Image:
        """Resized at once, so that only one picture is ever held at its full size."""
        image = lay_on_white(decode_image(path, self.upright)) if self.on_white else load_image(path, self.upright)
        return self.resized(image, most_pixels)

    def picture_text(self, height: int, width: int, most_pixels: int | None = None) -> str:
        """`image_text` for a picture of any shape."""
        size = self.padded_size(height, width)
        return self.image_text(*size, most_pixels) if most_pixels else self.image_text(*size)

    def padded_size(self, height: int, width: int) -> tuple[int, int]:
        """The same size, unless the picture is too narrow for the family."""
        if max(height, width) <= NARROW_RATIO * min(height, width):
            return height, width
        try:
            self.image_text(height, width)
        except ValueError:
            long_side = min(max(height, width), LONGEST_PADDED_SIDE)
            short_side = math.ceil(long_side / PADDED_RATIO)
            return (long_side, short_side) if height > width else (short_side, long_side)
        return height, width

    def _padded(self, image: Image.Image) -> Image.Image:
        height, width = self.padded_size(image.height, image.width)
        if (width, height) == image.size:
            return image
        content = image.copy()
        content.thumbnail((width, height))
        padded = Image.new("RGB", (width, height), "white")
        padded.paste(content)
        return padded

    def bound_pixels(self, least: int | None, most: int | None) -> None:
        """Apply --min-pixels and --max-pixels. A bound that is not given yields to the one that is."""
        if self.pixel_bounds is None:
            raise UserError("--min-pixels and --max-pixels cannot be applied to this model family.")
        own_least, own_most = self.pixel_bounds
        most = most or max(own_most, least or 0)
        self.pixel_bounds = least or min(own_least, most), most

    def bounds_with(self, most_pixels: int | None) -> tuple[int, int]:
        assert self.pixel_bounds is not None
        least, most = self.pixel_bounds
        return least, most_pixels or most

    def bounds_as_settings(self) -> dict[str, Any]:
        """What the image processor's settings must say for `pixel_bounds` to hold wherever the export is used."""
        least, most = self.bounds_with(None)
        return {"min_pixels": least, "max_pixels": most}

    def reference_text(self, name: str, as_json: bool) -> str:
        """How the family marks the name of a thing. `as_json`: the conversation writes its boxes inside JSON."""
        raise UserError(NO_GROUNDING)

    def box_text(self, fractions: list[float], size: tuple[int, int], most_pixels: int | None, as_json: bool) -> str:
        """How it writes a box. `fractions` are x, y, x, y from 0 to 1, in a file of this height and width."""
        raise UserError(NO_GROUNDING)

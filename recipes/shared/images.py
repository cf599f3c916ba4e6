"""Opening the user's pictures."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

from common.data.limits import MOST_PIXELS
from common.errors import MediaError

SIDEWAYS_ORIENTATIONS = (5, 6, 7, 8)


def image_size(path: Path, upright: bool) -> tuple[int, int]:
    """Height and width of what `load_image` gives, from the file's header alone."""
    with _opened(path) as image:
        is_sideways = upright and _orientation(image) in SIDEWAYS_ORIENTATIONS
        return (image.width, image.height) if is_sideways else (image.height, image.width)


def load_image(path: Path, upright: bool, on_white: bool = False) -> Image.Image:
    """8-bit RGB. `upright` applies the camera's recorded rotation.

    Unless `on_white`, alpha is dropped, as vision-language models' own processors do.
    """
    with _opened(path) as image:
        if upright and _orientation(image) != 1:
            image = ImageOps.exif_transpose(image)
        if image.mode.startswith(("I", "F")):  # Pillow would clip at 255, which leaves a white picture
            image = _to_eight_bits(image)
        if not image.has_transparency_data or image.mode == "RGB":
            return image.convert("RGB")
        image = image.convert("RGBA")
        colours = image.convert("RGB")
        single_colour: Any = colours.getcolors(1)  # such a drawing is all in its alpha, which must not be dropped
        if not (on_white or single_colour):
            return colours
        is_light_ink = single_colour and min(single_colour[0][1]) > 127
        background = 0 if is_light_ink and not on_white else 255
        pixels = np.array(colours)
        for row, alpha in zip(pixels, np.asarray(image)[..., 3:], strict=True):  # by rows, as floats are large
            row[:] = alpha / 255 * row + (1 - alpha / 255) * background
        return Image.fromarray(pixels)


def _to_eight_bits(image: Image.Image) -> Image.Image:
    """32-bit formats state no range, so it is the smallest usual one that holds their values."""
    pixels = np.asarray(image)
    highest = 2**16 - 1 if image.mode.startswith("I;16") else np.nanmax(pixels)
    if image.mode == "F" and highest <= 1:
        scaled = pixels * np.float32(255) + 0.5  # the half makes the cast below round
    elif highest < 256:
        scaled = pixels * np.float32(1)
    else:
        scaled = pixels * np.float32(256 / max(2**16, highest + 1))
    return Image.fromarray(np.nan_to_num(scaled).clip(0, 255).astype(np.uint8))


def _orientation(image: Image.Image) -> int:
    if image.format == "TIFF":  # Pillow turns these by itself
        return 1
    # The base class's method: the PNG reader's own decodes the whole picture to look behind it.
    return Image.Image.getexif(image).get(ExifTags.Base.Orientation, 1)


@contextmanager
def _opened(path: Path) -> Iterator[Image.Image]:
    try:
        # Given a path, Pillow maps the file, and then scrambles a TIFF that records a rotation.
        with path.open("rb") as file:
            with warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning):
                image = Image.open(file)
            if image.width * image.height > MOST_PIXELS:
                raise Image.DecompressionBombError
            yield image
    except FileNotFoundError:
        raise MediaError(f"{path} does not exist.") from None
    except UnidentifiedImageError:
        cause = "the file is empty" if path.stat().st_size == 0 else "it is not a picture that Pillow knows"
        raise MediaError(f"cannot read {path}: {cause}.") from None
    except Image.DecompressionBombError:
        raise MediaError(f"cannot read {path}: it is past the limit of {MOST_PIXELS:,} pixels.") from None
    except (OSError, SyntaxError, ValueError) as error:
        raise MediaError(f"cannot read {path}: {error}.") from None

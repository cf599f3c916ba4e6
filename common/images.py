"""Finding and opening the user's pictures. Only local files are read."""

import errno
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

from common.errors import MediaError, UserError

SIDEWAYS_ORIENTATIONS = (5, 6, 7, 8)


def find_media(name: str, folders: list[Path]) -> Path:
    """The file that a record names, under the first of `folders` that has it, or else where it should be."""
    if re.match(r"(\w+://|data:)", name):
        raise UserError(f"{name[:80]} is a URL. Download it and give the file's path.")
    for spelling in (name, name.replace("\\", "/")):
        for folder in folders:
            try:
                path = folder / (Path(spelling).expanduser() if spelling.startswith("~/") else spelling)
                if path.is_file():
                    return path
            except OSError as error:
                if error.errno == errno.ENAMETOOLONG:
                    raise UserError(f"{name[:40]}... is too long to be a file's path.") from None
    return folders[0] / name


def image_size(path: Path, upright: bool) -> tuple[int, int]:
    """Height and width of what `load_image` gives, from the file's header alone."""
    with _opened(path) as image:
        is_sideways = upright and _orientation(image) in SIDEWAYS_ORIENTATIONS
        return (image.width, image.height) if is_sideways else (image.height, image.width)


def load_image(path: Path, upright: bool, on_white: bool = False) -> Image.Image:
    """8-bit RGB. `upright` applies the camera's recorded rotation. Alpha is dropped, unless `on_white`."""
    with _opened(path) as image:
        if upright and _orientation(image) != 1:
            image = ImageOps.exif_transpose(image)
        if image.mode.startswith("I;16"):  # Pillow would clip at 255, which leaves a white picture
            image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
        if on_white and image.has_transparency_data and image.mode != "RGB":
            pixels = np.asarray(image.convert("RGBA"))
            alpha = pixels[..., 3:] / 255
            image = Image.fromarray((alpha * pixels[..., :3] + (1 - alpha) * 255).astype(np.uint8))
        if image.mode == "P":  # Pillow warns when a palette with transparency goes straight to RGB
            image = image.convert("RGBA")
        return image.convert("RGB")


def _orientation(image: Image.Image) -> int:
    if image.format == "TIFF":  # Pillow turns these by itself
        return 1
    # The base class's method: the PNG reader's own decodes the whole picture to look behind it.
    return Image.Image.getexif(image).get(ExifTags.Base.Orientation, 1)


@contextmanager
def _opened(path: Path) -> Iterator[Image.Image]:
    try:
        # Given a path, Pillow maps the file, and then scrambles a TIFF that records a rotation.
        with path.open("rb") as file, Image.open(file) as image:
            yield image
    except FileNotFoundError:
        raise MediaError(f"{path} does not exist.") from None
    except UnidentifiedImageError:
        cause = "the file is empty" if path.stat().st_size == 0 else "it is not a picture that Pillow knows"
        raise MediaError(f"cannot read {path}: {cause}.") from None
    except (OSError, SyntaxError, ValueError, Image.DecompressionBombError) as error:
        raise MediaError(f"cannot read {path}: {error}.") from None

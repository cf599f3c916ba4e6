"""The demo's pictures of one coloured shape, and a check of what a picture's pixels show."""

import random
from functools import cache
from itertools import product

import numpy as np
from PIL import Image

SIDE, SIZE = 16, 12  # in pixels: of a picture, and of the shape in it
COLOURS = {"red": (230, 40, 40), "green": (40, 200, 60), "blue": (60, 90, 255), "yellow": (240, 220, 50)}
SHAPES = ("square", "ring", "triangle", "cross")
CAPTIONS = [f"a {colour} {shape}" for colour, shape in product(COLOURS, SHAPES)]
PLACES = list(product(range(1, SIDE - SIZE), repeat=2))  # where a shape's top left corner may lie
# These lie a whole code apart, so the tiny VQGAN has few kinds of edge to learn, and the demo holds on any seed.
PAINTED_PLACES = list(product((1, 3), repeat=2))
LEAST_OVERLAP = 0.8


@cache
def mask(shape: str, top: int, left: int) -> np.ndarray:
    """(SIDE, SIDE): true inside the shape."""
    rows, columns = np.mgrid[:SIDE, :SIDE]
    y = rows - top - (SIZE - 1) / 2  # from the shape's centre
    x = columns - left - (SIZE - 1) / 2
    inside = {
        "square": np.maximum(abs(x), abs(y)) < SIZE / 2 - 1,
        "ring": (np.hypot(x, y) > SIZE / 4) & (np.hypot(x, y) < SIZE / 2),
        "triangle": abs(x) < (y + SIZE / 2 + 1) / 2,
        "cross": np.minimum(abs(x), abs(y)) < 2,
    }
    return inside[shape] & (np.maximum(abs(x), abs(y)) < SIZE / 2)


def paint(caption: str, generator: random.Random) -> Image.Image:
    _, colour, shape = caption.split()
    top, left = generator.choice(PAINTED_PLACES)
    pixels = mask(shape, top, left)[..., None] * COLOURS[colour]  # (SIDE, SIDE, 3)
    return Image.fromarray(pixels.astype(np.uint8))


def describe(picture: Image.Image) -> str | None:
    """The caption that fits, if the pixels of one colour overlap one shape well, wherever it lies."""
    palette = np.array([(0, 0, 0), *COLOURS.values()])  # the black background comes first
    distances = np.abs(np.asarray(picture)[:, :, None].astype(int) - palette).sum(-1)  # (SIDE, SIDE, palette)
    nearest = distances.argmin(-1)

    def overlap(caption: str, place: tuple[int, ...]) -> float:
        _, colour, shape = caption.split()
        wanted = mask(shape, *place)
        has_colour = nearest == 1 + list(COLOURS).index(colour)
        is_painted = nearest > 0
        return (wanted & has_colour).sum() / (wanted | is_painted).sum()

    best, caption = max((overlap(caption, place), caption) for caption, place in product(CAPTIONS, PLACES))
    return caption if best >= LEAST_OVERLAP else None

"""How Qwen's families and Ming lay a picture or a clip out: its size, its patches and its rotary positions."""

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers.models.qwen2_vl.image_processing_qwen2_vl import smart_resize


class Grid(NamedTuple):
    """A picture or a clip, in the decoder's tokens."""

    frames: int
    rows: int
    columns: int
    frame_interval: float = 1.0  # on the time axis


def resized_size(height: int, width: int, unit: int, min_pixels: int, max_pixels: int) -> tuple[int, int]:
    """The nearest height and width in whole units whose area lies within the bounds."""
    if min(height, width) > unit / 2:
        return smart_resize(height, width, unit, min_pixels, max_pixels)

    # transformers rounds so thin a side to nothing, where the originals' own code gives it one unit.
    rows, columns = (max(1, round(side / unit)) for side in (height, width))
    if rows * columns * unit**2 > max_pixels:
        shrink = math.sqrt(height * width / max_pixels)
        rows, columns = (max(1, math.floor(side / shrink / unit)) for side in (height, width))
    elif rows * columns * unit**2 < min_pixels:
        return smart_resize(height, width, unit, min_pixels, max_pixels)
    return rows * unit, columns * unit


def cut_into_patches(config: Any, frames: Tensor) -> tuple[Tensor, tuple[int, int, int]]:
    """From frames (frames, 3, height, width): the tower's rows (patches, 3, pixels), and their count on each axis."""
    step, patch, merge = config.temporal_patch_size, config.patch_size, config.spatial_merge_size
    time, height, width = len(frames) // step, frames.size(2) // patch, frames.size(3) // patch
    cut = frames.reshape(time, step, 3, height // merge, merge, patch, width // merge, merge, patch)
    # The patches that merge into one token must follow each other.
    rows = cut.permute(0, 3, 6, 4, 7, 2, 1, 5, 8).reshape(-1, 3, step * patch * patch)
    return rows, (time, height, width)


def rotary_positions(is_media: Sequence[bool], grids: Iterator[Grid]) -> Tensor:
    """(3, tokens): time, height and width. Text counts up on all three. Each picture or clip takes the next grid."""
    pieces, done, position = [], 0, 0
    while done < len(is_media):
        if is_media[done]:
            grid = next(grids)
            cells = torch.arange(grid.frames * grid.rows * grid.columns)
            times = (cells // (grid.rows * grid.columns) * grid.frame_interval).long()
            offsets = torch.stack([times, cells // grid.columns % grid.rows, cells % grid.columns])
        else:
            text_end = is_media.index(True, done) if True in is_media[done:] else len(is_media)
            offsets = torch.arange(text_end - done).expand(3, -1)
        pieces.append(position + offsets)
        done += offsets.size(1)
        position += int(offsets.max()) + 1
    return torch.cat(pieces, dim=1)

"""Rotary positions in three axes for text with pictures, as Qwen and Ming count them."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from recipes.shared.qwen_grids import Grid, rotary_positions
from recipes.shared.qwen_tower import TowerInputs


def positions(config: Any, samples: Sequence[Sequence[int]], images: TowerInputs | None, image_token: int) -> Tensor:
    """(3, tokens): time, height and width. Text counts on all three; a picture spreads over the last two."""
    sides = [] if images is None else (images["grid_thw"][:, 1:] // config.spatial_merge_size).tolist()
    # The samples share this generator: each takes the grids of its own pictures from it.
    grids = (Grid(1, rows, columns) for rows, columns in sides)
    by_sample = []
    for ids in samples:
        is_image = [id_ == image_token for id_ in ids]
        by_sample.append(rotary_positions(is_image, grids))
    return torch.cat(by_sample, dim=1)

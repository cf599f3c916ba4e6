"""Rotary positions in three axes for text with pictures, as Qwen and Ming count them."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from recipes.shared.qwen_tower import TowerInputs


def positions(config: Any, samples: Sequence[Sequence[int]], images: TowerInputs | None, image_token: int) -> Tensor:
    """(3, tokens): time, height and width. Text counts on all three; a picture spreads over the last two."""
    grids = iter([] if images is None else (images["grid_thw"][:, 1:] // config.spatial_merge_size).tolist())
    pieces = []
    for ids in samples:
        done = position = 0
        while True:
            start = ids.index(image_token, done) if image_token in ids[done:] else len(ids)
            pieces.append(torch.arange(position, position + start - done).expand(3, -1))
            if start == len(ids):
                break
            position += start - done
            rows, columns = next(grids)
            cells = torch.arange(rows * columns)
            pieces.append(position + torch.stack([0 * cells, cells // columns, cells % columns]))
            done, position = start + rows * columns, position + max(rows, columns)
    return torch.cat(pieces, dim=1)

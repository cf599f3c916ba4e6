"""Which frames of a clip the model sees, and at what size."""

from dataclasses import dataclass
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from common.errors import MediaError
from recipes.shared.qwen_grids import resized_size

SampleType = Literal["uniform", "multi_pts"]

FEWEST_FRAMES, MOST_FRAMES = 4, 768  # when sampling by rate
BURST_RATE, BURSTS, BURST_FRAMES = 8, 4, 6  # multi_pts
MOST_ASPECT_RATIO = 200


@dataclass(frozen=True)
class FrameRule:
    sample_type: SampleType = "uniform"
    fps: float = 2.0
    num_frames: int | None = None  # overrides fps
    max_frame_pixels: int = 200704
    min_frame_pixels: int = 100352

    def indices(self, frames: int, rate: float) -> list[int]:
        if self.sample_type == "multi_pts":
            if (count := int(frames * BURST_RATE / rate)) <= BURST_FRAMES:
                raise MediaError(f"multi_pts needs a clip of {(BURST_FRAMES + 1) / BURST_RATE} seconds or more.")
            grid, half = _spread(0, frames - 1, count), BURST_FRAMES // 2
            return [
                n for middle in _spread(half, count - half - 1, BURSTS) for n in grid[middle - half : middle + half]
            ]
        if frames < 2:
            raise MediaError("a clip needs two frames or more.")
        wanted = self.num_frames or min(max(frames / rate * self.fps, FEWEST_FRAMES), MOST_FRAMES)
        return _spread(0, frames - 1, 2 * min(round(wanted / 2), frames // 2))

    def size(self, height: int, width: int, unit: int) -> tuple[int, int]:
        """In multiples of `unit`, the side of the square that becomes one token."""
        if max(height, width) > MOST_ASPECT_RATIO * min(height, width):
            raise MediaError(f"its frames, of {width} x {height}, are too narrow.")
        return resized_size(height, width, unit, self.min_frame_pixels, self.max_frame_pixels)


def resize(frames: Tensor, size: tuple[int, int]) -> Tensor:
    """(frames, 3, height, width), from 0 to 255, in float32. The values are whole, but gradients pass the rounding."""
    resized = F.interpolate(frames.float(), size, mode="bicubic", antialias=True).clamp(0, 255)
    return resized.detach().round() + (resized - resized.detach()) if resized.requires_grad else resized.round()


def _spread(first: int, last: int, count: int) -> list[int]:
    return torch.linspace(first, last, count, dtype=torch.float32).round().long().tolist()

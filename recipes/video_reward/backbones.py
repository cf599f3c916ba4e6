"""How each backbone (the vision-language model under the reward head) takes a clip: frame size, text and positions."""

import math
from abc import abstractmethod
from collections.abc import Sequence
from datetime import timedelta
from itertools import repeat
from typing import Any, NamedTuple

import torch
from num2words import num2words
from torch import Tensor
from transformers import AutoConfig

from common.errors import UserError
from common.pretrained.model_folder import ModelFolder
from recipes.shared import qwen_tower
from recipes.shared.qwen_grids import Grid, cut_into_patches, rotary_positions
from recipes.shared.qwen_tower import TowerInputs
from recipes.shared.vision_language import Architecture, QwenArchitecture, SmolVLMArchitecture
from recipes.video_reward.frames import FrameRule

PIXELS = "hidden_states"  # among a tower's inputs: (patches or frames, 3, ...), from 0 to 255


class ClipShape(NamedTuple):
    seconds: list[float]  # of each sampled frame
    duration: float
    height: int  # after resizing
    width: int


class Backbone(Architecture):
    """Adds what is specific to video. What videos have in common with pictures is in `Architecture`."""

    placeholder: str  # the token that a video's vectors replace

    @abstractmethod
    def frame_size(self, rule: FrameRule, height: int, width: int) -> tuple[int, int]: ...

    @abstractmethod
    def video_text(self, shape: ClipShape) -> str: ...

    @abstractmethod
    def tower_inputs(self, clips: Sequence[Tensor]) -> TowerInputs:
        """Takes each clip's frames (frames, 3, height, width). Without clips, the tower gets a blank one."""

    @abstractmethod
    def tower_work(self, inputs: TowerInputs) -> tuple[int, int]:
        """Returns the number of patches, and the query-key pairs of all blocks times the tower's width."""

    def positions(self, is_video: Sequence[bool], shape: ClipShape, native: bool) -> Tensor:
        """(1, tokens), or (3, 1, tokens) for rotary positions in time, height and width."""
        return torch.arange(len(is_video))[None]


class Qwen(QwenArchitecture, Backbone):
    placeholder = "<|video_pad|>"

    def frame_size(self, rule: FrameRule, height: int, width: int) -> tuple[int, int]:
        return rule.size(height, width, self.unit)

    def video_text(self, shape: ClipShape) -> str:
        step = self.tower_sizes.temporal_patch_size  # so many frames share their tokens
        one_grid = self.placeholder * (shape.height * shape.width // self.unit**2)
        if self.sizes.model_type != "qwen3_vl":
            return f"<|vision_start|>{one_grid * (len(shape.seconds) // step)}<|vision_end|>"
        text = ""
        for first, last in zip(shape.seconds[::step], shape.seconds[step - 1 :: step], strict=True):
            text += f"<{(first + last) / 2:.1f} seconds><|vision_start|>{one_grid}<|vision_end|>"
        return text

    def tower_inputs(self, clips: Sequence[Tensor]) -> TowerInputs:
        blank = torch.zeros(self.tower_sizes.temporal_patch_size, 3, 2 * self.unit, 2 * self.unit, dtype=torch.uint8)
        patches_and_grids = [cut_into_patches(self.tower_sizes, frames) for frames in clips or [blank]]
        patches, grids = zip(*patches_and_grids, strict=True)
        inputs, _ = qwen_tower.inputs(self.tower_sizes, torch.cat(patches), torch.tensor(grids))
        return inputs

    def tower_work(self, inputs: TowerInputs) -> tuple[int, int]:
        return len(inputs[PIXELS]), self.attention_pairs(inputs[PIXELS], inputs) * self.tower_width

    def positions(self, is_video: Sequence[bool], shape: ClipShape, native: bool) -> Tensor:
        if not native:
            return torch.arange(len(is_video)).expand(3, 1, -1)
        step = self.tower_sizes.temporal_patch_size
        interval = 1.0
        if self.sizes.model_type == "qwen2_5_vl":  # its time axis counts seconds
            seconds_per_grid = step * shape.duration / len(shape.seconds)
            interval = self.tower_sizes.tokens_per_second * seconds_per_grid
        # Qwen3-VL writes a timestamp before each frame, so there each frame is a grid of its own.
        frames = 1 if self.sizes.model_type == "qwen3_vl" else len(shape.seconds) // step
        grid = Grid(frames, shape.height // self.unit, shape.width // self.unit, interval)
        return rotary_positions(is_video, repeat(grid))[:, None]


class SmolVLM(SmolVLMArchitecture, Backbone):
    placeholder = "<image>"

    def frame_size(self, rule: FrameRule, height: int, width: int) -> tuple[int, int]:
        largest_side = min(math.isqrt(rule.max_frame_pixels), self.tower_sizes.image_size)
        side = max(1, largest_side // self.unit) * self.unit
        return side, side

    def video_text(self, shape: ClipShape) -> str:
        """The wording that the model was trained on."""
        count = num2words(len(shape.seconds))
        duration = timedelta(seconds=int(shape.duration))
        tokens = self.placeholder * (shape.height // self.unit) ** 2
        text = f"You are provided the following series of {count} frames from a {duration} [H:MM:SS] video.\n"
        for second in shape.seconds:
            text += f"\nFrame from {int(second // 60):02}:{int(second % 60):02}:"
            text += f"<fake_token_around_image><global-img>{tokens}<fake_token_around_image>"
        return text + "\n\n"

    def tower_inputs(self, clips: Sequence[Tensor]) -> TowerInputs:
        blank = torch.zeros(1, 3, self.unit, self.unit, dtype=torch.uint8)
        return {PIXELS: torch.cat(list(clips) or [blank])}

    def tower_work(self, inputs: TowerInputs) -> tuple[int, int]:
        frames = inputs[PIXELS]
        patches = len(frames) * (frames.size(-1) // self.tower_sizes.patch_size) ** 2
        return patches, self.attention_pairs(frames, inputs) * self.tower_width


BACKBONES: dict[str, Any] = {"qwen2_vl": Qwen, "qwen2_5_vl": Qwen, "qwen3_vl": Qwen, "smolvlm": SmolVLM}


def find_backbone(folder: ModelFolder) -> Backbone:
    if (kind := folder.config.get("model_type")) not in BACKBONES:
        raise UserError(f"{folder.path} holds a {kind!r} model. The backbones are: {', '.join(BACKBONES)}.")
    return BACKBONES[kind](AutoConfig.from_pretrained(folder.path, trust_remote_code=False))

"""What differs between the vision-language models that a reward model can be built on."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from datetime import timedelta
from itertools import groupby
from typing import Any, NamedTuple

import torch
from num2words import num2words
from torch import Tensor
from transformers import AutoConfig

from common.errors import UserError
from common.pretrained.model_folder import ModelFolder
from recipes.shared import qwen_tower, smolvlm_tower
from recipes.shared.qwen_tower import TowerInputs
from recipes.video_reward.frames import FrameRule

PIXELS = "hidden_states"  # among a tower's inputs: (patches or frames, 3, ...), from 0 to 255


class ClipShape(NamedTuple):
    seconds: list[float]  # of each sampled frame
    duration: float
    height: int  # after resizing
    width: int


class Backbone(ABC):
    """Module paths start at transformers' base model. `sizes` is its config."""

    decoder: str
    tower: str
    tower_blocks: str
    mergers: tuple[str, ...]
    placeholder: str  # the token that a video's vectors replace

    def __init__(self, sizes: Any) -> None:
        self.sizes, self.tower_sizes = sizes, sizes.vision_config

    @abstractmethod
    def frame_size(self, rule: FrameRule, height: int, width: int) -> tuple[int, int]: ...

    @abstractmethod
    def video_text(self, shape: ClipShape) -> str: ...

    @abstractmethod
    def tower_inputs(self, clips: Sequence[Tensor]) -> TowerInputs:
        """From each clip's frames (frames, 3, height, width). Without any, a blank."""

    @abstractmethod
    def encode(self, model: Any, pixels: Tensor, inputs: TowerInputs) -> list[Tensor]:
        """Each (video tokens, width): the embeddings, then any to add after the first layers."""

    @abstractmethod
    def tower_work(self, inputs: TowerInputs) -> tuple[int, int]:
        """Patches; and query-key pairs over all blocks, times the tower's width."""

    def prepare(self, model: Any) -> None:  # noqa: B027
        """Changes to the stock modules."""

    def positions(self, is_video: Sequence[bool], shape: ClipShape, native: bool) -> Tensor:
        """(tokens,), or (3, 1, tokens) for rotary positions in time, height and width."""
        return torch.arange(len(is_video))[None]

    def current_name(self, key: str) -> str:
        """A checkpoint's key as transformers names the parameter today."""
        return key


class Qwen(Backbone):
    decoder, tower, tower_blocks = "language_model", "visual", "visual.blocks"
    mergers, placeholder = ("visual.merger", "visual.deepstack_merger_list"), "<|video_pad|>"

    @property
    def unit(self) -> int:
        return self.tower_sizes.patch_size * self.tower_sizes.spatial_merge_size

    def frame_size(self, rule: FrameRule, height: int, width: int) -> tuple[int, int]:
        return rule.size(height, width, self.unit)

    def video_text(self, shape: ClipShape) -> str:
        step, one_grid = (
            self.tower_sizes.temporal_patch_size,
            self.placeholder * (shape.height * shape.width // self.unit**2),
        )
        if self.sizes.model_type != "qwen3_vl":
            return f"<|vision_start|>{one_grid * (len(shape.seconds) // step)}<|vision_end|>"
        ends = zip(shape.seconds[::step], shape.seconds[step - 1 :: step], strict=True)
        return "".join(
            f"<{(first + last) / 2:.1f} seconds><|vision_start|>{one_grid}<|vision_end|>" for first, last in ends
        )

    def tower_inputs(self, clips: Sequence[Tensor]) -> TowerInputs:
        sizes = self.tower_sizes
        step, patch, merge = sizes.temporal_patch_size, sizes.patch_size, sizes.spatial_merge_size
        rows, grids = [], []
        for frames in clips or [torch.zeros(step, 3, 2 * self.unit, 2 * self.unit, dtype=torch.uint8)]:
            grids.append([len(frames) // step, frames.size(2) // patch, frames.size(3) // patch])
            time, height, width = grids[-1]
            cut = frames.reshape(time, step, 3, height // merge, merge, patch, width // merge, merge, patch)
            rows.append(cut.permute(0, 3, 6, 4, 7, 2, 1, 5, 8).reshape(-1, 3, step * patch * patch))
        return qwen_tower.inputs(sizes, torch.cat(rows), torch.tensor(grids))[0]

    def encode(self, model: Any, pixels: Tensor, inputs: TowerInputs) -> list[Tensor]:
        output = model.visual(**inputs | {PIXELS: pixels.flatten(1)})
        return [output.pooler_output, *getattr(output, "deepstack_features", [])]

    def tower_work(self, inputs: TowerInputs) -> tuple[int, int]:
        width = getattr(self.tower_sizes, "embed_dim", self.tower_sizes.hidden_size)
        return len(inputs[PIXELS]), qwen_tower.attention_pairs(self.tower_sizes, inputs) * width

    def prepare(self, model: Any) -> None:
        qwen_tower.use_packed_path(model.visual)

    def positions(self, is_video: Sequence[bool], shape: ClipShape, native: bool) -> Tensor:
        if not native:
            return torch.arange(len(is_video)).expand(3, 1, -1)
        rows, columns, interval = shape.height // self.unit, shape.width // self.unit, 1.0
        if self.sizes.model_type == "qwen2_5_vl":  # its time axis counts seconds
            seconds_per_grid = self.tower_sizes.temporal_patch_size * shape.duration / len(shape.seconds)
            interval = self.tower_sizes.tokens_per_second * seconds_per_grid
        pieces, start = [], 0
        for is_run_of_video, run in groupby(is_video):
            cells = torch.arange(len(list(run)))
            axes = [(cells // (rows * columns) * interval).long(), cells // columns % rows, cells % columns]
            pieces.append(start + torch.stack(axes if is_run_of_video else [cells] * 3))
            start = int(pieces[-1].max()) + 1
        return torch.cat(pieces, dim=1)[:, None]

    def current_name(self, key: str) -> str:
        if key.startswith("visual."):
            return f"model.{key}"
        is_older = key.startswith("model.") and not key.startswith(("model.visual.", "model.language_model."))
        return key.replace("model.", "model.language_model.", 1) if is_older else key


class SmolVLM(Backbone):
    """Its tower sees each frame as one square."""

    decoder, tower, tower_blocks = "text_model", "vision_model", "vision_model.encoder.layers"
    mergers, placeholder = ("connector",), "<image>"

    @property
    def unit(self) -> int:
        return self.tower_sizes.patch_size * self.sizes.scale_factor

    def frame_size(self, rule: FrameRule, height: int, width: int) -> tuple[int, int]:
        side = min(math.isqrt(rule.max_frame_pixels), self.tower_sizes.image_size)
        return (max(1, side // self.unit) * self.unit,) * 2

    def video_text(self, shape: ClipShape) -> str:
        """The wording that the model was trained on."""
        count, duration = num2words(len(shape.seconds)), timedelta(seconds=int(shape.duration))
        frame = "<fake_token_around_image><global-img>{}<fake_token_around_image>"
        frame = frame.format(self.placeholder * (shape.height // self.unit) ** 2)
        frames = "".join(
            f"\nFrame from {int(second // 60):02}:{int(second % 60):02}:{frame}" for second in shape.seconds
        )
        return (
            f"You are provided the following series of {count} frames from a {duration} [H:MM:SS] video.\n{frames}\n\n"
        )

    def tower_inputs(self, clips: Sequence[Tensor]) -> TowerInputs:
        return {PIXELS: torch.cat([*clips] or [torch.zeros(1, 3, self.unit, self.unit, dtype=torch.uint8)])}

    def encode(self, model: Any, pixels: Tensor, inputs: TowerInputs) -> list[Tensor]:
        return [model.connector(smolvlm_tower.encode(model.vision_model, pixels)).flatten(0, 1)]

    def prepare(self, model: Any) -> None:
        smolvlm_tower.use_packed_path(model.vision_model)

    def tower_work(self, inputs: TowerInputs) -> tuple[int, int]:
        frames, sizes = len(inputs[PIXELS]), self.tower_sizes
        patches = (inputs[PIXELS].size(-1) // sizes.patch_size) ** 2
        return frames * patches, frames * patches**2 * sizes.num_hidden_layers * sizes.hidden_size


BACKBONES: dict[str, Any] = {"qwen2_vl": Qwen, "qwen2_5_vl": Qwen, "qwen3_vl": Qwen, "smolvlm": SmolVLM}


def find_backbone(folder: ModelFolder) -> Backbone:
    if (kind := folder.config.get("model_type")) not in BACKBONES:
        raise UserError(f"{folder.path} holds a {kind!r} model. The backbones are: {', '.join(BACKBONES)}.")
    return BACKBONES[kind](AutoConfig.from_pretrained(folder.path, trust_remote_code=False))

"""The settings that decide a model's scores. A flag wins over the checkpoint's value, and that over the default."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any, Literal

from common.errors import UserError
from common.flags import flag_name, notify
from recipes.video_reward.frames import FrameRule, SampleType
from recipes.video_reward.prompts import REWARD_TOKEN, TemplateType, build_template, reward_token

Pooling = Literal["special", "last", "mean"]


@dataclass(kw_only=True)
class ModelChoices:
    """The flags that the script and the tools share. Unset, each is the checkpoint's."""

    # --- Model and data
    base_model: str | None = None
    """For a checkpoint of the original's: the base model, in place of the one that it names."""
    checkpoint_step: int | None = None
    """For the same: which of its checkpoint-N folders. Default: the highest."""

    # --- Prompt and rewards (unset: as the checkpoint)
    prompts: Path | None = None
    """A JSON file of templates, or VideoAlign's prompt_template.py. The original's checkpoints need it."""
    prompt_template_type: TemplateType | None = None
    """Which template. Default: detailed_special."""
    eval_dim: tuple[str, ...] | None = None
    """The dimensions. Default: the training file's columns of labels."""
    reward_token: Pooling | None = None
    """Where rewards are read: at a token of each dimension's (the default), at the last, or averaged over all."""

    # --- Frames (unset: as the checkpoint)
    sample_type: SampleType | None = None
    """uniform (the default): frames spread over the clip. multi_pts: four bursts of six."""
    fps: float | None = None
    """Frames taken for each second. Default: 2."""
    num_frames: int | None = None
    """Take this many frames instead."""
    max_frame_pixels: int | None = None
    """Larger frames are shrunk. Default: 200704."""
    min_frame_pixels: int | None = None
    """Smaller frames are enlarged. Default: 100352, or half of --max-frame-pixels where that is less."""
    native_positions: bool | None = None
    """Qwen's rotary positions in time, height and width. The original, and so the default, only counts tokens."""


@dataclass(frozen=True)
class RewardSettings:
    eval_dim: list[str]
    output_dim: int  # rows of the head: one for each dimension, or one for all
    reward_token: Pooling
    tokens: list[str]  # added to the tokenizer, in this order
    prompt_template_type: TemplateType
    template: list[str]  # the text before, between and after the places for the prompt
    native_positions: bool
    sample_type: SampleType
    fps: float
    num_frames: int | None
    max_frame_pixels: int
    min_frame_pixels: int

    @property
    def frame_rule(self) -> FrameRule:
        return FrameRule(**{field.name: getattr(self, field.name) for field in fields(FrameRule)})


def resolve(
    chosen: Mapping[str, Any], earlier: Mapping[str, Any], found_dimensions: Sequence[str] = ()
) -> RewardSettings:
    """From the flags, the checkpoint's settings (none for a base model), and the training file's dimensions."""
    names = [field.name for field in fields(RewardSettings)]
    chosen, prompts = {name: chosen[name] for name in names if chosen.get(name) is not None}, chosen.get("prompts")
    for name, least in (("fps", 1e-6), ("num_frames", 2), ("max_frame_pixels", 1), ("min_frame_pixels", 0)):
        if not least <= chosen.get(name, least) < math.inf:
            raise UserError(f"{flag_name(name)} must be at least {least}, not {chosen[name]}.")
    if "fps" in chosen:  # or the checkpoint's count of frames would silently win
        chosen.setdefault("num_frames", None)
    defaults = vars(FrameRule()) | {"reward_token": "special", "prompt_template_type": "detailed_special"}
    values: dict[str, Any] = (
        defaults | {"eval_dim": found_dimensions, "native_positions": False} | dict(earlier) | chosen
    )
    if "min_frame_pixels" not in chosen and values["min_frame_pixels"] > values["max_frame_pixels"]:
        # The original's checkpoints keep their rule, under which only a frame below the maximum is enlarged.
        is_theirs = earlier and "max_frame_pixels" not in chosen
        values["min_frame_pixels"] = values["min_frame_pixels"] if is_theirs else values["max_frame_pixels"] // 2

    dimensions = values["eval_dim"] = list(values["eval_dim"])
    if not dimensions or len(set(dimensions)) < len(dimensions) or {"path", "prompt", "error"} & set(dimensions):
        raise UserError("give a column of A, B and same for each dimension, or name distinct ones with --eval-dim.")
    is_special = values["reward_token"] == "special"
    shares_a_row = earlier.get("output_dim") == 1 and is_special
    values["output_dim"] = chosen.get("output_dim", 1 if shares_a_row else len(dimensions))
    if values["output_dim"] not in (len(dimensions), 1 if is_special else None):
        raise UserError(f"--output-dim must be {len(dimensions)}, a row for each dimension; or 1, with reward tokens.")

    kind = values["prompt_template_type"]
    is_covered = set(dimensions) <= set(earlier.get("eval_dim", ())) and kind == earlier.get("prompt_template_type")
    if earlier and "template" not in earlier and prompts is None and kind != "none":
        raise UserError(
            "this checkpoint does not hold the prompt that it was trained with, and another would silently change its "
            "scores. Give --prompts prompt_template.py, from github.com/KwaiVGI/VideoAlign."
        )
    if "template" in earlier and not (is_covered or prompts or "template" in chosen):
        ours = build_template(earlier["prompt_template_type"], earlier["eval_dim"], None)
        if earlier["template"] != ours:
            raise UserError(
                "the checkpoint's own prompt does not cover these dimensions or this template. Give --prompts."
            )
    if ignored := [name for name in found_dimensions if name not in dimensions and "eval_dim" not in chosen]:
        notify(f"note: the checkpoint has no dimension {', '.join(ignored)}. To add it, name all with --eval-dim.")
    if "template" not in chosen and (prompts or not is_covered or "template" not in earlier):
        values["template"] = build_template(kind, earlier["eval_dim"] if is_covered else dimensions, prompts)
    spelled = REWARD_TOKEN.findall("\n".join(values["template"])) if is_special else []
    for token in map(reward_token, dimensions if is_special else []):
        if spelled.count(token) != 1:
            raise UserError(f"the {kind} template must hold {token} once. Or give --reward-token last or mean.")
    values["tokens"] = list(dict.fromkeys([*earlier.get("tokens", []), *spelled]))
    return RewardSettings(**{name: values[name] for name in names})

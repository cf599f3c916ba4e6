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
    """Combines the flags, the checkpoint's settings and the dimensions found in the training file.

    `chosen` holds the flags, and `earlier` the checkpoint's settings, which are empty for a base model.
    """
    names = [field.name for field in fields(RewardSettings)]
    prompts = chosen.get("prompts")
    chosen = {name: chosen[name] for name in names if chosen.get(name) is not None}
    _check_frame_flags(chosen)
    if "fps" in chosen:  # or the checkpoint's count of frames would silently win
        chosen.setdefault("num_frames", None)
    defaults = {
        **vars(FrameRule()),
        "reward_token": "special",
        "prompt_template_type": "detailed_special",
        "eval_dim": found_dimensions,
        "native_positions": False,
    }
    values: dict[str, Any] = {**defaults, **earlier, **chosen}

    if "min_frame_pixels" not in chosen and values["min_frame_pixels"] > values["max_frame_pixels"]:
        # The original's checkpoints keep their rule, under which only a frame below the maximum is enlarged.
        keeps_checkpoints_rule = earlier and "max_frame_pixels" not in chosen
        if not keeps_checkpoints_rule:
            values["min_frame_pixels"] = values["max_frame_pixels"] // 2

    dimensions = values["eval_dim"] = list(values["eval_dim"])
    _check_dimensions(dimensions)
    has_reward_tokens = values["reward_token"] == "special"
    values["output_dim"] = _head_rows(chosen, earlier, dimensions, has_reward_tokens)

    kind = values["prompt_template_type"]
    is_covered = _checkpoint_covers(earlier, kind, dimensions)
    if prompts is None:
        _check_template_is_known(chosen, earlier, kind, is_covered)
    if "eval_dim" not in chosen and (ignored := [name for name in found_dimensions if name not in dimensions]):
        notify(f"note: the checkpoint has no dimension {', '.join(ignored)}. To add it, name all with --eval-dim.")
    keeps_checkpoints_template = "template" in earlier and is_covered and not prompts
    if "template" not in chosen and not keeps_checkpoints_template:
        values["template"] = build_template(kind, earlier["eval_dim"] if is_covered else dimensions, prompts)

    tokens = _reward_tokens_in(values["template"], kind, dimensions) if has_reward_tokens else []
    values["tokens"] = list(dict.fromkeys([*earlier.get("tokens", []), *tokens]))
    return RewardSettings(**{name: values[name] for name in names})


def _check_frame_flags(chosen: Mapping[str, Any]) -> None:
    for name, least in (("fps", 1e-6), ("num_frames", 2), ("max_frame_pixels", 1), ("min_frame_pixels", 0)):
        if name in chosen and not least <= chosen[name] < math.inf:
            raise UserError(f"{flag_name(name)} must be at least {least}, not {chosen[name]}.")


def _check_dimensions(dimensions: list[str]) -> None:
    has_repeats = len(set(dimensions)) < len(dimensions)
    reserved = {"path", "prompt", "error"} & set(dimensions)  # the other keys in a line of scores
    if not dimensions or has_repeats or reserved:
        raise UserError("give a column of A, B and same for each dimension, or name distinct ones with --eval-dim.")


def _head_rows(
    chosen: Mapping[str, Any], earlier: Mapping[str, Any], dimensions: list[str], has_reward_tokens: bool
) -> int:
    """The head has a row for each dimension. Reward tokens may share one, since each is read at its own position."""
    shared_before = has_reward_tokens and earlier.get("output_dim") == 1
    rows = chosen.get("output_dim", 1 if shared_before else len(dimensions))
    shares_a_row = has_reward_tokens and rows == 1
    if rows != len(dimensions) and not shares_a_row:
        raise UserError(f"--output-dim must be {len(dimensions)}, a row for each dimension; or 1, with reward tokens.")
    return rows


def _checkpoint_covers(earlier: Mapping[str, Any], kind: TemplateType, dimensions: list[str]) -> bool:
    """Whether the checkpoint was trained with this kind of template, on all of these dimensions."""
    return set(dimensions) <= set(earlier.get("eval_dim", ())) and kind == earlier.get("prompt_template_type")


def _check_template_is_known(
    chosen: Mapping[str, Any], earlier: Mapping[str, Any], kind: TemplateType, is_covered: bool
) -> None:
    """Without --prompts, refuse to put our wording in the place of another that the checkpoint was trained with."""
    if earlier and "template" not in earlier and kind != "none":
        raise UserError(
            "this checkpoint does not hold the prompt that it was trained with, and another would silently change its "
            "scores. Give --prompts prompt_template.py, from github.com/KwaiVGI/VideoAlign."
        )
    if "template" in earlier and not is_covered and "template" not in chosen:
        our_template = build_template(earlier["prompt_template_type"], earlier["eval_dim"], file=None)
        if earlier["template"] != our_template:
            raise UserError(
                "the checkpoint's own prompt does not cover these dimensions or this template. Give --prompts."
            )


def _reward_tokens_in(template: list[str], kind: TemplateType, dimensions: list[str]) -> list[str]:
    tokens = REWARD_TOKEN.findall("\n".join(template))
    for token in map(reward_token, dimensions):
        if tokens.count(token) != 1:
            raise UserError(f"the {kind} template must hold {token} once. Or give --reward-token last or mean.")
    return tokens

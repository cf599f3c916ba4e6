"""What --load names: a base model, one of our exports, or a checkpoint in either of the original's layouts."""

import math
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from torch import Tensor

from common.errors import UserError
from common.pretrained.export_record import read_record
from common.pretrained.model_folder import ModelFolder
from recipes.shared.settings import Settings
from recipes.shared.weight_files import read_weight_file
from recipes.video_reward.prompts import CONSTANTS, reward_token

THEIR_CONFIG, THEIR_DIMENSIONS = "model_config.json", ("VQ", "MQ", "TA")
LORA_FLAGS = ("lora_rank", "lora_alpha", "lora_dropout", "use_rslora", "vision_lora", "num_lora_modules")


@dataclass
class StartingPoint:
    base: ModelFolder
    settings: dict[str, Any] = field(default_factory=dict)  # of `RewardSettings`; none for a base model
    lora: dict[str, Any] = field(default_factory=dict)  # as flags
    calibration: dict[str, dict[str, float]] = field(default_factory=dict)  # by dimension: mean, std, tie_threshold
    tensors: dict[str, Tensor] = field(default_factory=dict)  # the original's, to lay over the base
    is_complete: bool = False  # those tensors are the whole model
    path: Path = Path()
    merged_adapters: dict[str, Tensor] = field(default_factory=dict)  # of our export, whose weights hold them already

    @property
    def lora_scale(self) -> float:
        rank = self.lora["lora_rank"]
        return self.lora["lora_alpha"] / (math.sqrt(rank) if self.lora["use_rslora"] else rank)


def open_starting_point(
    load: str, base_model: str | None, step: int | None, find: Callable[[str, str], Path]
) -> StartingPoint:
    """`find` gives a folder from its name and the flag that named it."""
    folder = find(load, "--load")
    if (named := re.fullmatch(r"checkpoint-(\d+)", folder.name)) and (folder.parent / THEIR_CONFIG).exists():
        folder, step = folder.parent, int(named[1])
    if (folder / THEIR_CONFIG).exists():
        return _open_theirs(folder, base_model, step, find)
    if base_model or step is not None:
        raise UserError(f"--base-model and --checkpoint-step are for the original's checkpoints, and {folder} is none.")
    start = StartingPoint(ModelFolder(folder), path=folder)
    if record := read_record(folder, "video-reward"):
        start.settings, start.lora, start.calibration = (record[key] for key in ("settings", "lora", "calibration"))
        if (adapter := folder / "adapter/adapter_model.safetensors").exists():
            tensors = read_weight_file(adapter).items()
            start.merged_adapters = {
                key.removeprefix("base_model.model."): one for key, one in tensors if ".lora_" in key
            }
    return start


def read_calibration(constants: Settings) -> dict[str, dict[str, float]]:
    """From keys such as VQ_mean and VQ_std."""
    names = [key.removesuffix("_mean") for key in constants.values if key.endswith("_mean")]
    calibration = {name: {part: constants.get(f"{name}_{part}", float) for part in ("mean", "std")} for name in names}
    for name in (name for name in names if not calibration[name]["std"] > 0):
        constants.refuse(f"{name}_std", "must be above 0.")
    return calibration


def _open_theirs(
    folder: Path, base_model: str | None, step: int | None, find: Callable[[str, str], Path]
) -> StartingPoint:
    file = Settings.read(folder / THEIR_CONFIG)
    data, model, peft = map(file.section, ("data_config", "model_config", "peft_lora_config"))
    steps = {
        int(found[1]): path for path in folder.iterdir() if (found := re.fullmatch(r"checkpoint-(\d+)", path.name))
    }
    if (checkpoint := steps.get(max(steps, default=0) if step is None else step)) is None:
        raise UserError(f"{folder} has no checkpoint-{'N' if step is None else step}. Its steps are: {sorted(steps)}.")

    has_tokens = model.get("use_special_tokens", bool, False)
    settings = {
        "eval_dim": list(data.texts("eval_dim")),
        "output_dim": model.get("output_dim", int),
        "reward_token": "special" if has_tokens else model.choice("reward_token", ("last", "mean")),
        "tokens": [reward_token(name) for name in THEIR_DIMENSIONS] * has_tokens,
        "prompt_template_type": data.choice("prompt_template_type", ("none", *CONSTANTS)),
        "sample_type": data.choice("sample_type", ("uniform", "multi_pts"), "uniform"),
        "fps": data.get("fps", float, 2.0),
        "num_frames": data.get("num_frames", int, None),
        "max_frame_pixels": int(data.get("max_frame_pixels", float)),
    }
    lora: dict[str, Any] = {"lora_rank": peft.get("lora_r", int) if peft.get("lora_enable", bool) else 0}
    lora |= {key: peft.get(key, float, None) for key in ("lora_alpha", "lora_dropout")}
    lora |= {key: peft.get(key, bool, False) for key in ("use_rslora", "vision_lora")}
    lora |= {"num_lora_modules": peft.get("num_lora_modules", int, -1)}

    if is_complete := (checkpoint / "model.pth").exists():
        tensors = read_weight_file(checkpoint / "model.pth")
    else:
        names = ("adapter_model.safetensors", "non_lora_state_dict.pth")
        tensors = {key: value for name in names for key, value in read_weight_file(checkpoint / name).items()}
    tensors = {key.removeprefix("base_model.model."): value for key, value in tensors.items()}

    if base_model is None:
        named = model.get("model_name_or_path", str)
        beside = [path for path in (Path(named), folder.parent / named) if path.is_dir()]
        try:
            base = beside[0] if beside else find(named, model.name("model_name_or_path"))
        except UserError as error:
            raise UserError(f"{error} --base-model names another.") from None
    else:
        base = find(base_model, "--base-model")
    calibration = read_calibration(file.section("inference_config", is_required=False))
    return StartingPoint(ModelFolder(base), settings, lora, calibration, tensors, is_complete, checkpoint)

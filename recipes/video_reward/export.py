"""Turn any checkpoint into a model folder, in one process and without a GPU.

python -m recipes.video_reward.export runs/mine/checkpoints/step-200 --save models/step-200
"""

from dataclasses import dataclass
from pathlib import Path

import tyro

from common.checkpointing.checkpoint_folder import open_checkpoint
from common.checkpointing.export import check_export_folder
from common.command_line import parse_flags
from common.errors import exit_on_user_error
from common.pretrained.hub import find_folder
from common.pretrained.weights import match_layout
from common.trained_weights import report_export, weights_in
from recipes.video_reward.accuracy import calibration_of
from recipes.video_reward.model import RewardModel
from recipes.video_reward.settings import resolve
from recipes.video_reward.source import Source, export_reward_model
from recipes.video_reward.starting_point import open_starting_point


@dataclass
class Config:
    checkpoint: tyro.conf.Positional[Path]
    """A run's checkpoints/step-N."""
    save: Path
    """A new folder for the model."""
    load: str | None = None
    """The model that the run started from, if it has moved. A checkpoint holds only what trained."""
    base_model: str | None = None
    """Likewise, the base of a checkpoint of the original's."""


def main(cfg: Config) -> None:
    checkpoint = open_checkpoint(cfg.checkpoint)
    check_export_folder(cfg.save)
    flags = checkpoint.state["run"]["flags"]
    load = cfg.load or checkpoint.path_flag("load") or ""
    base_model = cfg.base_model or (None if cfg.load else checkpoint.path_flag("base_model"))
    start = open_starting_point(load, base_model, flags["checkpoint_step"], find_folder)
    source = Source(start, resolve(flags, start.settings))
    checkpoint.require_base(source.fingerprint(), start.path)

    model = RewardModel(source)
    model.choose_what_trains(flags)
    layout = match_layout(model, source.weights, source.stored_as)
    calibration = calibration_of(checkpoint.state["scores"], source.settings.eval_dim)
    export_reward_model(model, weights_in(checkpoint, model), source, layout, flags, calibration, cfg.save)
    report_export(checkpoint, cfg.save)
    if not calibration:
        print("That step had no validation, so the model's scores are raw.")


if __name__ == "__main__":
    with exit_on_user_error():
        main(parse_flags(Config, __doc__))

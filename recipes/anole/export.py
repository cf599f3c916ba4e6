"""Turn any checkpoint into a model folder, in one process and without a GPU.

python -m recipes.anole.export runs/mine/checkpoints/step-200 --save models/step-200
"""

from dataclasses import dataclass
from pathlib import Path

import tyro

from common.checkpointing.checkpoint_folder import open_checkpoint
from common.checkpointing.export import check_export_folder
from common.command_line import parse_flags
from common.errors import exit_on_user_error
from common.pretrained.lora import lora_flags
from common.pretrained.weights import match_layout
from common.trained_weights import report_export, weights_in
from recipes.anole.layouts import export_anole, find_source
from recipes.anole.model import Anole


@dataclass
class Config:
    checkpoint: tyro.conf.Positional[Path]
    """A run's checkpoints/step-N."""
    save: Path
    """A new folder for the model."""
    load: str | None = None
    """The run's base model, if it has moved. A checkpoint holds only what trained."""
    vqgan: str | None = None
    """Take the VQGAN from this model. Default: as the run did."""


def main(cfg: Config) -> None:
    checkpoint = open_checkpoint(cfg.checkpoint)
    check_export_folder(cfg.save)
    flags = checkpoint.state["run"]["flags"]
    vqgan = cfg.vqgan or checkpoint.path_flag("vqgan")
    source = find_source(cfg.load or checkpoint.path_flag("load") or "", vqgan)
    checkpoint.require_base(source.fingerprint(), source.path)

    model = Anole(source, flags["mode"], lora_flags(flags))
    layout = match_layout(model, source, model.stored_as)
    row_format = model.row_format_after(flags["row_format"])
    export_anole(model, weights_in(checkpoint, model), source, layout, row_format, cfg.save)
    report_export(checkpoint, cfg.save)


if __name__ == "__main__":
    with exit_on_user_error():
        main(parse_flags(Config, __doc__))

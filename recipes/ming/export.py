"""Turn any checkpoint into a model folder, in one process and without a GPU.

python -m recipes.ming.export runs/mine/checkpoints/step-200 --save models/step-200
"""

from dataclasses import dataclass
from pathlib import Path

import tyro

from common.checkpoint_folder import open_checkpoint
from common.checkpoints import read_weights
from common.errors import UserError, exit_on_user_error
from common.export import check_export_folder, write_export
from common.flags import CommonFlags, parse_flags
from common.hub import find_folder
from common.model_folder import ModelFolder
from common.run import MODEL
from common.weights import match_layout
from recipes.ming.families import build_model


@dataclass
class Config:
    checkpoint: tyro.conf.Positional[Path]
    """A run's checkpoints/step-N."""
    save: Path
    """A new folder for the model."""
    load: str | None = None
    """The run's base model, if it has moved. A checkpoint holds only what trained."""
    processor_path: str | None = None
    """The run's processor, if it has moved."""


def main(cfg: Config) -> None:
    checkpoint = open_checkpoint(cfg.checkpoint)
    run = checkpoint.state["run"]
    flags = run["flags"]
    check_export_folder(cfg.save)

    def as_the_run_saw(name: str) -> str:
        path = Path(run["working_directory"], name)
        return str(path) if path.is_dir() else name

    source = ModelFolder(find_folder(cfg.load or as_the_run_saw(flags["load"])))
    if source.fingerprint() != run["fingerprints"][MODEL]:
        raise UserError(f"{source.path} is not the model that this run started from. Give that one as --load.")
    processor = cfg.processor_path or as_the_run_saw(flags["processor_path"] or str(source.path.resolve()))
    processor_folder = find_folder(processor, "--processor-path")

    model, _ = build_model(source, processor_folder)
    lora = {name: flags[name] for name in ("load", "lora_rank", "lora_alpha", "lora_dropout")}
    model.choose_what_trains({model.part_of(name) for name in checkpoint.state["trained"]}, CommonFlags(**lora))
    layout = match_layout(model, source, model.stored_as)
    write_export(model, read_weights(checkpoint), source, layout, processor_folder, cfg.save)
    print(f"The model of step {checkpoint.step} is in {cfg.save}")


if __name__ == "__main__":
    with exit_on_user_error():
        main(parse_flags(Config, __doc__))

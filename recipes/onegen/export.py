"""Turn any checkpoint into a model folder, in one process and without a GPU.

python -m recipes.onegen.export runs/mine/checkpoints/step-200 --save models/step-200
"""

from dataclasses import dataclass
from pathlib import Path

import tyro

from common.checkpointing.checkpoint_folder import open_checkpoint
from common.checkpointing.export import check_export_folder
from common.command_line import parse_flags
from common.errors import exit_on_user_error
from common.pretrained.hub import find_folder
from common.pretrained.lora import lora_flags
from common.pretrained.weights import match_layout
from common.trained_weights import report_export, weights_in
from recipes.onegen.model import OneGen
from recipes.onegen.source import Source, export_onegen


@dataclass
class Config:
    checkpoint: tyro.conf.Positional[Path]
    """A run's checkpoints/step-N."""
    save: Path
    """A new folder for the model."""
    load: str | None = None
    """The run's base model, if it has moved. A checkpoint holds only what trained."""
    tokenizer_path: str | None = None
    """The run's tokenizer, if it is not the base model's and has moved."""


def main(cfg: Config) -> None:
    checkpoint = open_checkpoint(cfg.checkpoint)
    check_export_folder(cfg.save)
    flags = checkpoint.state["run"]["flags"]
    base = find_folder(cfg.load or checkpoint.path_flag("load") or "")
    tokenizer = cfg.tokenizer_path or checkpoint.path_flag("tokenizer_path")
    tokenizer_folder = find_folder(tokenizer, "--tokenizer-path") if tokenizer else base
    source = Source(base, tokenizer_folder, flags["new_tokens"])
    checkpoint.require_base(source.folder.fingerprint(), base)

    model = OneGen(source.sizes, source.special_ids, lora_flags(flags))
    layout = match_layout(model, source.weights, model.stored_as)
    export_onegen(model, weights_in(checkpoint, model), source, layout, flags, cfg.save)
    report_export(checkpoint, cfg.save)


if __name__ == "__main__":
    with exit_on_user_error():
        main(parse_flags(Config, __doc__))

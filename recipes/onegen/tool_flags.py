"""The flags by which a tool names its model."""

from dataclasses import dataclass
from pathlib import Path

from common.distributed.world import World, pick_device
from common.errors import UserError
from common.flags import UNSET, NeededText, Precision, compute_dtype
from common.pretrained.hub import find_folder, find_folder_once
from recipes.onegen.source import Source
from recipes.onegen.trained import TrainedModel


@dataclass(kw_only=True)
class ModelFlags:
    # --- Model
    load: NeededText = UNSET
    """A run folder, a model folder or a hub id."""
    workflow: Path | None = None
    """For a model that the original trained: its workflow, which tells the templators and markers."""
    precision: Precision = "auto"
    """auto: bf16 on an accelerator, fp32 on CPU."""

    def open_model(self, world: World | None = None) -> TrainedModel:
        if self.load is None:
            raise UserError("give --load.")
        folder = find_folder_once(self.load, world) if world else find_folder(self.load)
        device = world.device if world else pick_device()
        source = Source(model=folder, tokenizer=folder, new_tokens={})
        return TrainedModel(source, device, compute_dtype(self.precision, device))

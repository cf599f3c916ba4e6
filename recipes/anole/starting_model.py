"""The model that a run starts from: building it from the flags, and writing it back once it is trained."""

from typing import Any

from common.checkpointing import MODEL, Run
from common.checkpointing.export import TrainedWeights
from common.distributed import World
from common.training import StartingModel
from recipes.anole.layouts import export_anole, find_source
from recipes.anole.model import Anole
from recipes.anole.rows import RowMaker
from recipes.anole.source import Source


class StartingAnole(StartingModel):
    model: Anole
    weights: Source

    def __init__(self, cfg: Any, world: World) -> None:
        super().__init__(cfg, world)
        self.weights = source = find_source(cfg.load, cfg.vqgan, world)
        self.model = Anole(source, cfg.mode, cfg)
        self.row_maker = RowMaker(
            source.vocabulary,
            cfg.row_format,
            max_length=source.sizes.max_position_embeddings,
            images_only=cfg.mode == "head",
            caption_loss=not cfg.no_caption_loss,
        )
        norms = "shared by all heads" if source.shares_norms else "separate for each head"
        world.print(f"{source.layout} layout, q/k norms {norms}.")

    def fingerprints(self) -> dict[str, str]:
        return {MODEL: self.weights.fingerprint()}

    def load_sharded(self) -> None:
        super().load_sharded()
        if self.cfg.reinit_image_head:
            self.model.redraw_image_rows(self.cfg.seed)

    def write_export(self, trained: TrainedWeights, run: Run) -> None:
        row_format = self.model.row_format_after(self.cfg.row_format)
        export_anole(self.model, trained, self.weights, self.layout, row_format, run.folder)

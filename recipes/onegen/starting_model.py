"""The model that a run starts from: building it from the flags, and writing it back once it is trained."""

from common.checkpointing import MODEL, Run
from common.checkpointing.export import TrainedWeights
from common.distributed import World
from common.errors import counted
from common.training import StartingModel
from recipes.onegen.flags import DataFlags
from recipes.onegen.inputs import open_source
from recipes.onegen.model import OneGen
from recipes.onegen.source import export_onegen
from recipes.shared.context_length import context_length, fit_length_flag


class StartingOneGen(StartingModel):
    model: OneGen

    def __init__(self, cfg: DataFlags, world: World) -> None:
        super().__init__(cfg, world)
        self.source = open_source(cfg, world)
        fit_length_flag(cfg, "max_length", context_length(self.source.sizes), world)
        self.weights = self.source.weights  # with rows for the new tokens
        self.model = OneGen(self.source.sizes, self.source.special_ids, cfg)
        world.print(f"{counted(len(self.source.weights.new_ids), 'new token')}.")

    def fingerprints(self) -> dict[str, str]:
        return {MODEL: self.source.folder.fingerprint(), "tokenizer": self.source.vocabulary.fingerprint()}

    def write_export(self, trained: TrainedWeights, run: Run) -> None:
        export_onegen(self.model, trained, self.source, self.layout, vars(self.cfg), run.folder)

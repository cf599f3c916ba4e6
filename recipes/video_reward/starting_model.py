"""The model that a run starts from: building it from the flags, and writing it back once it is trained."""

from pathlib import Path

from common.checkpointing import MODEL, Run
from common.checkpointing.export import TrainedWeights, origin_of_weights
from common.distributed import World
from common.files import digest
from common.pretrained import find_folder_once
from common.training import StartingModel
from recipes.shared.context_length import context_length, fit_length_flag
from recipes.video_reward.accuracy import calibration_of
from recipes.video_reward.flags import RewardFlags
from recipes.video_reward.model import RewardModel
from recipes.video_reward.pair_cache import CachedPairFile
from recipes.video_reward.settings import resolve
from recipes.video_reward.source import Source, export_reward_model
from recipes.video_reward.starting_point import open_starting_point


class StartingRewardModel(StartingModel):
    """Its `cfg` has the flags that were left unset filled in, from the checkpoint or from the file's columns."""

    model: RewardModel

    def __init__(self, cfg: RewardFlags, pairs: CachedPairFile, world: World) -> None:
        super().__init__(cfg, world)

        def find(name: str, flag: str) -> Path:
            return find_folder_once(name, world, flag)

        checkpoint = open_starting_point(cfg.load, cfg.base_model, cfg.checkpoint_step, find)
        dimensions = () if cfg.eval_dim else pairs.dimensions()
        self.source = Source(checkpoint, resolve(vars(cfg), checkpoint.settings, dimensions))
        fit_length_flag(cfg, "max_length", context_length(self.source.backbone.sizes.get_text_config()), world)
        self.cfg = cfg.settled(self.source.settings, checkpoint.lora)
        self.weights = self.source.weights
        self.model = RewardModel(self.source)
        self.model.choose_what_trains(vars(self.cfg))

    def fingerprints(self) -> dict[str, str]:
        return {MODEL: self.source.fingerprint(), "prompt": digest(self.source.settings.template)}

    def load_sharded(self) -> None:
        super().load_sharded()
        self.model.load_adapters()

    def write_export(self, trained: TrainedWeights, run: Run) -> None:
        origin = origin_of_weights(trained)
        scores = origin.metrics if origin else run.last_checkpoint().state["scores"]
        calibration = calibration_of(scores, self.source.settings.eval_dim)
        export_reward_model(self.model, trained, self.source, self.layout, vars(self.cfg), calibration, run.folder)

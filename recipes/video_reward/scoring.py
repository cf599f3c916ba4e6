"""Scoring many clips into a JSON Lines file, for `score` and `evaluate`."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, fields
from itertools import islice
from pathlib import Path
from typing import Any

import torch

from common.data.workers import in_workers
from common.distributed.progress import say
from common.distributed.world import World
from common.errors import MediaError, UserError
from common.files import file_stamp
from common.flags import UNSET, NeededPath, NeededText, Precision
from recipes.shared.media_paths import find_media
from recipes.shared.resumable_work import Pieces
from recipes.shared.settings import Settings
from recipes.video_reward.clips import Clips
from recipes.video_reward.mindspeed import read_data_json
from recipes.video_reward.pairs import OVERALL, Clip
from recipes.video_reward.scorer import Scorer
from recipes.video_reward.settings import ModelChoices
from recipes.video_reward.starting_point import read_calibration

CLIPS_PER_PIECE = 64  # what an interruption can cost each rank


@dataclass
class ScoringFlags(ModelChoices):
    # --- Model and data
    load: NeededText = UNSET
    """A run folder, or a checkpoint of the original's; a folder or a hub id."""
    data_path: NeededPath = UNSET
    """The clips."""
    data_dir: Path | None = None
    """The folder that clip paths start from. Default: the file's folder."""
    output: Path | None = None
    """Gets a line for each clip."""
    raw: bool = False
    """Do not normalise the scores."""
    mm_data: Path | None = None
    """MindSpeed-MM's data.json, whose frame settings and inference_param become the defaults."""

    # --- Memory and speed
    max_length: int = 16384
    """A clip with more tokens gets an error instead of scores."""
    batch_size: int = 4
    """Clips in one pass."""
    num_workers: int = 8
    """Processes per rank that decode, at most one per core."""
    precision: Precision = "auto"
    """auto: bf16 on an accelerator, fp32 on CPU."""

    def open_scorer(self, world: World) -> Scorer:
        """Also fills in what --mm-data gives. A collective."""
        choices, constants = [field.name for field in fields(ModelChoices)], None
        if self.mm_data:
            asked = Settings.read(self.mm_data).section("inference_param")
            implied = {name: value for name, value in read_data_json(self.mm_data).items() if name in choices}
            implied |= {"num_frames": None} if self.fps else {}
            implied |= {"data_path": asked.file("data_path", None), "data_dir": asked.file("data_folder", None)}
            implied |= {"output": asked.file("save_path", Path()) / "scores.jsonl"}
            vars(self).update({name: value for name, value in implied.items() if getattr(self, name) is None})
            self.raw |= not asked.get("use_norm", bool, False)
            constants = read_calibration(asked.section("norm_param", is_required=False))
        if self.load is None or self.data_path is None or self.batch_size < 1 or self.num_workers < 0:
            raise UserError("give --load and --data-path, a --batch-size from 1, and --num-workers from 0.")
        scorer = Scorer(
            self.load, precision=self.precision, world=world, **{name: getattr(self, name) for name in choices}
        )
        scorer.calibration = constants or scorer.calibration
        if not (self.raw or scorer.can_normalise):
            lacking = ", ".join(name for name in scorer.dimensions if name not in scorer.calibration)
            world.print(f"note: {self.load} has no normalisation constants for {lacking}, so all scores are raw.")
        return scorer


def scores_key(scorer: Scorer, clips: Sequence[Clip], folders: list[Path], cfg: ScoringFlags) -> Any:
    """All that the scores depend on."""
    files = [file_stamp(find_media(clip.name, folders).absolute()) for clip in clips]
    return [
        scorer.source.fingerprint(),
        asdict(scorer.source.settings),
        scorer.dtype,
        cfg.raw or scorer.calibration,
        cfg.max_length,
        clips,
        files,
    ]


@torch.no_grad()
def write_scores(
    scorer: Scorer, clips: Sequence[Clip], folders: list[Path], key: Any, output: Path, cfg: ScoringFlags, world: World
) -> None:
    """An unreadable clip's line has null scores and an `error`. A collective."""
    pieces, size = Pieces(output, key, len(clips), CLIPS_PER_PIECE, world), cfg.batch_size
    sums_up = len(scorer.dimensions) > 1 and OVERALL not in scorer.dimensions

    def load(batch: range) -> tuple[dict[int, str | None], Clips]:
        faults, loaded = dict.fromkeys(batch), []
        for number in batch:
            try:
                path, prompt = find_media(clips[number].name, folders), clips[number].prompt
                if (tokens := scorer.maker.length(path, prompt)) > cfg.max_length:
                    raise MediaError(f"{path} takes {tokens:,} tokens. Raise --max-length, or give --num-frames.")
                loaded.append(scorer.maker.load(path, prompt))
            except MediaError as error:
                faults[number] = str(error)
        return faults, scorer.maker.pack(loaded)

    batches = [piece[start : start + size] for piece in pieces.mine for start in range(0, len(piece), size)]
    packed = in_workers(load, batches, cfg.num_workers, pin_memory=world.device.type != "cpu")

    def lines(piece: range) -> Iterator[dict[str, Any]]:
        for faults, some in islice(packed, math.ceil(len(piece) / size)):
            scores = iter(scorer.score(some, cfg.raw).tolist())
            for number, fault in faults.items():
                line: dict[str, Any] = {"path": clips[number].name, "prompt": clips[number].prompt}
                if fault:
                    say(f"Skipping: {fault}")
                    yield line | dict.fromkeys([*scorer.dimensions, *[OVERALL] * sums_up]) | {"error": fault}
                else:
                    own = next(scores)
                    yield (
                        line | dict(zip(scorer.dimensions, own, strict=True)) | ({OVERALL: sum(own)} if sums_up else {})
                    )

    pieces.write_lines("Scoring", lines)

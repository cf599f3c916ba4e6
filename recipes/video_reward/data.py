"""Pairs whose clips are checked once, and then decoded in workers."""

import inspect
from collections.abc import Sequence
from dataclasses import asdict
from itertools import groupby
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from common.errors import MediaError, UserError, list_problems
from common.faults import BadSamples
from common.images import find_media
from common.run_folder import file_fingerprint
from common.scan import cache_root, scan
from common.world import World
from recipes.video_reward.clips import ClipMaker, Clips, LoadedClip
from recipes.video_reward.flags import RewardFlags
from recipes.video_reward.frame_cache import FrameCache
from recipes.video_reward.pairs import TIE, Pair, PairFile, check_labels_suit, media_folders, split_by_prompt
from recipes.video_reward.source import Source


class Batch(NamedTuple):
    clips: Clips  # A, B, A, B, ...
    labels: Tensor  # (pairs, dimensions)
    opinions: Tensor  # (pairs, 2, dimensions)


class PairData:
    """Making one is a collective: the ranks share the scan, which decodes nothing unless it is `thorough`."""

    def __init__(
        self, path: Path, pairs: Sequence[Pair], maker: ClipMaker, cfg: RewardFlags, world: World, thorough: bool
    ) -> None:
        self.path, self.pairs, self.maker, self.thorough = path, pairs, maker, thorough
        self.folders = media_folders(path, cfg.data_dir)
        code = [file_fingerprint(one) for one in sorted(Path(inspect.getfile(ClipMaker)).parent.glob("*.py"))]
        key = [
            [pair.clips for pair in pairs],
            asdict(maker.settings),
            maker.before,
            maker.vocabulary.fingerprint(),
            code,
        ]
        key += [maker.backbone.tower_sizes.to_diff_dict()]
        measured = scan(path.name, len(pairs), self._measure, self._paths, key, cfg, world, thorough)
        if too_long := [
            f"{self.place(n)}: {max(one[0]):,}" for n, one in enumerate(measured) if max(one[0]) > cfg.max_length
        ]:
            heading = f"clips have more tokens than --max-length {cfg.max_length}. Raise it, or give --num-frames:"
            raise UserError(list_problems(heading, too_long))
        # Unreadable pairs keep their places, so that repairing a file does not shift the order.
        self.lengths = [sum(lengths) for lengths, _ in measured]
        self.bad = BadSamples(len(pairs), cfg)
        self.bad.add({n: f"{self.place(n)}: {fault}" for n, (_, fault) in enumerate(measured) if fault}, world)
        if len(self.bad.problems) == len(pairs):
            raise UserError(f"no pair of {path} has two readable clips. Check --data-dir.")

    def place(self, sample: int) -> str:
        return self.pairs[sample].place

    def load(self, sample: int) -> tuple[Pair, list[LoadedClip]]:
        pair = self.pairs[sample]
        return pair, [self.maker.load(path, pair.clips[0].prompt) for path in self._paths(sample)]

    def collate(self, loaded: list[tuple[Pair, list[LoadedClip]]], on_all_ranks: list[int]) -> Batch:
        dimensions = len(self.maker.settings.eval_dim)
        return Batch(
            self.maker.pack([clip for _, clips in loaded for clip in clips]),
            torch.tensor([pair.labels for pair, _ in loaded], dtype=torch.long).view(-1, dimensions),
            torch.tensor([pair.opinions for pair, _ in loaded]).view(-1, 2, dimensions),
        )

    def describe(self, purpose: str) -> str:
        shortest, median, longest = np.percentile(self.lengths, [0, 50, 100])
        return f"{purpose}: {len(self.pairs):,} pairs of {shortest:.0f} to {longest:.0f} tokens, median {median:.0f}."

    def show_sample(self) -> str:
        pair, (clip, _) = self.load(next(n for n in range(len(self.pairs)) if n not in self.bad.problems))
        runs = [(is_video, list(ids)) for is_video, ids in groupby(clip.ids, self.maker.placeholder_id.__eq__)]
        decode = self.maker.vocabulary.decode
        text = "".join(f"{decode(ids[:1])}*{len(ids)}" if is_video else decode(ids) for is_video, ids in runs)
        return f"{pair.place}, clip A: {len(clip.frames)} frames of {clip.shape.width} x {clip.shape.height}.\n{text}"

    def _paths(self, sample: int) -> list[Path]:
        return [find_media(clip.name, self.folders) for clip in self.pairs[sample].clips]

    def _measure(self, sample: int) -> tuple[list[int], str | None]:
        """Each clip's tokens, and why the pair cannot be read, if so."""
        lengths = [1]
        try:
            lengths = [self.maker.length(path, self.pairs[sample].clips[0].prompt) for path in self._paths(sample)]
            if self.thorough:
                self.load(sample)
        except MediaError as error:
            return lengths, str(error)
        return lengths, None


def open_data(file: PairFile, source: Source, cfg: Any, world: World) -> tuple[PairData, PairData | None]:
    """Training and validation pairs. A collective."""

    def pairs_of(file: PairFile, limit: int | None) -> list[Pair]:
        pairs, description = file.pairs(source.settings.eval_dim)
        world.print(description)
        return [pair for pair in pairs[:limit] if cfg.use_tied_data or set(pair.labels) != {TIE}]

    training, validation = pairs_of(file, cfg.max_samples), []
    if cfg.val_path:
        validation = pairs_of(PairFile(cfg.val_path), cfg.val_max_samples)
    elif cfg.val_fraction and training:
        training, validation = split_by_prompt(training, cfg.val_fraction, cfg.seed)
    check_labels_suit(cfg.loss_type, training)

    cache = FrameCache(cache_root(cfg) / "frames", cfg.frame_cache_gib) if cfg.frame_cache_gib else None
    if cache and world.local_rank == 0:
        cache.shrink()
    maker, validation = ClipMaker(source, cache), validation[: cfg.val_max_samples]
    train_data = PairData(file.path, training, maker, cfg, world, thorough=cfg.check)
    world.print(train_data.describe("Training"))
    # A bad validation clip must show now, not at the first evaluation.
    val_data = PairData(cfg.val_path or file.path, validation, maker, cfg, world, thorough=True) if validation else None
    world.print(val_data.describe("Validation") if val_data else "Without validation, the export cannot normalise.")
    return train_data, val_data

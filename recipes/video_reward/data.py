"""Pairs whose clips are checked once, and then decoded in workers."""

from collections.abc import Callable, Sequence
from dataclasses import asdict
from functools import lru_cache
from itertools import groupby
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from common.checkpointing import DATA
from common.data.faults import BadSamples
from common.data.scan import cache_root, code_fingerprint, scan
from common.distributed.world import World
from common.errors import BadData, MediaError, UserError, all_problems_at_once, bad_records
from common.files import digest, file_fingerprint
from common.reporting.summaries import describe_lengths
from recipes.shared.media_paths import find_media, media_folders
from recipes.video_reward.clips import ClipMaker, Clips, LoadedClip
from recipes.video_reward.flags import RewardFlags
from recipes.video_reward.frame_cache import FrameCache
from recipes.video_reward.pairs import TIE, Pair, PairFile, check_labels_suit, split_by_prompt
from recipes.video_reward.source import Source

FEWEST_FOR_CONSTANTS = 30  # fewer validation pairs give a poor mean and std to normalise scores with


class Batch(NamedTuple):
    clips: Clips  # A, B, A, B, ...
    labels: Tensor  # (pairs, dimensions)
    opinions: Tensor  # (pairs, 2, dimensions): mean opinion scores; 0 where missing


class PairData:
    """Every rank must construct this: the ranks share the scan, which decodes nothing unless it is `thorough`."""

    def __init__(
        self, path: Path, pairs: Sequence[Pair], maker: ClipMaker, cfg: RewardFlags, world: World, thorough: bool
    ) -> None:
        self.path = path
        self.pairs = pairs
        self.maker = maker
        self.thorough = thorough
        self.folders = media_folders(path, cfg.data_dir)
        self.max_length = cfg.max_length
        self._length = lru_cache(1024)(maker.length)  # a clip often stands in several pairs nearby
        cache_key = [
            _fingerprint(pairs),
            asdict(maker.settings),
            maker.before,
            maker.vocabulary.fingerprint(),
            maker.backbone.tower_sizes.to_diff_dict(),
            cfg.max_length,
            code_fingerprint(__file__),
        ]
        measured, problems = scan(path, len(pairs), self._measure, cache_key, cfg, world, self._paths, thorough)
        if problems:
            for sample, measurement in enumerate(measured):
                if measurement:
                    _, fault = measurement
                    if fault:
                        problems[sample] = fault
            raise bad_records(problems, self.place, len(pairs))
        # Unreadable pairs keep their places, so that repairing a file does not shift the order.
        self.lengths = [sum(lengths) for lengths, _ in measured]
        self.bad = BadSamples(len(pairs), cfg)
        unreadable = {sample: f"{self.place(sample)}: {fault}" for sample, (_, fault) in enumerate(measured) if fault}
        self.bad.add(unreadable, world)
        if len(self.bad.problems) == len(pairs):
            raise BadData(f"no pair of {path} has two readable clips. Check --data-dir.")

    def fingerprints(self) -> dict[str, str]:
        return {DATA: file_fingerprint(self.path)}

    def place(self, sample: int) -> str:
        return self.pairs[sample].place

    def load(self, sample: int) -> tuple[Pair, list[LoadedClip]]:
        pair = self.pairs[sample]
        return pair, [self.maker.load(path, pair.clips[0].prompt) for path in self._paths(sample)]

    def collate(self, loaded: list[tuple[Pair, list[LoadedClip]]], on_all_ranks: list[int]) -> Batch:
        dimensions = len(self.maker.settings.eval_dim)
        return Batch(
            clips=self.maker.pack([clip for _, clips in loaded for clip in clips]),
            labels=torch.tensor([pair.labels for pair, _ in loaded], dtype=torch.long).view(-1, dimensions),
            opinions=torch.tensor([pair.opinions for pair, _ in loaded]).view(-1, 2, dimensions),
        )

    def describe(self, purpose: str) -> str:
        return f"{purpose}: {len(self.pairs):,} pairs, {sum(self.lengths):,} tokens. {describe_lengths(self.lengths)}"

    def show_sample(self) -> str:
        first_readable = next(sample for sample in range(len(self.pairs)) if sample not in self.bad.problems)
        pair, (clip, _) = self.load(first_readable)
        decode = self.maker.vocabulary.decode
        text = ""
        for is_video, run in groupby(clip.ids, key=lambda id_: id_ == self.maker.placeholder_id):
            ids = list(run)
            text += f"{decode(ids[:1])}*{len(ids)}" if is_video else decode(ids)
        return f"{pair.place}, clip A: {len(clip.frames)} frames of {clip.shape.width} x {clip.shape.height}.\n{text}"

    def _paths(self, sample: int) -> list[Path]:
        return [find_media(clip.name, self.folders) for clip in self.pairs[sample].clips]

    def _measure(self, sample: int) -> tuple[list[int], str | None]:
        """Returns each clip's length in tokens, and the reason if the pair cannot be read."""
        lengths = [1]
        try:
            lengths = [self._length(path, self.pairs[sample].clips[0].prompt) for path in self._paths(sample)]
            if max(lengths) > self.max_length:  # before any decoding, which could fill the memory
                limit = f"past --max-length {self.max_length}. Raise it, or give --num-frames."
                raise UserError(f"a clip has {max(lengths):,} tokens, {limit}")
            if self.thorough:
                self.load(sample)
        except MediaError as error:
            return lengths, str(error)
        return lengths, None


def _fingerprint(pairs: Sequence[Pair]) -> str:
    chunk_digests = []
    for start in range(0, len(pairs), 4096):
        chunk_digests.append(digest([pair.clips for pair in pairs[start : start + 4096]]))
    return digest(chunk_digests)


def open_data(file: PairFile, source: Source, cfg: Any, world: World) -> tuple[PairData, PairData | None]:
    """Returns the training and the validation pairs. Every rank must call this."""
    cache = FrameCache(cache_root(cfg) / "frames", cfg.frame_cache_gib) if cfg.frame_cache_gib else None
    if cache and world.local_rank == 0:
        cache.shrink()
    maker = ClipMaker(source, cache)

    def pairs_of(open_file: Callable[[], PairFile], limit: int | None) -> list[Pair]:
        pairs, description = attempt(lambda: open_file().pairs(source.settings.eval_dim)) or ([], "")
        if description:
            world.print(description)
        return [pair for pair in pairs[:limit] if cfg.use_tied_data or set(pair.labels) != {TIE}]

    def open_pairs(purpose: str, path: Path, pairs: list[Pair], thorough: bool) -> PairData:
        data = PairData(path, pairs, maker, cfg, world, thorough)
        world.print(data.describe(purpose))
        return data

    with all_problems_at_once() as attempt:
        training = pairs_of(lambda: file, cfg.max_samples)
        validation: list[Pair] = []
        if cfg.val_path:
            validation = pairs_of(lambda: PairFile(cfg.val_path), cfg.val_max_samples)
        elif cfg.val_fraction and training:
            training, validation = split_by_prompt(training, cfg.val_fraction, cfg.seed)
        check_labels_suit(cfg.loss_type, training)
        train_data = attempt(lambda: open_pairs("Training", file.path, training, thorough=cfg.check))
        validation = validation[: cfg.val_max_samples]
        val_data = None
        if validation:
            # A bad validation clip must show now, not at the first evaluation.
            val_data = attempt(lambda: open_pairs("Validation", cfg.val_path or file.path, validation, thorough=True))
    if val_data is None:
        world.print("Without validation, the export cannot normalise.")
    elif len(validation) < FEWEST_FOR_CONSTANTS:
        world.print(f"note: so few validation pairs normalise badly. Give {FEWEST_FOR_CONSTANTS} or more if you can.")
    return train_data, val_data

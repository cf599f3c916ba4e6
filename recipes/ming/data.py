"""A file of conversations, checked and measured before training and decoded only when needed."""

from itertools import groupby
from pathlib import Path
from typing import NamedTuple

import numpy as np
from tqdm import tqdm

from common.errors import UserError, list_problems
from common.images import load_image
from common.records import read_records
from common.world import World
from recipes.ming.batch import Batch, pack
from recipes.ming.chat import ChatFormat, Sample
from recipes.ming.conversation import parse_conversation


class Measured(NamedTuple):
    record: int
    tokens: int = 0
    targets: int = 0
    images: int = 0
    is_shortened: bool = False
    problem: str | None = None


class ChatData:
    """Making one is a collective: the ranks share the scan, which reads only the pictures' headers."""

    def __init__(
        self,
        path: Path,
        chat: ChatFormat,
        world: World,
        *,
        data_dir: Path | None,
        max_length: int,
        last_turn_only: bool = False,
        always_run_tower: bool = False,
        decode_images: bool = False,
    ) -> None:
        self.path, self.chat, self.records = path, chat, read_records(path)
        self.media_folders = [data_dir] if data_dir else [path.parent, Path()]
        self.max_length, self.last_turn_only = max_length, last_turn_only
        self.always_run_tower = always_run_tower

        mine = range(world.rank, len(self.records), world.size)
        progress = tqdm(mine, desc=f"Reading {path.name}", delay=2, leave=False, disable=not world.is_main)
        shares = world.gather([self._measure(record, decode_images) for record in progress])
        measured = sorted(one for share in shares for one in share)
        if problems := [f"{self.records[one.record].place}: {one.problem}" for one in measured if one.problem]:
            raise UserError(list_problems(f"{len(problems)} of {len(measured)} records are bad:", problems))

        self.samples = [one for one in measured if one.targets]
        self.too_long = [one for one in measured if not one.targets]
        self.lengths = [one.tokens for one in self.samples]
        if not self.samples:
            raise UserError(f"no sample is left to learn from. {self._describe_too_long()}")

    def collate(self, samples: list[int], on_all_ranks: list[int]) -> Batch:
        # The tower is sharded, so if one rank has a picture, all must run it.
        run_tower = self.always_run_tower or any(self.samples[sample].images for sample in on_all_ranks)
        return pack([self._encode(self.samples[sample].record) for sample in samples], self.chat, run_tower)

    def describe(self) -> str:
        shortest, median, longest = np.percentile(self.lengths, [0, 50, 100])
        summary = (
            f"{self.path}: {len(self.samples):,} samples, {sum(one.images for one in self.samples):,} images, "
            f"{sum(self.lengths):,} tokens, {sum(one.targets for one in self.samples):,} of them targets. "
            f"Lengths: {shortest:.0f} to {longest:.0f}, median {median:.0f}. "
            f"Shortened to fit: {sum(one.is_shortened for one in self.samples):,}."
        )
        return f"{summary}\n{self._describe_too_long()}" if self.too_long else summary

    def show_sample(self) -> str:
        """The first sample with a picture, or else the first, with its targets in [[double brackets]]."""
        record = max(self.samples, key=lambda one: one.images > 0).record
        sample = self._encode(record)
        text = ""
        for (is_target, is_image), run in groupby(
            zip(sample.ids, sample.is_target, strict=True),
            key=lambda token: (token[1], token[0] == self.chat.image_token_id),
        ):
            ids = [id_ for id_, _ in run]
            piece = self.chat.tokenizer.decode(ids[:1] if is_image else ids, skip_special_tokens=False)
            text += f"{piece}*{len(ids)}" if is_image else f"[[{piece}]]" if is_target else piece
        return f"{self.records[record].place}, with its targets in [[brackets]]:\n{text}"

    def _encode(self, record: int) -> Sample:
        conversation = parse_conversation(self.records[record].value, self.media_folders)
        return self.chat.encode(conversation, self.max_length, self.last_turn_only)

    def _measure(self, record: int, decode_images: bool) -> Measured:
        try:
            sample = self._encode(record)
            for path in sample.images if decode_images else []:
                load_image(path, self.chat.upright)
        except UserError as error:
            return Measured(record, problem=str(error))
        return Measured(record, len(sample.ids), sum(sample.is_target), len(sample.images), sample.is_shortened)

    def _describe_too_long(self) -> str:
        heading = f"Skipped {len(self.too_long):,}, as no answer token fits in --seq-length {self.max_length}:"
        places = [f"{self.records[one.record].place}: {one.tokens} tokens" for one in self.too_long]
        return list_problems(heading, places)

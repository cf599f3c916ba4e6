"""A file of conversations, checked and measured before training and decoded only when needed."""

import inspect
from importlib.metadata import version
from itertools import groupby
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL.Image import Image

from common.errors import MediaError, UserError, list_problems
from common.faults import BadSamples
from common.flags import CommonFlags
from common.images import load_image
from common.records import read_records
from common.run_folder import file_fingerprint
from common.scan import scan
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
    unreadable: str | None = None  # a fault of its media, which a run may skip
    problem: str | None = None  # a fault of the record itself


class ChatData:
    """Making one is a collective: the ranks share the scan, which by default reads only pictures' headers.

    `chat_identity` is whatever tells this chat format from another, for the scan's cache.
    """

    def __init__(
        self,
        path: Path,
        chat: ChatFormat,
        chat_identity: Any,
        cfg: CommonFlags,
        world: World,
        *,
        max_length: int,
        last_turn_only: bool = False,
        always_run_tower: bool = False,
        decode_in_scan: bool = False,
    ) -> None:
        self.path, self.chat, self.records = path, chat, read_records(path)
        self.fingerprint = file_fingerprint(path)
        self.media_folders = [cfg.data_dir] if cfg.data_dir else [path.parent, Path()]
        self.max_length, self.last_turn_only = max_length, last_turn_only
        self.always_run_tower, self.scan_decodes = always_run_tower, decode_in_scan

        code: list[Any] = [ChatData, ChatFormat, type(chat), parse_conversation, load_image]  # people edit these
        key = [self.fingerprint, chat_identity, max_length, last_turn_only, version("transformers")]
        key += [file_fingerprint(Path(inspect.getfile(one))) for one in code]
        rows = scan(path.name, len(self.records), self._measure, self._media_of, key, cfg, world, decode_in_scan)
        measured = [Measured(*row) for row in rows]
        if any(one.problem for one in measured):
            faults = [(self.records[one.record].place, one.problem or one.unreadable) for one in measured]
            problems = [f"{place}: {fault}" for place, fault in faults if fault]
            raise UserError(list_problems(f"{len(problems)} of {len(measured)} records are bad:", problems))

        # Unreadable samples keep their places, so that repairing a file does not shift the order.
        self.samples = [one for one in measured if one.targets or one.unreadable]
        self.too_long = [one for one in measured if not (one.targets or one.unreadable)]
        self.lengths = [one.tokens for one in self.samples]
        self.bad = BadSamples(len(measured), cfg)
        unreadable = {index: one.unreadable for index, one in enumerate(self.samples) if one.unreadable}
        self.bad.add({index: f"{self.place(index)}: {fault}" for index, fault in unreadable.items()}, world)
        if len(unreadable) == len(self.samples):
            skipped = self._describe_too_long() if self.too_long else ""
            raise UserError(f"{path} has no sample left to learn from. {skipped}")

    def place(self, sample: int) -> str:
        return self.records[self.samples[sample].record].place

    def load(self, sample: int) -> tuple[Sample, list[Image]]:
        encoded = self._encode(self.samples[sample].record)
        if len(encoded.ids) > self.max_length:
            raise MediaError("its pictures have changed since the scan, and no longer fit in --seq-length.")
        return encoded, [load_image(path, self.chat.upright) for path in encoded.images]

    def collate(self, loaded: list[tuple[Sample, list[Image]]], on_all_ranks: list[int]) -> Batch:
        # The tower is sharded, so if one rank has a picture, all must run it.
        run_tower = self.always_run_tower or any(self.samples[sample].images for sample in on_all_ranks)
        pictures = [picture for _, pictures in loaded for picture in pictures]
        return pack([sample for sample, _ in loaded], self.chat, run_tower, pictures)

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
        record = max(self.samples, key=lambda one: (not one.unreadable, one.images > 0)).record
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

    def _media_of(self, record: int) -> list[Path]:
        try:
            return parse_conversation(self.records[record].value, self.media_folders).images
        except UserError:
            return []

    def _measure(self, record: int) -> Measured:
        try:
            sample = self._encode(record)
        except MediaError as error:
            return Measured(record, tokens=1, images=len(self._media_of(record)), unreadable=str(error))
        except UserError as error:
            return Measured(record, problem=str(error))
        measured = Measured(record, len(sample.ids), sum(sample.is_target), len(sample.images), sample.is_shortened)
        try:
            for path in sample.images if self.scan_decodes and measured.targets else []:
                load_image(path, self.chat.upright)
        except MediaError as error:
            return measured._replace(unreadable=str(error))
        return measured

    def _describe_too_long(self) -> str:
        heading = f"Skipped {len(self.too_long):,}, as no answer token fits in --seq-length {self.max_length}:"
        places = [f"{self.records[one.record].place}: {one.tokens} tokens" for one in self.too_long]
        return list_problems(heading, places)

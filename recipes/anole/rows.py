"""A token record as a training row, and rows packed into a micro-batch."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from common.data.collate import TokenRow, pack_rows
from common.errors import UserError
from recipes.anole.source import RowFormat
from recipes.anole.vocabulary import Vocabulary


class Row(NamedTuple):
    ids: np.ndarray
    is_target: np.ndarray  # lined up with `ids`, not shifted


class Batch(NamedTuple):
    input_ids: Tensor  # (tokens,)
    position_ids: Tensor  # (tokens,)
    boundaries: Tensor  # (rows + 1,)
    target_positions: Tensor  # (targets,): the positions that predict a target
    target_ids: Tensor  # (targets,)
    is_image_target: Tensor  # (targets,): a code or the end of an image
    lengths: list[int]  # of each row; empty if this rank has none in this pass, and runs a filler


@dataclass(frozen=True)
class RowMaker:
    vocabulary: Vocabulary
    row_format: RowFormat
    max_length: int
    images_only: bool = False  # head mode
    caption_loss: bool = True

    def make(self, record: Any) -> Row:
        v = self.vocabulary
        prompt, response = self._prompt_and_response(record)
        if self.row_format == "prompt":
            prompt, response = np.concatenate([[v.bos], prompt, [v.eot]]), np.append(response, v.eos)
        elif self.images_only:
            prompt = prompt[:0]
        ids = np.concatenate([prompt, response])
        is_target = np.arange(len(ids)) >= (1 if self.caption_loss else max(1, len(prompt)))
        if self.images_only:
            is_target &= self._is_image(ids)
        if len(ids) > self.max_length:
            raise UserError(f"its row has {len(ids)} tokens, and the model's context is {self.max_length}.")
        if not is_target.any():
            raise UserError("it has no picture to learn from in head mode.")
        return Row(ids, is_target)

    def pack(self, rows: list[Row]) -> Batch:
        packed = pack_rows([TokenRow(row.ids, row.is_target) for row in rows], filler_id=self.vocabulary.bos)
        return Batch(
            input_ids=packed.input_ids,
            position_ids=packed.position_ids,
            boundaries=packed.boundaries,
            target_positions=packed.target_positions,
            target_ids=packed.target_ids,
            is_image_target=torch.from_numpy(self._is_image(packed.target_ids.numpy())),
            lengths=packed.lengths,
        )

    def _is_image(self, ids: np.ndarray) -> np.ndarray:
        return (self.vocabulary.first_code <= ids) & (ids <= self.vocabulary.eoi)

    def _prompt_and_response(self, record: Any) -> tuple[np.ndarray, np.ndarray]:
        if not isinstance(record, dict) or not {"image_tokens", "response_tokens"} & record.keys():
            raise UserError("it has no `image_tokens`. Make a token file with: python -m recipes.anole.tokenize")
        if "response_tokens" in record:
            if self.row_format != "prompt":
                raise UserError("it is an interleaved document, which needs --row-format prompt.")
            return self._ids(record, "prompt_tokens"), self._ids(record, "response_tokens")
        image = self._ids(record, "image_tokens")
        if len(image) != self.vocabulary.codes_per_image + 2 or image[0] != self.vocabulary.boi:
            raise UserError(f"`image_tokens` must be one picture. {self._picture_form()}")
        needs_caption = "text_tokens" in record or not (self.images_only and self.row_format == "original")
        return self._ids(record, "text_tokens") if needs_caption else image[:0], image

    def _ids(self, record: dict[str, Any], key: str) -> np.ndarray:
        v, listed = self.vocabulary, record.get(key)
        try:
            ids = np.array(listed) if listed != [] else np.zeros(0, np.int64)
            if ids.dtype.kind in "fU" and (np.abs(numbers := ids.astype(float)) < 2**31).all():  # 7.0 or "7"
                ids = numbers.astype(np.int64) if (numbers % 1 == 0).all() else ids
        except ValueError:
            ids = np.array(None)
        if ids.ndim != 1 or ids.dtype != np.int64:
            raise UserError(f"`{key}` must be a list of whole numbers.")
        if len(ids) and not (ids.min() >= 0 and ids.max() < v.size):
            raise UserError(f"`{key}` has ids outside the vocabulary of {v.size}. Was it made with another model?")
        # Image ids stand only in whole pictures.
        begins, span = np.flatnonzero(ids == v.boi), v.codes_per_image + 1
        is_image = self._is_image(ids)
        is_whole = all(is_image[at + 1 : at + span + 1].sum() == span and ids[at + span] == v.eoi for at in begins)
        if not is_whole or is_image.sum() != span * len(begins) or (ids == v.eoi).sum() != len(begins):
            raise UserError(f"`{key}` holds a broken picture. {self._picture_form()}")
        return ids

    def _picture_form(self) -> str:
        v = self.vocabulary
        return (
            f"A picture is id {v.boi}, then {v.codes_per_image} ids from {v.first_code} to {v.eoi - 1}, then {v.eoi}."
        )

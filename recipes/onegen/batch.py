"""Rows packed into one forward pass."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from common.data.collate import TokenRow, pack_rows
from recipes.onegen.rows import Row, unsupervised_row

FILLER = unsupervised_row([0, 0], [])  # a released name; the collator makes its own


class Batch(NamedTuple):
    input_ids: Tensor  # (tokens,)
    position_ids: Tensor  # (tokens,)
    boundaries: Tensor  # (rows + 1,)
    lengths: list[int]  # of the real rows
    target_positions: Tensor  # (targets,): the positions that predict
    target_ids: Tensor  # (targets,)
    marker_positions: Tensor  # (vectors,)
    slots: Tensor  # (vectors,): the caller's number for each vector
    is_legacy: bool = False  # rows are padded, and vectors are normalised along their row
    seed: int = 0  # for dropout, which must be the same when a pass is repeated


def pack(rows: Sequence[Row], slots: Sequence[Mapping[int, int]]) -> Batch:
    """`slots` has, for each row, the numbers of the markers whose vectors are wanted, each with its slot."""
    packed = pack_rows([TokenRow(row.ids, row.is_target) for row in rows])
    wanted_markers = []
    wanted_slots: list[int] = []
    for row, slot_of_marker in zip(rows, slots, strict=False):
        wanted_markers.append([row.markers[marker] for marker in slot_of_marker])
        wanted_slots += slot_of_marker.values()
    return Batch(
        input_ids=packed.input_ids,
        position_ids=packed.position_ids,
        boundaries=packed.boundaries,
        lengths=packed.lengths,
        target_positions=packed.target_positions,
        target_ids=packed.target_ids,
        marker_positions=packed.positions_of(wanted_markers),
        slots=torch.tensor(wanted_slots, dtype=torch.long),
    )


def pack_all_markers(rows: Sequence[Row], first_slots: Sequence[int]) -> Batch:
    slots = [{n: first + n for n in range(len(row.markers))} for row, first in zip(rows, first_slots, strict=True)]
    return pack(rows, slots)


def padded(row: Row, length: int, padding_id: int) -> Row:
    more = (0, length - len(row.ids))
    return Row(np.pad(row.ids, more, constant_values=padding_id), np.pad(row.is_target, more), row.markers)

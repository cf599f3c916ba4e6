"""Rows packed into one forward pass."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from common.distributed.attention import sample_boundaries
from recipes.onegen.rows import Row, unsupervised_row

FILLER = unsupervised_row([0, 0], [])  # for a rank without rows, which must still make the pass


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
    packed = rows or [FILLER]
    boundaries = sample_boundaries([len(row.ids) for row in packed])
    ids = torch.from_numpy(np.concatenate([row.ids for row in packed]))
    targets = torch.from_numpy(np.concatenate([row.is_target for row in packed]).nonzero()[0])
    starts = boundaries.tolist()
    wanted = [
        (starts[n] + rows[n].markers[marker], slot) for n, own in enumerate(slots) for marker, slot in own.items()
    ]
    markers, numbers = (torch.tensor([pair[side] for pair in wanted], dtype=torch.long) for side in (0, 1))
    positions = torch.cat([torch.arange(len(row.ids)) for row in packed])
    return Batch(
        ids, positions, boundaries, [len(row.ids) for row in rows], targets - 1, ids[targets], markers, numbers
    )


def pack_all_markers(rows: Sequence[Row], first_slots: Sequence[int]) -> Batch:
    slots = [{n: first + n for n in range(len(row.markers))} for row, first in zip(rows, first_slots, strict=True)]
    return pack(rows, slots)


def padded(row: Row, length: int, padding_id: int) -> Row:
    more = (0, length - len(row.ids))
    return Row(np.pad(row.ids, more, constant_values=padding_id), np.pad(row.is_target, more), row.markers)

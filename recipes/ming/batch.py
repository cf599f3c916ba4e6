"""A micro-batch: samples end to end in one row, with every index worked out on the host."""

from typing import NamedTuple

import torch
from PIL.Image import Image
from torch import Tensor

from common.distributed.attention import sample_boundaries
from common.errors import UserError
from recipes.ming.chat import ChatFormat, Sample, TowerInputs
from recipes.shared.images import load_image


class Batch(NamedTuple):
    input_ids: Tensor  # (tokens,)
    position_ids: Tensor  # (axes, tokens)
    boundaries: Tensor  # (samples + 1,)
    target_positions: Tensor  # (targets,): the positions that predict a target
    target_ids: Tensor  # (targets,)
    image_positions: Tensor  # (image tokens,)
    images: TowerInputs | None  # None: no rank runs the tower in this pass
    lengths: list[int]  # of each sample; empty if this rank has none in this pass, and runs a two-token filler
    samples: tuple[int | None, ...] = ()  # each one's number in its `ChatData`, for an edit that needs its record


def pack(samples: list[Sample], chat: ChatFormat, run_tower: bool, pictures: list[Image] | None = None) -> Batch:
    """`pictures` are the samples' own, if they have been decoded already."""
    filler = Sample([chat.end_of_turn_id] * 2, [False] * 2, [])
    rows = samples or [filler]
    input_ids = torch.tensor([id_ for sample in rows for id_ in sample.ids])
    # A sample's first token is never a target, so no sample predicts its neighbour.
    targets = torch.tensor([flag for sample in rows for flag in (False, *sample.is_target[1:])]).nonzero()[:, 0]
    image_positions = (input_ids == chat.image_token_id).nonzero()[:, 0]

    images = None
    paths = [path for sample in samples for path in sample.images]
    if paths or run_tower:
        images, vectors = chat.tower_inputs(pictures or [load_image(path, chat.upright) for path in paths])
        if paths and vectors != len(image_positions):
            raise UserError(
                f"{', '.join(map(str, paths))}: the processor made {vectors} image tokens where the text has "
                f"{len(image_positions)}. Check that the processor's settings belong to this model."
            )
    return Batch(
        input_ids=input_ids,
        position_ids=chat.positions([sample.ids for sample in rows], images),
        boundaries=sample_boundaries([len(sample.ids) for sample in rows]),
        target_positions=targets - 1,
        target_ids=input_ids[targets],
        image_positions=image_positions,
        images=images,
        lengths=[len(sample.ids) for sample in samples],
    )

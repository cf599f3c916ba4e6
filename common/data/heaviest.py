"""The micro-batches of a run that need the most memory, from which its peak is projected."""

import math
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from common.data.loader import Batch, Packable
from common.data.order import count_steps, order_of
from common.data.packing import plan_passes
from common.distributed.world import World
from common.errors import MediaError
from common.flags import CommonFlags

MOST_SAMPLES_PLANNED = 20_000


def heaviest_batches(
    data: Packable[Batch], cfg: CommonFlags, world: World, also_by: Sequence[int] | None = None
) -> list[Batch]:
    """The pass with the most tokens on --devices ranks; and those with the most tokens within and outside `also_by`."""
    order = order_of(data, cfg)
    most_steps = math.ceil(MOST_SAMPLES_PLANNED / cfg.global_batch_size)
    data_ranks = world.as_planned(cfg.devices).data_size
    passes: list[tuple[int, ...]] = [(int(np.argmax(data.lengths)),)]  # the longest sample may come later
    for step in range(1, min(count_steps(cfg, order), most_steps) + 1):
        samples = order.of_step(step)
        lengths = [data.lengths[sample] for sample in samples]
        for shares in plan_passes(lengths, data_ranks, cfg.pass_tokens, cfg.micro_batch_size):
            passes += [tuple(samples[index] for index in share) for share in shares]

    def heaviest_by(sizes: Sequence[int]) -> tuple[int, ...]:
        def size_then_tokens(samples: tuple[int, ...]) -> tuple[int, int]:
            return sum(sizes[sample] for sample in samples), sum(data.lengths[sample] for sample in samples)

        return max(passes, key=size_then_tokens)

    kinds = [data.lengths, also_by, np.subtract(data.lengths, also_by).tolist()] if also_by else [data.lengths]
    chosen = dict.fromkeys(map(heaviest_by, kinds))
    return [data.collate(load_readable(data, samples), list(samples)) for samples in chosen]


def load_readable(data: Any, samples: Iterable[int]) -> list[Any]:
    loaded = []
    for sample in samples:
        with suppress(MediaError):  # training would skip it too
            loaded.append(data.load(sample))
    return loaded

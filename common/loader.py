"""This rank's micro-batches, step by step, made ahead of time by worker processes."""

import os
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple, Protocol, TypeVar

import torch
from torch.utils.data import DataLoader, Dataset

from common.errors import UserError
from common.flags import CommonFlags
from common.order import SampleOrder
from common.packing import plan_passes
from common.world import World

Batch = TypeVar("Batch", covariant=True)
Tensors = TypeVar("Tensors")


class Samples(Protocol[Batch]):
    """What the loader needs of a recipe's data."""

    @property
    def lengths(self) -> Sequence[int]:
        """Tokens in each sample, known without decoding any media."""

    def collate(self, samples: list[int], on_all_ranks: list[int]) -> Batch:
        """Pack `samples`, which may be none. `on_all_ranks` are all the samples of the same pass."""


class _Pass(NamedTuple):
    step: int
    samples: list[int]
    on_all_ranks: list[int]
    ends_step: bool


def training_batches(
    data: Samples[Batch], order: SampleOrder, steps: range, cfg: CommonFlags, world: World
) -> Iterator[tuple[int, list[Batch]]]:
    """Each step with its micro-batches. Every rank gets the same number of them."""
    micro_batches = []
    for one_pass, batch in _load(data, ((step, order.of_step(step)) for step in steps), cfg, world):
        micro_batches.append(batch)
        if one_pass.ends_step:
            # Dropout then owes nothing to earlier steps or validations.
            torch.manual_seed(hash((cfg.seed, one_pass.step, world.rank)))
            yield one_pass.step, micro_batches
            micro_batches = []


def validation_batches(data: Samples[Batch], cfg: CommonFlags, world: World) -> Iterator[Batch]:
    """Every sample once, over all ranks."""
    for _, batch in _load(data, [(0, list(range(len(data.lengths))))], cfg, world):
        yield batch


def to_device(value: Tensors, device: torch.device) -> Tensors:
    """Move the tensors in a batch (a named tuple, perhaps with dicts) without waiting for the copies."""
    moved: Any = value
    if isinstance(value, torch.Tensor):
        moved = value.to(device, non_blocking=True)
    elif isinstance(value, dict):
        moved = {key: to_device(item, device) for key, item in value.items()}
    elif isinstance(value, tuple) and hasattr(value, "_fields"):
        moved = type(value)(*(to_device(item, device) for item in value))
    return moved


def usable_workers(wanted: int) -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min(wanted, cores)


def _load(
    data: Samples[Batch], steps: Iterable[tuple[int, list[int]]], cfg: CommonFlags, world: World
) -> Iterator[tuple[_Pass, Batch]]:
    def passes() -> Iterator[_Pass]:
        for step, samples in steps:
            lengths = [data.lengths[sample] for sample in samples]
            plan = plan_passes(lengths, world.size, cfg.micro_batch_tokens, cfg.micro_batch_size)
            for number, shares in enumerate(plan, 1):
                mine = [samples[index] for index in shares[world.rank]]
                everyones = [samples[index] for share in shares for index in share]
                yield _Pass(step, mine, everyones, ends_step=number == len(plan))

    workers = usable_workers(cfg.num_workers)
    loader = DataLoader(
        _Collating(data),
        sampler=passes(),
        batch_size=None,
        collate_fn=lambda item: item,
        num_workers=workers,
        multiprocessing_context="fork" if workers else None,  # workers share the records instead of copying
        pin_memory=world.device.type != "cpu",
        generator=torch.Generator(),  # keeps the loader from drawing on dropout's generator
    )
    for one_pass, batch in loader:
        if isinstance(batch, UserError):
            raise batch
        yield one_pass, batch


class _Collating(Dataset):
    def __init__(self, data: Samples[Any]) -> None:
        self.data = data

    def __getitem__(self, one_pass: _Pass) -> tuple[_Pass, Any]:
        try:
            return one_pass, self.data.collate(one_pass.samples, one_pass.on_all_ranks)
        except UserError as error:  # returned, since DataLoader would put a traceback in its message
            return one_pass, error

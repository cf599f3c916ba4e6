"""Running a function over tasks in worker processes, in order and a little ahead."""

import os
import signal
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

import torch
from torch.utils.data import DataLoader, Dataset

from common.errors import UserError
from common.stopping import STOP_SIGNALS

Task = TypeVar("Task")
Result = TypeVar("Result")


def in_workers(
    work: Callable[[Task], Result], tasks: Iterable[Task], workers: int, pin_memory: bool = False
) -> Iterator[Result]:
    """With no workers, the work is done in this process."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    loader = DataLoader(
        _Work(work),
        sampler=tasks,
        batch_size=None,
        collate_fn=lambda result: result,
        num_workers=min(workers, cores),
        multiprocessing_context="fork" if workers else None,  # workers share the records instead of copying
        pin_memory=pin_memory,
        generator=torch.Generator(),  # keeps the loader from drawing on dropout's generator
    )
    # torchrun and slurm signal workers too, and a dead worker would crash its rank before the
    # checkpoint. Workers inherit this mask, and end by themselves when their rank does.
    earlier_mask = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    try:
        results = iter(loader)
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, earlier_mask)
    for result in results:
        if isinstance(result, UserError):
            raise result
        yield result


class _Work(Dataset):
    def __init__(self, work: Callable[[Any], Any]) -> None:
        self.work = work

    def __getitem__(self, task: Any) -> Any:
        try:
            return self.work(task)
        except UserError as error:  # returned, since DataLoader would put a traceback in its message
            return error

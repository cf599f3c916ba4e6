"""The process group and this process's device. Plain `python` is a world of one."""

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from common.errors import UserError

T = TypeVar("T")

# Host-side waits cover one rank's slow work: a download, a data scan, an export.
HOST_TIMEOUT = timedelta(hours=12)


@dataclass(frozen=True)
class World:
    """Every method but `print` is a collective: all ranks must call it, in the same order."""

    rank: int
    size: int
    device: torch.device
    host_group: dist.ProcessGroup  # gloo, so that exchanging Python values never stalls the device

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    def print(self, message: str) -> None:
        if self.is_main:
            print(message, flush=True)

    def barrier(self) -> None:
        dist.barrier(self.host_group)

    def sum(self, value: float | torch.Tensor) -> Any:
        """A number's total over the ranks, as a number; a tensor's, as a tensor on its device."""
        if isinstance(value, torch.Tensor):
            total = value.detach().clone()
            dist.all_reduce(total, group=self.host_group if total.is_cpu else None)
            return total
        return self.sum(torch.tensor(value, dtype=torch.float64)).item()

    def gather(self, value: T) -> list[T]:
        """Every rank's value, on every rank."""
        values: list[Any] = [None] * self.size
        dist.all_gather_object(values, value, group=self.host_group)
        return values

    def on_main(self, work: Callable[[], T]) -> T:
        """Run `work` on rank 0 while the others wait, and give all of them its result."""
        return self.gather(work() if self.is_main else None)[0]  # type: ignore[return-value]


def pick_device() -> torch.device:
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    if accelerator is None or accelerator.type == "mps":  # FSDP has no collectives on Apple GPUs
        return torch.device("cpu")
    index, count = int(os.environ.get("LOCAL_RANK", 0)), torch.accelerator.device_count()
    if index >= count:
        raise UserError(f"this node has {count} devices, but more processes. Lower --nproc-per-node.")
    torch.accelerator.set_device_index(index)
    return torch.device(accelerator.type, index)


@contextmanager
def join_world() -> Iterator[World]:
    """Join torchrun's process group. A UserError is printed once, however many ranks raise it."""
    store: dist.Store
    if "RANK" in os.environ:
        store, rank, size = next(dist.rendezvous("env://"))
        # torchrun keeps its store across restarts, with the keys of earlier attempts in it.
        store = dist.PrefixStore(f"attempt-{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}", store)
    else:
        store, rank, size = dist.HashStore(), 0, 1
    try:
        device = pick_device()
        backend = dist.get_default_backend_for_device(device)
        dist.init_process_group(backend, store=store, rank=rank, world_size=size)
        host_group: Any = dist.new_group(backend="gloo", timeout=HOST_TIMEOUT)
        yield World(rank, size, device, host_group)
    except Exception as error:
        is_first = _claim_report(store)
        if is_first and not isinstance(error, UserError):
            sys.excepthook(type(error), error, error.__traceback__)
        elif is_first:
            print(f"error: {error}", file=sys.stderr, flush=True)
        _await_report(store, is_first)
        sys.exit(1)
    dist.barrier(host_group)
    dist.destroy_process_group()


def _claim_report(store: dist.Store) -> bool:
    """Only the first error is the cause. Later ones repeat it, or say that a peer has gone."""
    try:
        return store.add("errors", 1) == 1
    except dist.DistError:
        return True


def _await_report(store: dist.Store, is_reporter: bool) -> None:
    """torchrun ends all ranks once one exits, so none may exit before the message is out."""
    with suppress(dist.DistError):
        if is_reporter:
            store.set("reported", "")
        store.wait(["reported"], timedelta(seconds=10))

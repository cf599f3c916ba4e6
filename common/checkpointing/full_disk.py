"""Waiting for room on a full disk, since the steps that have no checkpoint exist only in this job's memory."""

import os
import shutil
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch.distributed.checkpoint as dcp
from tqdm import tqdm

from common.distributed.stopping import StopRequests
from common.distributed.world import World
from common.errors import DISK_ERRORS

FIRST_PAUSE, LONGEST_PAUSE = 0.5, 30.0  # seconds between two attempts


class Writer(dcp.FileSystemWriter):
    """torch.save hides a failed write behind a RuntimeError, which reaches the other ranks without its cause."""

    def write_data(self, *arguments: Any, **options: Any) -> Any:
        try:
            return super().write_data(*arguments, **options)
        except RuntimeError as error:
            cause: BaseException | None = error
            while cause is not None and not isinstance(cause, OSError):
                cause = cause.__context__
            raise cause or error from None


def keep_trying(
    write: Callable[[], Any], what: str, size: int, folder: Path, ranks: World, may_wait: bool = True
) -> str | None:
    """Calls `write` until it meets no full disk on any rank. Every rank must call this.

    If the job is asked to stop, there is one more attempt. Should that fail too, this returns what to tell the user.
    """
    pause = FIRST_PAUSE
    while True:
        is_last = not may_wait or any(ranks.gather(_is_asked_to_stop()))
        if not (number := max(ranks.gather(_disk_error_of(write)))):
            return None
        free, needed = (tqdm.format_sizeof(amount, "B") for amount in (shutil.disk_usage(folder).free, size))
        problem = (
            f"cannot write {what} in {folder}: {os.strerror(number)}. "
            f"That needs {needed} of the disk and of your quota, and the disk has {free} free."
        )
        if is_last:
            return problem
        if pause == FIRST_PAUSE:
            plan = "Make room: the job keeps the weights, and tries again until a signal or its time limit."
            ranks.print(f"warning: {problem} {plan}")
        _wait(pause, size, folder, ranks)
        pause = min(2 * pause, LONGEST_PAUSE)


def _disk_error_of(write: Callable[[], Any]) -> int:
    try:
        write()
    except OSError as error:
        if error.errno not in DISK_ERRORS:
            raise
        return error.errno
    return 0


def _wait(seconds: float, size: int, folder: Path, ranks: World) -> None:
    """Until there may be room as well, since an attempt that cannot succeed would fill the disk for other jobs."""
    deadline = time.monotonic() + seconds
    while True:
        is_worth_trying = ranks.is_main and time.monotonic() > deadline and shutil.disk_usage(folder).free >= size
        if any(ranks.gather(is_worth_trying or _is_asked_to_stop())):
            return
        time.sleep(FIRST_PAUSE)


def _is_asked_to_stop() -> bool:
    return StopRequests.newest is not None and StopRequests.newest.own_reason() is not None

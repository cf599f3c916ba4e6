"""A run's logs and samples while the disk is full: they wait in memory, so that training goes on."""

import threading
from collections import deque
from collections.abc import Callable
from functools import partial
from typing import Any

from common.errors import DISK_ERRORS

_waiting: deque[Callable[[], Any]] = deque()
_lock = threading.Lock()  # the thread that saves checkpoints catches up too


def write_when_possible(write: Callable[..., Any], *arguments: Any, **options: Any) -> None:
    """Calls `write` now, or once there is room, after those that wait already. It must be safe to call again."""
    was_behind = bool(_waiting)
    _waiting.append(partial(write, *arguments, **options))
    try:
        catch_up()
    except OSError as error:
        if error.errno not in DISK_ERRORS:
            raise
        if not was_behind:
            print(f"warning: cannot write the run's logs: {error.strerror}. They wait in memory for room.", flush=True)


def catch_up() -> None:
    """Writes what waits. A write that fails for want of room stays first in line."""
    with _lock:
        while _waiting:
            write = _waiting.popleft()
            try:
                write()
            except OSError as error:
                if error.errno in DISK_ERRORS:
                    _waiting.appendleft(write)
                raise

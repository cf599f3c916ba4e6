"""Reasons to checkpoint and exit early: a signal, the clock, or --stop-after."""

import signal
import time
from types import FrameType

from common.distributed.job import launcher_has_gone, stop_file_exists
from common.distributed.world import World
from common.flags import RunFlags, parse_duration

STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1)
STARTED = time.monotonic()


class Interruption(str):
    """A reason to stop that the user did not plan, after which a scheduler should requeue the job."""


class StopRequests:
    """From its making on, a signal only leaves a note. A second Ctrl-C ends the process at once."""

    newest: "StopRequests | None" = None  # the one that signals reach

    def __init__(self, cfg: RunFlags, total_steps: int, world: World) -> None:
        self.world = world
        self.deadline = STARTED + parse_duration(cfg.time_limit) if cfg.time_limit else float("inf")
        self.last_step = cfg.stop_after if cfg.stop_after and cfg.stop_after < total_steps else None
        self.signal: signal.Signals | None = None
        StopRequests.newest = self
        for number in STOP_SIGNALS:
            signal.signal(number, self._note)

    def reason(self, step: int) -> str | None:
        """The same on every rank, whichever one was asked. Every rank must call this."""
        if step == self.last_step:
            return "--stop-after"
        mine = self.own_reason()
        if not self.world.every_rank.sum(mine is not None):
            return None
        return Interruption(next(reason for reason in self.world.every_rank.gather(mine) if reason))

    def own_reason(self) -> str | None:
        """This rank's alone, so any thread may ask at any time."""
        if self.signal:
            return self.signal.name
        if time.monotonic() >= self.deadline:
            return "--time-limit"
        if launcher_has_gone():
            return "the launcher's exit"
        return "the scheduler's warning" if self.world.is_main and stop_file_exists() else None

    def _note(self, number: int, frame: FrameType | None) -> None:
        if number == self.signal == signal.SIGINT:  # not so for TERM, which slurm and torchrun both deliver
            raise KeyboardInterrupt
        self.signal = signal.Signals(number)

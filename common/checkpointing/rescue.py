"""A checkpoint for the step whose validation fails, even if only one rank fails and the others are stuck."""

import copy
import os
import threading
import time
from dataclasses import replace

import torch
from torch import Tensor

from common.checkpointing.checkpoint_folder import STATE, merit
from common.checkpointing.checkpoints import Checkpoints, finite_scores
from common.checkpointing.run import why_unsound
from common.distributed.job import meet, on_failure
from common.distributed.sharding import local_rows
from common.files import write_json_with_checksum

SECONDS_TO_ARRIVE = 15
UNVALIDATED = "validation_pending"  # in state.json


class ValidationRescue:
    """When a job fails, every rank runs `_save`: in its main thread if it raised the error, and in another if not."""

    def __init__(self, checkpoints: Checkpoints) -> None:
        self.checkpoints, self.run = checkpoints, checkpoints.run
        self._step: int | None = None
        self._scores: dict[str, float] = {}
        self._weight_sums = torch.zeros(0)
        start = self.run.start
        is_pending = start is not None and checkpoints.is_own(start) and start.state.get(UNVALIDATED)
        self.unvalidated_step = start.step if start and is_pending else None
        on_failure.append(self._save)

    def stand_by(self, step: int, scores: dict[str, float]) -> None:
        """`scores` stays empty until the validation has ended."""
        if not (self.run.cfg.dry_run or self.run.bad_steps.in_a_row):  # bad weights must not displace good ones
            self._weight_sums, self._scores = self._sum_each_weight(), scores
            self._step, self.checkpoints.is_validating = step, True

    def stand_down(self) -> None:
        self._step, self.checkpoints.is_validating = None, False

    def add_scores(self, scores: dict[str, float]) -> None:
        """To the rescued checkpoint, once a later job has validated it. Every rank must call this."""
        start, checkpoints = self.run.start, self.checkpoints
        assert start is not None
        reason = why_unsound(start.step, 0, scores)
        state = start.state | {"scores": finite_scores(scores), "unsound": reason, UNVALIDATED: False}
        self.run.world.on_main(lambda: write_json_with_checksum(start.path / STATE, state))
        if reason and start.step == self.run.total_steps:
            self.run.fail_as_diverged(reason)
        checkpoints.best_merit = max(checkpoints.best_merit, merit(scores, self.run.cfg.keep_best))
        self.unvalidated_step = None

    def _sum_each_weight(self) -> Tensor:
        return torch.stack([local_rows(weight)[0].sum() for weight in self.checkpoints.trained.values()]).cpu()

    def _save(self, is_interrupt: bool) -> None:
        step = self._step
        if step is None or is_interrupt:  # a second Ctrl-C asks for an exit at once
            return
        world = self.run.world
        threading.Timer(world.device_timeout.total_seconds(), os._exit, [1]).start()  # the job must end regardless
        if world.device.type != "cpu":  # the usual stream may be waiting in a collective that never ends
            torch.accelerator.set_device_index(world.device)
            torch.accelerator.set_stream(torch.Stream(world.device))
        self.checkpoints.wait()
        # An edited validation may have swapped other weights in, such as an EMA's.
        if self.checkpoints.saved_step == step or not torch.equal(self._sum_each_weight(), self._weight_sums):
            return
        if not _all_ranks_arrive():
            return
        # A stuck main thread is waiting on the usual groups, so all of this goes over the checkpoints' own.
        saver = copy.copy(self.checkpoints)
        saver.world, saver.in_background = replace(world, host_group=self.checkpoints.group), False
        saver.write(step, self._scores, {UNVALIDATED: not self._scores})
        saver.wait()
        world.print(f"Step {step} has a checkpoint. Once the cause is mended, the same command resumes from there.")


def _all_ranks_arrive() -> bool:
    store, _, size = meet()
    deadline = time.monotonic() + SECONDS_TO_ARRIVE
    store.add("rescuing", 1)
    while store.add("rescuing", 0) < size:
        if time.monotonic() > deadline:
            return False
        time.sleep(0.05)
    return True

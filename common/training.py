"""What a script calls around its loop, in this order:

with start_job(Config, __doc__) as (cfg, world):           # the flags, and the process group
    report_check(...)                                      # under --check, instead of all that follows
    run = start_run(...)                                   # the run folder, and the step to go on from
    load_sharded(...)                                      # the weights
    with training_loop(run, model, optimizer) as loop:     # restores the last checkpoint
        for step, micro_batches in loop.timed(batches):
            ...                                            # see `Loop`
    export_model(...)
    run.finish()

Every rank must make each of these calls, or the others wait for it forever.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from common.checkpointing.checkpoints import Checkpoints
from common.checkpointing.export import TrainedWeights, export_on_main
from common.checkpointing.free_space import check_disk
from common.checkpointing.rescue import ValidationRescue
from common.checkpointing.run import Run, checked_save_folder, open_run
from common.command_line import parse_flags
from common.data.loader import Samples
from common.distributed.job import errors_end_the_job
from common.distributed.sharding import distribute
from common.distributed.stopping import StopRequests
from common.distributed.tuning import tune_blocks, tuned_modules
from common.distributed.world import World, join_world
from common.flags import CommonFlags
from common.pretrained.lora import initialise_lora
from common.pretrained.model_folder import Weights
from common.pretrained.weights import Layout, load_weights
from common.reporting import memory
from common.reporting.dry_run import report_rehearsal
from common.reporting.metrics import Metrics
from common.reporting.profiling import profiled
from common.reporting.speed import StepTimer
from common.reporting.summaries import ShownSamples, describe_plan, describe_training

Flags = TypeVar("Flags", bound=CommonFlags)
Step = TypeVar("Step")


@contextmanager
def start_job(
    config_class: type[Flags], description: str | None, demo_defaults: Mapping[str, Any] | None = None
) -> Iterator[tuple[Flags, World]]:
    """Read the command line and join the other ranks. An error on any rank then ends all of them, with one message."""
    with errors_end_the_job():
        flags = parse_flags(config_class, description, demo_defaults)
        with join_world(flags.collective_timeout) as world, checked_save_folder(flags, world) as flags:
            yield flags, world


def report_parts(world: World, model: Any, rates: Mapping[str, float]) -> None:
    """Print each part's size, and its peak rate or that it is frozen. `model.part_of` gives a parameter's part."""
    world.print(describe_training(model, model.part_of, rates))


def report_check(
    cfg: CommonFlags,
    world: World,
    model: nn.Module,
    data: ShownSamples,
    heaviest_batches: Sequence[Any],
    loss_of: Callable[[Any], Tensor],
    reference: nn.Module | None = None,
    cache_bytes: int = 0,
) -> None:
    """For --check: print one sample, the run's length and each GPU's projected peak memory.

    `reference` is a frozen model held beside this one, and `cache_bytes` is what decoding needs besides the weights.
    """
    world.print(describe_plan(cfg, model, data, world))
    memory.report_peak(cfg, world, model, heaviest_batches, loss_of, reference, cache_bytes)


def start_run(
    cfg: CommonFlags, world: World, model: nn.Module, weights: Weights, data: Samples, fingerprints: Mapping[str, str]
) -> Run | None:
    """Open the run folder. None if no work is left in it. A resume is refused if a fingerprint has changed."""
    run = open_run(cfg, world, data, fingerprints)
    if run is not None:
        check_disk(run, model, weights)
    return run


def load_sharded(model: Any, weights: Weights, layout: Layout, cfg: CommonFlags, world: World) -> None:
    """Compile and shard a model that has no weights yet, then let each rank read only its own slices."""
    tune_blocks(tuned_modules(model), cfg, world.device)
    distribute(model, model.blocks, cfg, world)
    load_weights(model, weights, layout)
    initialise_lora(model, cfg.seed)


def export_model(run: Run, model: nn.Module, write: Callable[[TrainedWeights], None]) -> None:
    """Rank 0 calls `write` with each trained parameter in turn, gathered whole."""
    export_on_main(model, run.world, write)
    run.world.print(f"The trained model is in {run.folder}")


class Loop:
    """The bookkeeping of a training loop. Each step calls `is_sound`, `log`, `should_validate` and `should_save`.

    Their answers come from global numbers, so every rank takes the same branch.
    """

    def __init__(self, run: Run, checkpoints: Checkpoints) -> None:
        self.run, self.checkpoints = run, checkpoints
        self.metrics = Metrics(run.folder, run.cfg, run.steps, run.world, run.record["id"])
        self.timer = StepTimer(run.world)
        self.stop_requests = StopRequests(run.cfg, run.total_steps, run.world)
        self.rescue = ValidationRescue(checkpoints)
        self.stop_reason: str | None = None
        self.last_step = run.steps.start - 1
        self._why_skipped: dict[str, Any] = {}  # of the step under way
        self._scores: dict[str, float] = {}  # likewise

    @property
    def unvalidated_step(self) -> int | None:
        """The step that this job resumes from, if the job before it failed while validating that step."""
        return self.rescue.unvalidated_step

    @property
    def has_finished(self) -> bool:
        """Whether there is a model to export: the run was neither stopped early nor a --dry-run."""
        return not (self.stop_reason or self.run.cfg.dry_run)

    def timed(self, steps: Iterable[Step]) -> Iterator[Step]:
        """Yields what `steps` does, until the run is asked to stop. A step's time starts with fetching its data."""
        for step in profiled(self.timer.watch(steps), self.run):
            self._why_skipped, self._scores = {}, {}
            yield step
            self.rescue.stand_down()
            if self.stop_reason:
                return

    def is_sound(self, step: int, loss: float, grad_norm: float, targets: float) -> bool:
        """Whether the optimizer may take this step: it has targets, and its loss and gradients are finite."""
        self._why_skipped = self.run.bad_steps.inspect(step, loss, grad_norm, targets)
        return not self._why_skipped

    def log(self, step: int, row: Mapping[str, Any], tokens: int, flops: float) -> None:
        """Write the step's metrics with its speed. `tokens` and `flops` are this rank's own, and are summed here."""
        self.last_step = step
        measured = self.timer.measure(tokens, flops) | self.checkpoints.take_metrics()
        measured["bad_samples"] = len(self.run.data.bad.problems)
        self.metrics.log(step, {**row, **measured, **self._why_skipped})
        self.run.bad_steps.stop_if_too_many(step)

    def should_validate(self, step: int) -> bool:
        """By --eval-every, and after the last step. If the validation then fails, the step is still checkpointed."""
        if not self.run.should_validate(step):
            return False
        self.rescue.stand_by(step, self._scores)
        return True

    def log_validation(self, step: int, scores: dict[str, float]) -> None:
        """--keep-best ranks checkpoints by one of these scores."""
        self.metrics.log(step, scores)
        if step == self.unvalidated_step:
            self.rescue.add_scores(scores)
        else:
            self._scores.update(scores)

    def stop(self, reason: str) -> None:
        """End the job after this step, with a checkpoint. Call it on every rank, before `should_save`."""
        self.stop_reason = reason

    def should_save(self, step: int) -> bool:
        """By the checkpoint flags, after the last step, and when a signal or a time limit stops the job."""
        requested = self.stop_requests.reason(step)
        self.stop_reason = self.stop_reason or requested
        return bool(self.stop_reason) or self.checkpoints.is_due(step, self._scores)

    def save(self, step: int) -> None:
        self.checkpoints.save(step, self._scores)


@contextmanager
def training_loop(run: Run, model: nn.Module, optimizer: torch.optim.Optimizer, **more_state: Any) -> Iterator[Loop]:
    """Entering restores the run's last checkpoint, if it has one. Leaving waits for the last save.

    `more_state` is whatever else must survive a resume, by name: a second optimizer, a dict of tensors such as
    an EMA, or any object with `state_dict` and `load_state_dict`.
    """
    with Checkpoints(run, model, optimizer, **more_state) as checkpoints:
        loop = Loop(run, checkpoints)
        yield loop
        loop.rescue.stand_down()
    loop.metrics.close()
    if loop.stop_reason:
        run.pause(loop.last_step, loop.stop_reason)
    elif run.cfg.dry_run:
        report_rehearsal(run, checkpoints)

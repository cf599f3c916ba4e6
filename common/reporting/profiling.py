"""--profile: a trace of a few steps, for chrome://tracing or Perfetto."""

from collections.abc import Iterable, Iterator
from functools import partial
from typing import TypeVar

from torch.profiler import profile, schedule

from common.backlog import write_when_possible
from common.checkpointing.run import Run

T = TypeVar("T")

WARM_UP_STEPS, TRACED_STEPS = 2, 3


def profiled(steps: Iterable[T], run: Run) -> Iterator[T]:
    """Rank 0's steps after warm-up; in a shorter job, its last."""
    if not (run.cfg.profile and run.world.is_main and run.steps):
        yield from steps
        return

    def write(profiler: profile) -> None:
        profiler.export_chrome_trace(str(run.folder / "profile.json"))
        print(f"The trace is in {run.folder / 'profile.json'}", flush=True)

    available = min(run.total_steps, run.cfg.stop_after or run.total_steps) - run.steps.start + 1
    plan = schedule(wait=0, warmup=min(WARM_UP_STEPS, available - 1), active=TRACED_STEPS, repeat=1)
    when_ready = partial(write_when_possible, write)
    with profile(schedule=plan, on_trace_ready=when_ready, record_shapes=True, acc_events=True) as profiler:
        for step in steps:
            yield step
            profiler.step()

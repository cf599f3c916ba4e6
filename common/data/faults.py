"""Trouble that a long run survives, up to a budget: unreadable media and non-finite steps."""

import math
from collections.abc import Callable, Mapping
from typing import Any

from common.distributed.world import World
from common.errors import BadData, UserError, group_problems, list_problems
from common.flags import ReadingFlags, RunFlags


class TooManyBadSamples(BadData):
    """Raised on every rank at once, between steps."""


class BadSamples:
    """A file's samples whose media cannot be read. They keep their place in the order, and are left out."""

    def __init__(self, samples: int, cfg: ReadingFlags) -> None:
        by_default = 0 if cfg.check else math.ceil(samples / 100)
        self.budget = by_default if cfg.max_bad_samples is None else cfg.max_bad_samples
        self.problems: dict[int, str] = {}

    def add(self, problems: Mapping[int, str], world: World) -> None:
        """Every rank passes the same problems, so all stop together. A sample counts once."""
        new = [text for sample, text in sorted(problems.items()) if sample not in self.problems]
        self.problems |= problems
        count = len(self.problems)
        if count > self.budget:
            heading = (
                f"{count} samples have unreadable media, and {self.budget} may be skipped. Repair the files, "
                "check --data-dir, or raise --max-bad-samples. A run that has begun then resumes."
            )
            raise TooManyBadSamples(group_problems(heading, [text for _, text in sorted(self.problems.items())]))
        if new:
            world.print(group_problems(f"Skipping unreadable samples ({count} so far, of {self.budget} allowed):", new))


class BadSteps:
    """Decides from global numbers whether a step may change the weights, so all ranks decide alike."""

    def __init__(self, cfg: RunFlags, samples_of_step: Callable[[int], list[str]], world: World) -> None:
        self.budget, self.samples_of_step, self.world = cfg.max_bad_steps, samples_of_step, world
        self.in_a_row = self.last_step = 0

    def inspect(self, step: int, loss: float, grad_norm: float, targets: float) -> dict[str, Any]:
        """Nothing for a sound step; for one to skip, what its row of metrics should say."""
        self.last_step = step
        if not targets:
            return {"loss": math.nan, "skipped": "no readable sample"}
        if math.isfinite(loss) and math.isfinite(grad_norm):
            self.in_a_row = 0
            return {}
        self.in_a_row += 1
        samples = self.samples_of_step(step)
        self.world.print(list_problems(f"Step {step} is not finite, and is skipped. Its samples:", samples))
        return {"skipped": "not finite", "samples": samples}

    def stop_if_too_many(self, step: int) -> None:
        if self.in_a_row >= self.budget:
            raise UserError(
                f"the {self.in_a_row} steps up to step {step} were not finite; metrics.jsonl lists their samples. "
                "The checkpoints are as they were. Branch from one with --resume-from and a lower --lr, "
                "or raise --max-bad-steps."
            )

"""Where a step's numbers go: metrics.jsonl, the console, trackers and curves.png."""

import dataclasses
import importlib.util
import json
import math
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from common.errors import UserError
from common.files import write_text
from common.flags import CommonFlags
from common.world import World

CONSOLE_FORMATS = {
    "reward": ".3f",
    "completion_length": ".1f",
    "kl": ".4f",
    "loss": ".4f",
    "text_loss": ".4f",
    "image_loss": ".4f",
    "generation_loss": ".4f",
    "retrieval_loss": ".4f",
    "grad_norm": ".3g",
    "lr": ".2e",
    "tokens_per_s": ",.0f",
    "mfu": ".1%",
}
CURVES = ("grad_norm", "lr", "tokens_per_s")


def check_trackers(cfg: CommonFlags) -> None:
    for tracker in cfg.report_to:
        if tracker != "none" and importlib.util.find_spec(tracker) is None:
            raise UserError(f"--report-to {tracker} needs that package: pip install {tracker}")


def read_metrics(folder: Path) -> list[dict[str, Any]]:
    """The whole rows. A job that was killed may have left part of one."""
    path, rows = folder / "metrics.jsonl", []
    for line in path.read_text(errors="replace").splitlines() if path.exists() else []:
        with suppress(ValueError):
            rows.append(json.loads(line))
    return rows


class Metrics:
    """Rank 0 writes; on the other ranks every method does nothing."""

    def __init__(self, folder: Path, cfg: CommonFlags, steps: range, world: World, run_id: str | None = None) -> None:
        """`steps` are those still to do. Their rows, left by a job that was killed, are dropped."""
        self.folder, self.total_steps, self.is_main = folder, steps.stop - 1, world.is_main
        self.log_every = cfg.log_every
        self.tensorboard: Any = None
        self.wandb: Any = None
        if not self.is_main:
            return
        kept = [row for row in read_metrics(folder) if row["step"] < steps.start]
        write_text(folder / "metrics.jsonl", "".join(json.dumps(row) + "\n" for row in kept))
        if "tensorboard" in cfg.report_to:
            from torch.utils.tensorboard import SummaryWriter

            self.tensorboard = SummaryWriter(folder / "tensorboard", purge_step=steps.start)
        if "wandb" in cfg.report_to:
            import wandb

            name, flags = folder.resolve().name, dataclasses.asdict(cfg)
            self.wandb = wandb.init(dir=folder, name=name, id=run_id, resume="allow", config=flags)

    def log(self, step: int, values: Mapping[str, Any]) -> None:
        if not self.is_main:
            return
        numbers = {key: value for key, value in values.items() if isinstance(value, int | float)}
        not_json = {key: None for key, value in numbers.items() if not math.isfinite(value)}
        with (self.folder / "metrics.jsonl").open("a") as file:
            file.write(json.dumps({"step": step, **values, **not_json}) + "\n")
        formats = CONSOLE_FORMATS | {key: ".4f" for key in numbers if key.startswith("val_") and "/" not in key}
        shown = [f"{key} {numbers[key]:{spec}}" for key, spec in formats.items() if key in numbers]
        if step % self.log_every == 0 or step == self.total_steps or "loss" not in values:
            print(f"step {step}/{self.total_steps}", *shown, sep="  ", flush=True)
        if self.tensorboard:
            for key, value in numbers.items():
                self.tensorboard.add_scalar(key, value, step)
        if self.wandb:
            self.wandb.log(numbers, step=step)

    def close(self) -> None:
        if self.tensorboard:
            self.tensorboard.close()
        if self.wandb:
            self.wandb.finish()
        if self.is_main:
            plot_curves(self.folder)


def plot_curves(folder: Path) -> None:
    from matplotlib.figure import Figure

    rows = read_metrics(folder)
    figure = Figure(figsize=(10, 6), layout="constrained")
    first = "reward" if any("reward" in row for row in rows) else "loss"  # a policy's loss says little
    for axes, name in zip(figure.subplots(2, 2).flat, (first, *CURVES), strict=True):
        for key, style in ((name, "-"), (f"val_{name}", "o--")):
            if points := [(row["step"], row[key]) for row in rows if row.get(key) is not None]:
                axes.plot(*zip(*points, strict=True), style, label=key)
        axes.set(title=name, xlabel="step")
        if len(axes.lines) > 1:
            axes.legend()
    figure.savefig(folder / "curves.png", dpi=100)

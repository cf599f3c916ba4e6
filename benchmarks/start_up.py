"""Time and memory up to the first step on a large data file, at the first start and at a restart.

python -m benchmarks.start_up ming --records 1000000
"""

import json
import sys
import tempfile
from dataclasses import dataclass
from itertools import cycle, islice
from pathlib import Path
from typing import Literal

import torch
import tyro

from benchmarks.harness import time_and_memory
from benchmarks.run import RECIPES
from common.command_line import parse_flags
from common.data.records import read_records


@dataclass
class Config:
    recipe: tyro.conf.Positional[Literal["ming", "anole", "onegen", "video_reward", "grpo_audio"]]
    """Its `tiny` workload's records are repeated, and so name the same few media files."""
    records: int = 100_000
    """How many the data file gets."""
    processes: int = 1
    """Ranks, which share the scan."""


def main(cfg: Config, folder: Path) -> None:
    programs, data = RECIPES[cfg.recipe].prepare("tiny", folder, torch.device("cpu")), folder / "data.jsonl"
    lines = [json.dumps(record.value) + "\n" for record in read_records(data)]
    with data.open("w") as file:
        file.writelines(islice(cycle(lines), cfg.records))
    if (documents := folder / "db.jsonl").exists():  # OneGen's grow alike
        known = [record.value for record in read_records(documents)]
        with documents.open("a") as file:
            more = zip(range(len(known), cfg.records), cycle(known))
            file.writelines(json.dumps(one | {"uid": f"copy{number}"}) + "\n" for number, one in more)
    torchrun = ["-m", "torch.distributed.run", "--standalone", "--nproc-per-node", cfg.processes] * (cfg.processes > 1)
    command = [sys.executable, *torchrun, programs.script, "--load", folder / "model", "--data-path", data]
    command += ["--save", folder / "run", "--cache-dir", folder, "--train-iters", 3, *programs.flags]
    first, restart = (time_and_memory([*command, "--stop-after", step]) for step in (1, 2))
    size = f"{cfg.records:,} records, {data.stat().st_size / 1e6:,.0f} MB"
    print(f"\n{cfg.recipe}: {size}. First start: {first}. Restart: {restart}. Memory is the largest process's.")


if __name__ == "__main__":
    flags = parse_flags(Config, __doc__)
    with tempfile.TemporaryDirectory() as scratch:
        main(flags, Path(scratch))

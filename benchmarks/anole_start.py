"""Time and memory that `train_anole.py --check` takes on a large token file, cold and with the scan cached.

python -m benchmarks.anole_start --rows 1000000    # writes 6 GB
"""

import json
import random
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

from benchmarks.anole import TINY
from benchmarks.harness import time_and_memory
from common.command_line import parse_flags
from recipes.anole.layouts import open_source
from recipes.anole.random_model import write_random_model


@dataclass
class Config:
    rows: int = 1_000_000
    """Each has a caption of 30 tokens and a picture of 1,024 codes."""


def write_rows(folder: Path, rows: int) -> None:
    write_random_model(folder / "model", [], TINY | {"vocab_size": 16384}, {"num_embeddings": 8192}, {})
    v, generator = open_source(folder / "model").vocabulary, random.Random(0)
    records = (
        {
            "text_tokens": generator.choices(v.text_ids, k=30),
            "image_tokens": v.image_ids(generator.choices(range(8192), k=1024)),
        }
        for _ in range(100)
    )
    lines = [json.dumps(record) + "\n" for record in records]
    with (folder / "data.jsonl").open("w") as file:
        file.writelines(lines[row % 100] for row in range(rows))


def time_check(folder: Path) -> str:
    command = [sys.executable, "train_anole.py", "--check", "--load", folder / "model", "--cache-dir", folder]
    return f"{time_and_memory([*command, '--data-path', folder / 'data.jsonl'])} in the largest process"


if __name__ == "__main__":
    cfg = parse_flags(Config, __doc__)
    with tempfile.TemporaryDirectory() as name:
        write_rows(Path(name), cfg.rows)
        size, first, cached = Path(name, "data.jsonl").stat().st_size, time_check(Path(name)), time_check(Path(name))
    print(f"\n{cfg.rows:,} rows, {size / 1e9:.2f} GB. First start: {first}. Later: {cached}.")

"""Turn captions and pictures into a token file for train_anole.py, with the VQGAN alone.

    python -m recipes.anole.tokenize --load leloy/Anole-7b-v0.1-hf --data-path raw.jsonl --output tokens.jsonl
    torchrun --nproc-per-node 8 -m recipes.anole.tokenize ...

If it is interrupted, run the same command again, on any number of devices.
"""

import json
import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from common.command_line import parse_flags
from common.data.limits import as_text
from common.data.records import IndexedRecords
from common.data.workers import in_workers
from common.distributed.job import errors_end_the_job
from common.distributed.progress import say
from common.distributed.world import World, join_world
from common.errors import MediaError, UserError, bad_records, list_problems
from common.files import as_json_lines
from recipes.anole.layouts import find_source
from recipes.anole.segments import Segment, parse_segments, segment_ids
from recipes.anole.source import VQGAN
from recipes.anole.vocabulary import Vocabulary
from recipes.anole.vqgan import load_vqgan, read_pixels
from recipes.shared.media_paths import media_folders
from recipes.shared.resumable_work import Pieces, require_new

RECORDS_PER_PIECE = 256  # what an interruption can cost each rank


@dataclass
class Config:
    load: str
    """A model in any layout. Only its tokenizer and its VQGAN's encoder are read."""
    data_path: Path
    """Records with `text` and `image`, or documents with `prompt` and `response`."""
    output: Path
    """The token file to make."""
    data_dir: Path | None = None
    """The folder that picture paths start from. Default: the records' folder."""
    batch_size: int = 16
    """Pictures in one pass of the encoder."""
    num_workers: int = 8
    """Processes per rank that decode pictures, at most one per core."""


def parts_of(record: Any, folders: list[Path]) -> dict[str, list[Segment]]:
    """The segments behind each list of tokens that the record is to gain."""
    if isinstance(record, dict) and "response" in record:
        return {
            f"{key}_tokens": parse_segments(record.get(key, ""), f"`{key}`", folders) for key in ("prompt", "response")
        }
    if not isinstance(record, dict) or "text" not in record or not isinstance(record.get("image"), str):
        keys = f" Its keys are {list(record)}." if isinstance(record, dict) else ""
        raise UserError(f"it needs `text` and an `image` path, or a `response`.{keys}")
    picture = parse_segments([{"type": "image", "content": record["image"]}], "`image`", folders)
    return {"text_tokens": [as_text(record["text"], "`text`")], "image_tokens": picture}


def check_records(records: IndexedRecords, vocabulary: Vocabulary, folders: list[Path], world: World) -> None:
    mine = []
    for record in range(world.rank, len(records), world.size):
        try:
            parts = parts_of(records.value(record), folders)
            vocabulary.encode("".join(one for part in parts.values() for one in part if isinstance(one, str)))
        except UserError as error:
            mine.append((record, str(error)))
    if problems := dict(problem for share in world.gather(mine) for problem in share):
        raise bad_records(problems, records.place, len(records))


def main(cfg: Config, world: World) -> None:
    if cfg.batch_size < 1 or cfg.num_workers < 0:
        raise UserError("--batch-size must be at least 1, and --num-workers at least 0.")
    require_new(cfg.output)
    source, records = find_source(cfg.load, world=world), IndexedRecords(cfg.data_path, world)
    folders = media_folders(cfg.data_path, cfg.data_dir)
    check_records(records, source.vocabulary, folders, world)
    vqgan = load_vqgan(source, world.device, with_decoder=False)

    key = [records.fingerprint, source.fingerprint(f"{VQGAN}encoder."), [one.resolve() for one in folders]]
    pieces = Pieces(cfg.output, key, len(records), RECORDS_PER_PIECE, world)
    batches = [
        piece[start : start + cfg.batch_size] for piece in pieces.mine for start in range(0, len(piece), cfg.batch_size)
    ]

    def load(batch: range) -> tuple[dict[int, str | None], Tensor]:
        """Why each record cannot be read, if so, and all the others' pictures."""
        faults: dict[int, str | None] = dict.fromkeys(batch)
        pictures = []
        for record in batch:
            segments = [one for part in parts_of(records.value(record), folders).values() for one in part]
            try:
                pictures += [read_pixels(one, vqgan.side) for one in segments if isinstance(one, Path)]
            except MediaError as error:
                faults[record] = f"{records.place(record)}: {error}"
        return faults, torch.stack(pictures) if pictures else torch.empty(0)

    loaded = in_workers(load, batches, cfg.num_workers, pin_memory=world.device.type != "cpu")
    for piece in pieces.with_progress("Tokenizing"):
        lines, unreadable = [], []
        for faults, pixels in islice(loaded, math.ceil(len(piece) / cfg.batch_size)):
            codes = (one for some in pixels.split(cfg.batch_size) if len(some) for one in vqgan.encode(some))
            for record, fault in faults.items():
                if fault:
                    say(f"Skipping {fault}")
                    unreadable.append(fault)
                    continue
                value: Any = records.value(record)
                parts = parts_of(value, folders)
                tokens = {name: segment_ids(part, codes, source.vocabulary) for name, part in parts.items()}
                lines.append(as_json_lines([value | tokens]).decode())
        pieces.save(piece, json.dumps({"lines": lines, "unreadable": unreadable}).encode())

    def join(contents: Iterator[bytes], joined: Path) -> None:
        unreadable = []
        with joined.open("w") as file:
            for content in map(json.loads, contents):
                file.writelines(content["lines"])
                unreadable += content["unreadable"]
        if len(unreadable) == len(records):
            pieces.discard()
            raise UserError(list_problems("no record's pictures could be read. Check --data-dir.", unreadable))
        if unreadable:
            print(list_problems(f"Left out {len(unreadable)} records with unreadable pictures:", unreadable))
        print(f"{len(records) - len(unreadable):,} of {len(records):,} records are in {cfg.output}", flush=True)

    pieces.join(join)


if __name__ == "__main__":
    with errors_end_the_job():
        flags = parse_flags(Config, __doc__)
        with join_world() as world:
            main(flags, world)

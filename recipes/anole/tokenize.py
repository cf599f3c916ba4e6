"""Turn captions and pictures into a token file for train_anole.py, with the VQGAN alone.

    python -m recipes.anole.tokenize --load leloy/Anole-7b-v0.1-hf --data-path raw.jsonl --output tokens.jsonl
    torchrun --nproc-per-node 8 -m recipes.anole.tokenize ...

If it is interrupted, run the same command again, on any number of devices.
"""

import json
import math
import shutil
import zlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from tqdm import tqdm

from common.errors import MediaError, UserError, list_problems
from common.files import flush_to_disk, write_text
from common.flags import parse_flags
from common.indexed_records import IndexedRecords
from common.job import errors_end_the_job
from common.lock import lock_folder, require_shared
from common.workers import in_workers
from common.world import World, join_world
from recipes.anole.layouts import find_source
from recipes.anole.segments import Segment, parse_segments, segment_ids
from recipes.anole.source import VQGAN
from recipes.anole.vocabulary import Vocabulary
from recipes.anole.vqgan import load_vqgan, read_pixels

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


def parts_of(record: Any, media_folders: list[Path]) -> dict[str, list[Segment]]:
    """The segments behind each list of tokens that the record is to gain."""
    if isinstance(record, dict) and "response" in record:
        return {
            f"{key}_tokens": parse_segments(record.get(key, ""), f"`{key}`", media_folders)
            for key in ("prompt", "response")
        }
    if not isinstance(record, dict) or not all(isinstance(record.get(key), str) for key in ("text", "image")):
        raise UserError("it needs `text` and `image` in quotes, or a `response`.")
    picture = parse_segments([{"type": "image", "content": record["image"]}], "`image`", media_folders)
    return {"text_tokens": [record["text"]], "image_tokens": picture}


def check_records(records: IndexedRecords, vocabulary: Vocabulary, media_folders: list[Path], world: World) -> None:
    mine = []
    for record in range(world.rank, len(records), world.size):
        try:
            parts = parts_of(records.value(record), media_folders)
            vocabulary.encode("".join(one for part in parts.values() for one in part if isinstance(one, str)))
        except UserError as error:
            mine.append((record, f"{records.place(record)}: {error}"))
    if problems := [text for _, text in sorted(problem for share in world.gather(mine) for problem in share)]:
        raise UserError(list_problems(f"{len(problems)} of {len(records)} records are bad:", problems))


def main(cfg: Config, world: World) -> None:
    if cfg.batch_size < 1 or cfg.num_workers < 0:
        raise UserError("--batch-size must be at least 1, and --num-workers at least 0.")
    if cfg.output.exists():
        raise UserError(f"{cfg.output} exists already. Remove it, or choose another --output.")
    source, records = find_source(cfg.load, world=world), IndexedRecords(cfg.data_path, world)
    media_folders = [cfg.data_dir] if cfg.data_dir else [cfg.data_path.parent, Path()]
    check_records(records, source.vocabulary, media_folders, world)
    vqgan = load_vqgan(source, world.device, with_decoder=False)

    # Finished pieces wait here, under a name that only the same records, VQGAN and media folder give.
    scratch = cfg.output.with_name(f".{cfg.output.name}.pieces")
    world.on_main(lambda: lock_folder(scratch, "--output"))
    require_shared(scratch, world, "--output")
    name = f"{records.fingerprint[:12]}-{source.fingerprint(f'{VQGAN}encoder.')[:12]}"
    name += f"-{zlib.crc32(str([folder.resolve() for folder in media_folders]).encode()):08x}"
    files = [scratch / f"{name}-{piece}.json" for piece in range(math.ceil(len(records) / RECORDS_PER_PIECE))]
    waiting = world.on_main(lambda: [piece for piece, file in enumerate(files) if not file.exists()])
    mine = [
        range(piece * RECORDS_PER_PIECE, len(records))[:RECORDS_PER_PIECE]
        for piece in waiting[world.rank :: world.size]
    ]
    batches = [
        piece[start : start + cfg.batch_size] for piece in mine for start in range(0, len(piece), cfg.batch_size)
    ]

    def load(batch: range) -> tuple[dict[int, str | None], Tensor]:
        """Why each record cannot be read, if so, and all the others' pictures."""
        faults: dict[int, str | None] = dict.fromkeys(batch)
        pictures = []
        for record in batch:
            segments = [one for part in parts_of(records.value(record), media_folders).values() for one in part]
            try:
                pictures += [read_pixels(one, vqgan.side) for one in segments if isinstance(one, Path)]
            except MediaError as error:
                faults[record] = f"{records.place(record)}: {error}"
        return faults, torch.stack(pictures) if pictures else torch.empty(0)

    piece: dict[str, list[str]] = {"lines": [], "unreadable": []}
    progress = tqdm(desc="Tokenizing", total=sum(map(len, mine)), unit=" records", disable=not world.is_main)
    for faults, pixels in in_workers(load, batches, cfg.num_workers, pin_memory=world.device.type != "cpu"):
        codes = (one for some in pixels.split(cfg.batch_size) if len(some) for one in vqgan.encode(some))
        for record, unreadable in faults.items():
            if unreadable:
                tqdm.write(f"Skipping {unreadable}")
                piece["unreadable"].append(unreadable)
                continue
            value: Any = records.value(record)
            tokens = {
                key: segment_ids(part, codes, source.vocabulary) for key, part in parts_of(value, media_folders).items()
            }
            piece["lines"].append(json.dumps(value | tokens) + "\n")
        progress.update(len(faults))
        if (record + 1) % RECORDS_PER_PIECE == 0 or record + 1 == len(records):
            write_text(files[record // RECORDS_PER_PIECE], json.dumps(piece))
            piece = {"lines": [], "unreadable": []}
    progress.close()
    world.barrier()
    world.on_main(lambda: join_pieces(files, len(records), cfg.output))


def join_pieces(files: list[Path], count: int, output: Path) -> None:
    scratch, unreadable = files[0].parent, []
    with (scratch / "joined").open("w") as joined:
        for file in files:
            piece = json.loads(file.read_text())
            joined.writelines(piece["lines"])
            unreadable += piece["unreadable"]
    if len(unreadable) < count:
        flush_to_disk(scratch / "joined")
        (scratch / "joined").rename(output)
    shutil.rmtree(scratch, ignore_errors=True)
    if len(unreadable) == count:
        raise UserError(list_problems("no record's pictures could be read. Check --data-dir.", unreadable))
    if unreadable:
        print(list_problems(f"Left out {len(unreadable)} records with unreadable pictures:", unreadable))
    print(f"{count - len(unreadable):,} of {count:,} records are in {output}", flush=True)


if __name__ == "__main__":
    with errors_end_the_job():
        flags = parse_flags(Config, __doc__)
        with join_world() as world:
            main(flags, world)

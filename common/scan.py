"""A first pass over all records, shared among ranks and workers and kept on disk in pieces."""

import hashlib
import json
import math
import os
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from tqdm import tqdm

from common.files import write_text
from common.flags import CommonFlags
from common.workers import in_workers
from common.world import World

RECORDS_PER_PIECE = 256


def scan(
    name: str,
    count: int,
    measure: Callable[[int], Any],
    media_of: Callable[[int], Iterable[Path]],
    key: Any,
    cfg: CommonFlags,
    world: World,
    thorough: bool = False,
) -> list[Any]:
    """`measure` of every record, as JSON values, on every rank. A collective.

    `key` holds all that the results depend on, media aside: a piece is redone when the size or
    time of one of its files changes. A `thorough` scan, which decodes, serves a quick one too.
    """
    folder = cache_root(cfg) / digest(key)

    def scan_piece(piece: int) -> tuple[list[Any], str | None]:
        records = range(piece * RECORDS_PER_PIECE, min((piece + 1) * RECORDS_PER_PIECE, count))
        stamp = digest([file_stamp(path) for record in records for path in media_of(record)])
        file = folder / f"{piece}.json"
        try:
            kept = json.loads(file.read_text())
            if kept["stamp"] == stamp and (kept["thorough"] or not thorough):
                return kept["results"], None
        except (OSError, ValueError, KeyError):
            pass
        results = [measure(record) for record in records]
        try:
            folder.mkdir(parents=True, exist_ok=True)
            write_text(file, json.dumps({"stamp": stamp, "thorough": thorough, "results": results}))
        except OSError as error:
            return results, error.strerror
        return results, None

    pieces = range(math.ceil(count / RECORDS_PER_PIECE))
    mine = pieces[world.rank :: world.size]
    scanned = in_workers(scan_piece, mine, cfg.num_workers if len(mine) > 1 else 0)
    progress = tqdm(scanned, f"Scanning {name}", len(mine), delay=2, mininterval=1, disable=not world.is_main)
    shares = world.gather(list(progress))
    in_order = [shares[piece % world.size][piece // world.size] for piece in pieces]
    if failure := next((failure for _, failure in in_order if failure), None):
        world.print(f"The scan of {name} is not cached in {folder} ({failure}). Choose another --cache-dir.")
    return [result for results, _ in in_order for result in results]


def cache_root(cfg: CommonFlags) -> Path:
    return cfg.cache_dir or Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "plainloop"


def file_stamp(path: Path) -> tuple[Any, ...]:
    try:
        status = path.stat()
    except OSError:
        return (str(path.absolute()),)
    return str(path.absolute()), status.st_size, status.st_mtime_ns, status.st_mode


def digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True, default=str).encode()).hexdigest()[:32]

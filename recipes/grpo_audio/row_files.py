"""Where rows come from: a JSON or JSON Lines file, parquet files, or a data set on the hub."""

import importlib.util
import re
from pathlib import Path
from typing import Any

from common.data.records import IndexedRecords
from common.distributed.world import World
from common.errors import BadData, UserError
from common.files import digest, file_fingerprint


class DatasetRecords:
    """The `train` split, through the datasets library, with its audio left undecoded. Making one is a collective."""

    def __init__(self, path: Path, parquet_files: list[Path], world: World) -> None:
        if importlib.util.find_spec("datasets") is None:
            kind = "is parquet" if parquet_files else "is no file here. If it is a data set on the hub"
            raise UserError(f"{path} {kind}, it needs the datasets package: pip install datasets")
        self.path, self.parquet_files = path, parquet_files
        for has_turn in (world.is_main, not world.is_main and world.local_rank == 0, world.local_rank > 0):
            if has_turn:  # the first to see a cache fills it
                self.rows = self._open()
            world.barrier()
        self.fingerprint = world.on_main(self._fingerprint)

    def __len__(self) -> int:
        return len(self.rows)

    def place(self, record: int) -> str:
        return f"{self.path}, row {record}"

    def value(self, record: int) -> Any:
        return self.rows[record]

    def _open(self) -> Any:
        import datasets

        try:
            if self.parquet_files:
                rows = datasets.load_dataset("parquet", data_files=list(map(str, self.parquet_files)), split="train")
            else:
                rows = datasets.load_dataset(self.path.as_posix(), split="train")
        except Exception as error:  # the library raises its own errors, the hub client's and Arrow's
            raise UserError(
                f"cannot read the data set {self.path} ({str(error).strip().partition(chr(10))[0]})."
            ) from None
        if not len(rows):
            raise UserError(f"{self.path} holds no rows.")
        is_encoded = isinstance(rows.features.get("audio"), datasets.Audio)
        return rows.cast_column("audio", datasets.Audio(decode=False)) if is_encoded else rows

    def _fingerprint(self) -> str:
        """Of a hub's data set, the text and three clips."""
        if self.parquet_files:
            return digest([file_fingerprint(path) for path in self.parquet_files])
        text = self.rows.select_columns([name for name in self.rows.column_names if name != "audio"]).to_list()
        return digest([text, [self.rows[n].get("audio") for n in (0, len(self) // 2, -1)]])


Records = IndexedRecords | DatasetRecords


def open_records(path: Path, flag: str, world: World) -> Records:
    """A collective."""
    if path.is_dir():
        files = sorted(path.rglob("*.parquet"))
        if not (files := [one for one in files if "train" in str(one.relative_to(path))] or files):
            raise BadData(f"{flag} {path} is a folder without parquet files.")
        return DatasetRecords(path, files, world)
    if path.is_file():
        return DatasetRecords(path, [path], world) if path.suffix == ".parquet" else IndexedRecords(path, world)
    is_hub_id = re.fullmatch(r"\w[\w.-]*/[\w.-]+", path.as_posix()) and not path.parent.is_dir()
    if not is_hub_id or path.suffix in (".json", ".jsonl", ".parquet"):
        raise BadData(f"{flag} {path}: no such file.")
    return DatasetRecords(path, [], world)

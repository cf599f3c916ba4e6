"""A large JSON Lines file, read a record at a time. Only where each line starts is kept in memory."""

import codecs
import hashlib
import json
from array import array
from pathlib import Path

from common.errors import UserError
from common.records import Record, read_records
from common.world import World


class IndexedRecords:
    """Making one is a collective. A file in another form, such as a JSON list, is read whole instead."""

    def __init__(self, path: Path, world: World) -> None:
        self.path = path
        self.fingerprint, self._starts, self._lines = world.on_main(lambda: _index(path))
        self._whole: list[Record] | None = None if self._starts else read_records(path)

    def __len__(self) -> int:
        return len(self._starts if self._whole is None else self._whole)

    def place(self, record: int) -> str:
        if self._whole is not None:
            return self._whole[record].place
        return f"{self.path}, record {record} (line {self._lines[record]})"

    def value(self, record: int) -> object:
        if self._whole is not None:
            return self._whole[record].value
        with self.path.open("rb") as file:
            file.seek(self._starts[record])
            line = file.readline()
        try:
            return json.loads(line.decode("utf-8-sig"))
        except (ValueError, RecursionError) as error:
            raise UserError(
                f"bad JSON ({getattr(error, 'msg', 'it is not UTF-8, or is nested too deeply')})."
            ) from None


def _index(path: Path) -> tuple[str, array, array]:
    """The file's hash; each record's offset and line, if it has one to a line."""
    digest, starts, lines, offset = hashlib.sha256(), array("q"), array("i"), 0
    try:
        with path.open("rb", buffering=2**20) as file:
            is_one_to_a_line = True
            for number, line in enumerate(file, 1):
                digest.update(line)
                if is_one_to_a_line and (len(line) > 256 or line.removeprefix(codecs.BOM_UTF8).strip()):
                    is_one_to_a_line = bool(starts) or _is_whole_object(line)
                    starts.append(offset)
                    lines.append(number)
                offset += len(line)
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror}.") from None
    return (digest.hexdigest(), starts, lines) if is_one_to_a_line else (digest.hexdigest(), starts[:0], lines[:0])


def _is_whole_object(line: bytes) -> bool:
    try:
        return isinstance(json.loads(line.decode("utf-8-sig")), dict)
    except (ValueError, RecursionError):
        return False

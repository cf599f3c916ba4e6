"""The user's JSON or JSON Lines file, read a record at a time. Only where each one lies is kept in memory."""

import os
import weakref
from collections.abc import Callable, Iterator
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from common.data.record_spans import Spans, find_spans
from common.data.text_files import NOT_UNICODE, parse_json
from common.distributed.world import World
from common.errors import BadData, OutsideFailure, UserError, describe_bad
from common.files import file_fingerprint, file_stamp


class Record(NamedTuple):
    place: str  # for messages: "data.json, record 3 (line 41)"
    value: Any


class IndexedRecords:
    """With a `world`, every rank must make one, and only rank 0 goes through the file."""

    def __init__(self, path: Path, world: World | None = None) -> None:
        def index() -> tuple[Spans, str] | BadData:
            try:
                return find_spans(path), file_fingerprint(path)
            except BadData as error:  # for every rank to raise
                return error

        self._stamp = file_stamp(path)  # taken first, so that a change while the file is indexed shows too
        if isinstance(found := world.on_main(index) if world else index(), BadData):
            raise found
        self.path, (self._spans, self.fingerprint) = path, found

    def __len__(self) -> int:
        return len(self._spans.starts)

    def place(self, record: int) -> str:
        return f"{self.path}, record {record} (line {self._spans.lines[record]})"

    def value(self, record: int) -> Any:
        try:
            content = os.pread(self._descriptor, self._spans.sizes[record], self._spans.starts[record])
        finally:
            self._require_unchanged()  # after the read, so that a change during it shows
        return self._parse(content, record)

    def values(self) -> Iterator[Any]:
        """Every record in turn, and a UserError in place of one that is not JSON. Faster than `value` for each."""
        with self.path.open("rb", buffering=2**20) as file:
            for record, (start, size) in enumerate(zip(self._spans.starts, self._spans.sizes, strict=True)):
                file.seek(start)
                try:
                    yield self._parse(file.read(size), record)
                except UserError as error:
                    yield error
        self._require_unchanged()

    @cached_property
    def _descriptor(self) -> int:
        """Loader workers inherit it, which is safe because `pread` moves no shared position."""
        descriptor = os.open(self.path, os.O_RDONLY)
        weakref.finalize(self, os.close, descriptor)
        return descriptor

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_descriptor"}

    def _require_unchanged(self) -> None:
        if (stamp := file_stamp(self.path)) == self._stamp:
            return
        if not (self.path.is_file() and file_fingerprint(self.path) == self.fingerprint):
            what = "has changed" if self.path.exists() else "has been moved or deleted"
            raise OutsideFailure(f"{self.path} {what} since the job began. Restore it, and run the same command again.")
        self._stamp = stamp  # it was only touched, or replaced by a copy
        vars(self).pop("_descriptor", None)

    def _parse(self, content: bytes, record: int) -> Any:
        try:
            text = content.decode(self._spans.encoding)
        except UnicodeDecodeError:
            raise UserError(NOT_UNICODE) from None
        return parse_json(text.removeprefix("\ufeff").rstrip(), self._spans.lines[record])


def as_object(value: Any) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise UserError("it must be an object.")
    return value


def read_records(path: Path, parse: Callable[[Any], Any] = lambda value: value) -> list[Record]:
    """All at once, each through `parse`, which may refuse it with a UserError."""
    file, records, problems = IndexedRecords(path), [], []
    for number, value in enumerate(file.values()):
        try:
            if isinstance(value, UserError):
                raise value
            records.append(Record(file.place(number), parse(value)))
        except UserError as error:
            problems.append(f"{file.place(number)}: {error}")
    if problems:
        raise BadData(describe_bad(problems, len(file)))
    return records
